"""The `operator_benchmark` module that existing files import, inside torchrig's processes only."""

import argparse
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from torchrig._bench.adapters.operator_cases import REGISTERED, Registration

Config = Sequence[Mapping[str, Any]]
_IMPORTED = set(globals())
_draws = random.Random(0)  # Our own, so that every process samples the same configs.
benchmark_runner = SimpleNamespace(main=lambda: None, parser=argparse.ArgumentParser())


class TorchBenchmarkBase(torch.nn.Module):  # type: ignore[misc]
    """What each operator's class derives from."""

    def __init__(self) -> None:
        super().__init__()
        self.user_given_name: str | None = None
        self._is_backward = False
        self._only_gradient = 0
        self._auto_set_calls = 0

    def auto_set(self) -> bool:
        """Give `requires_grad` for the next input of a backward case."""
        self._auto_set_calls += 1
        return self._is_backward and self._only_gradient in (0, self._auto_set_calls)

    def module_name(self) -> str:
        return self.user_given_name or type(self).__name__

    def set_module_name(self, name: str) -> None:
        self.user_given_name = name

    def get_memory_traffic_bytes(self) -> int | None:
        """Assume that each input is read once, and that the output is as big as the largest."""
        tensors = [each for each in self.inputs.values() if isinstance(each, torch.Tensor)]
        sizes = [each.numel() * each.element_size() for each in tensors]
        return sum(sizes) + max(sizes) if sizes else None


def _entries(axes: Mapping[str, Iterable[Any]]) -> list[list[dict[str, Any]]]:
    return [[{name: value} for value in values] for name, values in axes.items()]


def cross_product(*axes: Iterable[Any]) -> list[tuple[Any, ...]]:
    return list(itertools.product(*axes))


def cross_product_configs(**axes: Iterable[Any]) -> list[Config]:
    return list(cross_product(*_entries(axes)))


def generate_configs(*, sample_func: Callable[..., Any], **axes: Iterable[Any]) -> Any:
    return sample_func(*_entries(axes))


def op_list(*, attr_names: Sequence[str], attrs: Any, **_: Any) -> list[dict[str, Any]]:
    return [dict(zip(attr_names, row, strict=False)) for row in attrs]


def config_list(*, attr_names: Any, attrs: Any, tags: Iterable[str], **more: Any) -> list[Config]:
    crossed = cross_product_configs(**more.get("cross_product_configs") or {}) or [()]
    return [
        [*({name: value} for name, value in row.items()), {"tags": "_".join(tags)}, *extra]
        for row in op_list(attr_names=attr_names, attrs=attrs)
        for extra in crossed
    ]


def attr_probs(**weights: Sequence[float]) -> dict[str, Sequence[float]]:
    return weights


def random_sample_configs(*, probs: Any, total_samples: int, tags: Any, **axes: Any) -> Any:
    def draw() -> list[dict[str, Any]]:
        return [{name: _draws.choices(values, probs[name])[0]} for name, values in axes.items()]

    return [[*draw(), {"tags": "_".join(tags)}] for _ in range(total_samples)]


def get_n_rand_nums(min_val: int, max_val: int, n: int) -> list[int]:
    return random.Random(2**32 - 1).sample(range(min_val, max_val), n)


def numpy_random(dtype: Any, *shape: int) -> Any:
    return torch.rand(shape, dtype=torch.float64).numpy().astype(dtype)


def shape_to_string(shape: Iterable[int]) -> str:
    return ", ".join(map(str, shape))


def _register(backward: bool, ops_list: Any, configs: Iterable[Config], pt_bench_op: type) -> None:
    where = (caller := sys._getframe(1)).f_code.co_filename, caller.f_lineno
    REGISTERED.extend(Registration(configs, pt_bench_op, backward, op, *where) for op in ops_list)


generate_pt_test = partial(_register, False, [None])
generate_pt_gradient_test = partial(_register, True, [None])
generate_pt_tests_from_op_list = partial(_register, False)
generate_pt_gradient_tests_from_op_list = partial(_register, True)
__all__ = [name for name in globals() if name not in _IMPORTED and not name.startswith("_")]
