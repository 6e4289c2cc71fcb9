"""A Triton kernel whose store has no mask. Without a GPU, set TRITON_INTERPRET=1."""

import os

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@triton.jit
def add_one(x, out, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < count, other=0)
    tl.store(out + offsets, values + 1)


def test_add_one():
    x = torch.zeros(1000, device=DEVICE)
    out = torch.empty_like(x)
    add_one[(triton.cdiv(1000, 128),)](x, out, 1000, BLOCK=128)
    assert out.eq(1).all()
