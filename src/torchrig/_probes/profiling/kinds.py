"""Noting which addresses hold parameters, gradients, an optimizer's state and a model's inputs."""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torchrig._probes.profiling.clock import time_ns
from torchrig._probes.tensors import tensors_in


class Block(NamedTuple):
    """One tensor's storage."""

    address: int
    kind: str
    module: str | None
    size: int
    is_on_cpu: bool


def _blocks(tensors: Iterable[Any], kind: str, module: str | None) -> Iterator[Block]:
    """Subclasses are left alone, since their own code would run."""
    torch = sys.modules["torch"]
    for each in tensors:
        if type(each) in (torch.Tensor, torch.nn.Parameter):
            with contextlib.suppress(RuntimeError):  # It has no storage.
                storage = each.untyped_storage()
                yield Block(storage.data_ptr(), kind, module, storage.nbytes(), each.is_cpu)


def _of_parameters(parameters: Iterable[Any], module: str | None) -> Iterator[Block]:
    plain = sys.modules["torch"].nn.Parameter, sys.modules["torch"].Tensor
    leaves = [each for each in parameters if type(each) in plain and each.is_leaf]
    yield from _blocks(leaves, "parameter", module)
    yield from _blocks((each.grad for each in leaves), "gradient", module)


class Marks:
    """Each holds for the blocks that lay at its addresses just then."""

    def __init__(self) -> None:
        self.taken: list[tuple[int, list[Block]]] = []
        self._optimizers: list[weakref.ref[Any]] = []

    def _add(self, find: Iterable[Block]) -> None:
        with sys.modules["torch"]._C.DisableTorchFunction():
            blocks = list(find)
            if blocks:
                self.taken.append((time_ns(), blocks))

    def of_modules(self, named: Iterable[tuple[Any, str]]) -> None:
        self._add(
            block
            for module, name in named
            for block in _of_parameters((each for _, each in module._parameters.items()), name)
        )

    def of_inputs(self, given: object) -> None:
        plain = (each for each in tensors_in(given) if type(each) is sys.modules["torch"].Tensor)
        self._add(_blocks((each for each in plain if each.grad_fn is None), "input", None))

    def note_optimizer(self, optimizer: Any) -> None:
        is_one = isinstance(optimizer, sys.modules["torch"].optim.Optimizer)
        if is_one and all(each() is not optimizer for each in self._optimizers):
            self._optimizers.append(weakref.ref(optimizer))

    def of_optimizers(self) -> None:
        for known in self._optimizers:
            facts = getattr(known(), "__dict__", {})
            groups = facts.get("param_groups", ())
            self._add(_of_parameters((p for each in groups for p in each["params"]), None))
            self._add(_blocks(tensors_in(facts.get("state")), "optimizer", None))
