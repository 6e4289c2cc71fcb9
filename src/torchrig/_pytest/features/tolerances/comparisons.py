"""Measuring how much of its tolerance each numeric comparison uses."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torchrig import _patches
from torchrig._probes.imports import after_import
from torchrig._probes.leaks.census import unobserved
from torchrig._probes.profiling.compilers import hide_from_dynamo

_ELEMENTS_AT_ONCE = 1 << 18


class Comparison(NamedTuple):
    used: float
    """The largest `|actual - expected| / (atol + rtol * |expected|)`, so 1 is the limit."""
    is_vacuous: bool | None
    """Zeros in place of `actual` would pass too. None where zeros are what is expected."""
    rtol: float
    atol: float
    has_passed: bool


Listener = Callable[[Comparison, FrameType, bool], object]
"""Also gets the caller's frame, and whether the call raises for itself on a mismatch."""


def _largest(xp: Any, actual: Any, expected: Any, rtol: float, atol: float) -> tuple[float, float]:
    """Give the share that is used, and the one that zeros would use. `xp` is torch or NumPy."""
    size = abs(expected)
    allowed = atol + rtol * size
    shares = abs(actual - expected) / allowed
    of_zeros = size / allowed
    used = float(shares.max())
    unused = float(of_zeros.max())
    if math.isfinite(used + unused):
        return used, unused
    # Whether NaNs may be equal is in the comparison's own result.
    is_same = (actual == expected) | (xp.isnan(actual) & xp.isnan(expected))
    shares = xp.where(is_same, 0, xp.where(xp.isnan(shares), math.inf, shares))
    of_zeros = xp.where(size == 0, 0, xp.where(xp.isnan(of_zeros), math.inf, of_zeros))
    return float(shares.max()), float(of_zeros.max())


def _judge(parts: list[tuple[float, float]], rtol: float, atol: float, passed: bool) -> Comparison:
    used, of_zeros = map(max, zip(*parts, strict=True))
    if passed != (used <= 1):  # It worked in a narrower dtype, or NaNs were not to be equal.
        used = 1.0 if passed else math.nextafter(1, 2) if used > 0.5 else math.inf
    return Comparison(used, of_zeros <= 1 if of_zeros else None, float(rtol), float(atol), passed)


def of_tensors(actual: Any, expected: Any, rtol: float, atol: float, passed: bool) -> Comparison:
    torch = sys.modules["torch"]
    is_complex = actual.is_complex() or expected.is_complex()
    dtype = torch.complex128 if is_complex else torch.float64
    with unobserved(), torch.no_grad():
        pair = actual, expected
        chunks: Any = [pair]
        if max(actual.numel(), expected.numel()) > _ELEMENTS_AT_ONCE or not actual.is_cpu:
            # On the CPU and in parts, so that a test's peak on its device stays as it was.
            flat = torch.broadcast_tensors(*(each.cpu() for each in pair))
            chunks = zip(*(each.reshape(-1).split(_ELEMENTS_AT_ONCE) for each in flat), strict=True)
        parts = [_largest(torch, a.to(dtype), b.to(dtype), rtol, atol) for a, b in chunks]
    return _judge(parts, rtol, atol, passed)


def of_arrays(actual: Any, expected: Any, rtol: float, atol: float, passed: bool) -> Comparison:
    numpy = sys.modules["numpy"]
    pair = numpy.asarray(actual), numpy.asarray(expected)
    wide = (each.astype(numpy.result_type(*pair, float)) for each in pair)
    with numpy.errstate(all="ignore"):
        return _judge([_largest(numpy, next(wide), next(wide), rtol, atol)], rtol, atol, passed)


def of_numbers(
    actual: Any, expected: Any, allowed: float, *tolerances: float, passed: bool
) -> Comparison:
    def share(gap: float) -> float:
        return 0 if not gap else gap / allowed if allowed and math.isfinite(gap) else math.inf

    is_same = actual == expected or (actual != actual and expected != expected)
    parts = 0 if is_same else share(float(abs(actual - expected))), share(float(abs(expected)))
    return _judge([parts], tolerances[0], tolerances[1], passed)


class Watch:
    """Hears of comparisons in torch and NumPy, without replacing any function that users call."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        after_import("torch", self._watch_allclose)
        after_import("torch.testing._comparison", self._watch_assert_close)
        after_import("numpy", self._watch_numpy)

    def tell(self, measure: Callable[[], Comparison], frame: FrameType, *, raises: bool) -> None:
        """Empty, fake and exact ones have no share. A profiler would count our operators."""
        with contextlib.suppress(Exception):
            torch = sys.modules.get("torch")
            is_profiled = torch and torch.autograd._profiler_enabled()
            if not is_profiled and ((found := measure()).rtol or found.atol):
                self._listener(found, frame, raises)

    def _watch_allclose(self) -> None:
        """A kernel serves the function, the method and scripts, unseen by subclasses."""
        torch = sys.modules["torch"]
        isclose = torch.isclose
        every = torch.all
        item = torch.Tensor.item

        def allclose(
            a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
        ) -> bool:
            __tracebackhide__ = True
            with torch._C.DisableTorchFunction():
                passed = bool(item(every(isclose(a, b, rtol, atol, equal_nan))))

            def measure() -> Comparison:
                found = of_tensors(a, b, rtol, atol, passed)
                # Its operands have no roles, so the first may be the zeros that are expected.
                return (
                    found._replace(is_vacuous=None) if found.is_vacuous and not a.any() else found
                )

            frame = sys._getframe().f_back
            if frame is not None:
                self.tell(measure, frame, raises=False)
            return passed

        hide_from_dynamo(allclose, with_callees=True)
        self._library = torch.library.Library("aten", "IMPL")
        for key in ("CPU", "CUDA"):
            self._library.impl("allclose", allclose, key)

    def _watch_assert_close(self) -> None:
        module = sys.modules["torch.testing._comparison"]

        def around(method: Any, measure: Callable[..., Comparison]) -> Any:
            @functools.wraps(method)
            def compare(pair: Any, *args: Any, **kwargs: Any) -> None:
                __tracebackhide__ = True
                passed = False
                try:
                    method(pair, *args, **kwargs)
                    passed = True
                finally:
                    measured = functools.partial(measure, pair, passed, *args, **kwargs)
                    self.tell(measured, sys._getframe(1), raises=True)

            hide_from_dynamo(compare, with_callees=True)
            return compare

        def tensors(
            _: Any, passed: bool, a: Any, b: Any, rtol: float, atol: float, **__: Any
        ) -> Comparison:
            return of_tensors(a, b, rtol, atol, passed)

        def numbers(pair: Any, passed: bool) -> Comparison:
            allowed = pair.atol + pair.rtol * abs(pair.expected)
            return of_numbers(
                pair.actual, pair.expected, allowed, pair.rtol, pair.atol, passed=passed
            )

        close = around(module.TensorLikePair._compare_regular_values_close, tensors)
        _patches.TENSOR_PAIR.put(module.TensorLikePair, _compare_regular_values_close=close)
        _patches.NUMBER_PAIR.put(
            module.NumberPair, compare=around(module.NumberPair.compare, numbers)
        )

    def _watch_numpy(self) -> None:
        numpy = sys.modules["numpy"]
        isclose = numpy.isclose
        module = sys.modules[numpy.allclose.__wrapped__.__globals__["__name__"]]

        def watched(
            a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
        ) -> Any:
            __tracebackhide__ = True
            matches = isclose(a, b, rtol, atol, equal_nan)
            frame = sys._getframe(1)
            caller = frame.f_code.co_name
            if caller in ("allclose", "compare"):
                self.tell(
                    lambda: of_arrays(a, b, rtol, atol, bool(matches.all())),
                    frame.f_back or frame,
                    raises=caller == "compare",
                )
            return matches

        hide_from_dynamo(watched, with_callees=True)
        _patches.ISCLOSE.put(module, isclose=watched)
