"""A pytest-benchmark file. `torchrig bench` runs it as it is."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention


@pytest.mark.parametrize("length", [32, 128])
def test_attention(benchmark, length):
    query = torch.randn(2, 4, length, 16)
    benchmark.extra_info["tokens"] = 2 * length
    assert benchmark(scaled_dot_product_attention, query, query, query).shape == query.shape
