"""Tests that share a GPU. They skip without one."""

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("rows", [2**n for n in range(8, 16)])
def test_copy_there_and_back(rows):
    values = torch.randn(rows, 256)
    assert torch.equal(values.cuda().cpu(), values)


@pytest.mark.rig(gpu_memory="600MB")
def test_a_large_table_fits():
    table = torch.empty(500_000, 256, device="cuda")
    assert torch.cuda.memory_allocated() >= table.nbytes
