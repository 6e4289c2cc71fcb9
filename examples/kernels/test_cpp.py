"""Tests of the C++ operators in tiles.cpp, which this file compiles once."""

import subprocess
from pathlib import Path

import torch
from torch.utils.cpp_extension import include_paths, library_paths

SOURCE = Path(__file__).with_name("tiles.cpp")
LIBRARY = SOURCE.with_suffix(".so")
if not LIBRARY.exists():
    flags = ["-g1", "-std=c++20", "-shared", "-fPIC", *(f"-I{each}" for each in include_paths())]
    flags += [f"-L{each}" for each in library_paths()]
    subprocess.run(["c++", *flags, "-o", LIBRARY, SOURCE, "-ltorch_cpu", "-lc10"], check=True)
torch.ops.load_library(LIBRARY)


def test_double():
    x = torch.ones(1003)
    assert torch.ops.tiles.twice(x).eq(2).all()


def test_halve():
    x = torch.zeros(10_000_003)
    assert torch.ops.tiles.halve(x).sum() == 0


def test_gather():
    assert torch.ops.tiles.gather(torch.ones(3), 1 << 44) == 1
