"""Plain pytest does not get past the second test."""

import ctypes
import queue

import torch


def test_add():
    assert torch.ones(2).add(1).tolist() == [2, 2]


def test_fused_kernel():
    print("launching with block size 256")
    ctypes.string_at(0)


def test_prefetcher():
    queue.Queue().get()


def test_in_double_precision():
    torch.set_default_dtype(torch.float64)
    assert torch.ones(1).dtype == torch.float64


def test_default_precision():
    assert torch.ones(1).dtype == torch.float32
