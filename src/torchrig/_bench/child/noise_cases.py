"""The cases that `torchrig bench --noise` runs if it is given none: from a few us to a few ms."""

from collections.abc import Callable

import torch

from torchrig._bench.api import benchmark, grid


@benchmark(grid(n=[16, 1 << 18]))
def add(n: int, device: str) -> Callable[[], object]:
    a, out = torch.randn(2, n, device=device)
    return lambda: torch.add(a, a, out=out)


@benchmark(grid(n=[128, 512]))
def matmul(n: int, device: str) -> Callable[[], object]:
    a = torch.randn(n, n, device=device)
    return lambda: a @ a


@benchmark
def mlp(device: str) -> Callable[[], object]:
    layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)
    model = torch.nn.Sequential(*layers).to(device)
    batch = torch.randn(8, 64, device=device)
    return lambda: model(batch)
