import torch


def scale(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 1
