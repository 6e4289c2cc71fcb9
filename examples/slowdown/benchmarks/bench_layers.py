"""Commit this folder, edit layers.py, and run `torchrig bench --against HEAD`."""

import layers
import torch

import torchrig


@torchrig.benchmark(devices=["cpu"])
def normalize():
    x = torch.randn(128, 64)
    return lambda: layers.normalize(x)
