"""Run this with --changed, edit a function in ops.py, and run it again."""

import ops
import pytest
import torch


def test_scale():
    assert ops.scale(torch.ones(1)) > 1


def test_scripted():
    assert torch.jit.script(ops.scale)(torch.ones(1)) > 1


@pytest.mark.parametrize("size", [1, 8])
def test_shift(size):
    assert ops.shift(torch.zeros(size)).all()
