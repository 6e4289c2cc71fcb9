"""The sum of each row of a matrix, by a kernel in C++."""

from pathlib import Path

import torch

torch.ops.load_library(Path(__file__).with_name("_C.so"))


def rowsum(matrix):
    return torch.ops.rowsum.rowsum(matrix)
