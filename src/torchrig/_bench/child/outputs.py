"""Judging what a case returns: whether it is sound, and whether rival variants agree."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchrig._bench.child.workloads import Prepared
from torchrig._probes.tensors import tensors_in


class WrongError(Exception):
    """It ran, but did not give what it should."""


def _snapshot(value: Any) -> Any:
    """Keep an output as it is now, since the next variant may write to the same buffer."""
    if isinstance(value, Mapping):
        return {key: _snapshot(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_snapshot, value))
    return value.detach().clone() if tensors_in(value) else copy.copy(value)


@dataclass(frozen=True)
class Answer:
    """A copy of what a variant returned."""

    output: Any
    gradients: dict[int, Any]
    """By the id of their input."""

    @classmethod
    def of(cls, prepared: Prepared, result: Any) -> "Answer":
        if not prepared.leaves:
            return cls(_snapshot(result), {})
        gradients = dict(zip(map(id, prepared.leaves), _snapshot(result), strict=True))
        return cls(_snapshot(prepared.output), gradients)

    def disagreement(
        self, expected: "Answer", rtol: float | None, atol: float | None
    ) -> str | None:
        from torch.testing import assert_close

        if (rtol is None) != (atol is None):
            rtol = rtol or 0.0
            atol = atol or 0.0
        pairs = [("", self.output, expected.output)] + [
            ("in a gradient: ", gradient, expected.gradients[leaf])
            for leaf, gradient in self.gradients.items()
            if leaf in expected.gradients
        ]
        for where, ours, theirs in pairs:
            try:
                assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
            except (AssertionError, ValueError) as error:
                return f"{where}{error}"
            except TypeError as error:  # Not numbers, or not of one kind.
                if tensors_in([ours, theirs]) or (ours == theirs) is not True:
                    return f"{where}{error}"
        return None


def inspect(output: object, device: str) -> None:
    kind, _, index = device.partition(":")
    if isinstance(output, float) and not math.isfinite(output):
        raise WrongError(f"the output is {output}, which is not finite")
    for tensor in tensors_in(output):
        if tensor.device.type != kind or (index and tensor.device.index != int(index)):
            raise WrongError(f"an output is on {tensor.device}, not {device}, the case's device")
        if (tensor.is_floating_point() or tensor.is_complex()) and kind != "meta":
            values = tensor.values() if tensor.is_nested else tensor.to_dense()
            if not (values.float() if values.itemsize == 1 else values).isfinite().all():
                raise WrongError(f"an output of shape {list(values.shape)} is not finite")
