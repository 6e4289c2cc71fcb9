"""Judging what a case returns: whether it is sound, and whether rival variants agree."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchrig._bench.child.workloads import Prepared
from torchrig._probes.tensors import tensors_in

_OF_FULL_PRECISION = 2e-3
_OF_HALF_PRECISION = 5e-2
_LEAST_ABSOLUTE = 1e-5


class WrongError(Exception):
    """It ran, but did not give what it should."""


def _snapshot(value: Any) -> Any:
    """Keep an output as it is now, since the next variant may write to the same buffer."""
    if isinstance(value, Mapping):
        return {key: _snapshot(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_snapshot, value))
    return value.detach().clone() if tensors_in(value) else copy.copy(value)


def _shape(gradient: Any) -> object:
    return None if gradient is None else gradient.shape


def _loose_tolerances(expected: Any) -> tuple[float | None, float | None]:
    """Return a relative tolerance, and that share of the largest value."""
    floats = [each for each in tensors_in(expected) if each.is_floating_point() and each.numel()]
    if not floats or any(each.is_nested or each.is_meta for each in floats):
        return None, None
    rtol = _OF_HALF_PRECISION if any(each.itemsize <= 2 for each in floats) else _OF_FULL_PRECISION
    sizes = (each.to_dense().float().nan_to_num(0, 0, 0).abs().max().item() for each in floats)
    return rtol, max(rtol * max(sizes), _LEAST_ABSOLUTE)


@dataclass(frozen=True)
class Answer:
    """A copy of what a variant returned."""

    output: Any
    gradients: dict[int, Any]
    """By the id of their input."""
    of_parameters: dict[str, Any] = field(default_factory=dict)
    """A training step's gradients, by the names of the parameters."""

    @classmethod
    def of(cls, prepared: Prepared, result: Any) -> "Answer":
        if not prepared.leaves:
            of_parameters = {} if prepared.gradients is None else prepared.gradients.take()
            return cls(_snapshot(result), {}, of_parameters)
        gradients = dict(zip(map(id, prepared.leaves), _snapshot(result), strict=True))
        return cls(_snapshot(prepared.output), gradients)

    def _pairs_of_parameters(self, expected: "Answer") -> Iterator[tuple[str, Any, Any]]:
        """Match them by name or, where a wrapper has changed the names, by their order."""
        ours = self.of_parameters
        theirs = expected.of_parameters
        if ours.keys() == theirs.keys():
            names = list(ours)
        elif list(map(_shape, ours.values())) == list(map(_shape, theirs.values())):
            names = list(theirs)
        else:
            return
        for own, other in zip(ours, names, strict=True):
            yield f"in the gradient of {own}: ", ours[own], theirs[other]

    def disagreement(
        self, expected: "Answer", rtol: float | None, atol: float | None, *, is_loose: bool = False
    ) -> str | None:
        """With no tolerance given, one that `is_loose` allows for sums in another order."""
        from torch.testing import assert_close

        if (rtol is None) != (atol is None):
            rtol = rtol or 0.0
            atol = atol or 0.0
        pairs = [("", self.output, expected.output)] + [
            ("in a gradient: ", gradient, expected.gradients[leaf])
            for leaf, gradient in self.gradients.items()
            if leaf in expected.gradients
        ]
        of_parameters = list(self._pairs_of_parameters(expected))
        for number, (where, ours, theirs) in enumerate([*pairs, *of_parameters]):
            tolerances = rtol, atol
            if rtol is None and (is_loose or number >= len(pairs)):
                tolerances = _loose_tolerances(theirs)
            try:
                assert_close(ours, theirs, rtol=tolerances[0], atol=tolerances[1], equal_nan=True)
            except (AssertionError, ValueError) as error:
                return f"{where}{error}"
            except TypeError as error:  # Not numbers, or not of one kind.
                if tensors_in([ours, theirs]) or (ours == theirs) is not True:
                    return f"{where}{error}"
        return None


def inspect(output: object, device: str, what: str = "an output") -> None:
    kind, _, index = device.partition(":")
    if isinstance(output, float) and not math.isfinite(output):
        raise WrongError(f"the output is {output}, which is not finite")
    for tensor in tensors_in(output):
        if tensor.device.type != kind or (index and tensor.device.index != int(index)):
            raise WrongError(f"{what} is on {tensor.device}, not {device}, the case's device")
        if (tensor.is_floating_point() or tensor.is_complex()) and kind != "meta":
            values = tensor.values() if tensor.is_nested else tensor.to_dense()
            if not (values.float() if values.itemsize == 1 else values).isfinite().all():
                raise WrongError(f"{what} of shape {list(values.shape)} is not finite")
