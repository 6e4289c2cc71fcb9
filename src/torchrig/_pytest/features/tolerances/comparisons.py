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
_ONLY_NANS = -1.0
"""In place of the share that zeros would use. It is below any that is real."""


class Comparison(NamedTuple):
    used: float
    """The largest `|actual - expected| / (atol + rtol * |expected|)`, so 1 is the limit."""
    is_vacuous: bool | None
    """Zeros in place of `actual` would pass too, or all is NaN. None where zeros are expected."""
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
    are_both_nan = xp.isnan(actual) & xp.isnan(expected)
    if are_both_nan.all():
        return 0, _ONLY_NANS
    is_same = (actual == expected) | are_both_nan
    shares = xp.where(is_same, 0, xp.where(xp.isnan(shares), math.inf, shares))
    of_zeros = xp.where(size == 0, 0, xp.where(xp.isnan(of_zeros), math.inf, of_zeros))
    return float(shares.max()), float(of_zeros.max())


def _judge(parts: list[tuple[float, float]], rtol: float, atol: float, passed: bool) -> Comparison:
    used, of_zeros = map(max, zip(*parts, strict=True))
    if passed != (used <= 1):  # It worked in a narrower dtype, or NaNs were not to be equal.
        used = 1.0 if passed else math.nextafter(1, 2) if used > 0.5 else math.inf
    is_vacuous = passed if of_zeros == _ONLY_NANS else of_zeros <= 1
    return Comparison(used, is_vacuous if of_zeros else None, float(rtol), float(atol), passed)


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
    of_zeros = _ONLY_NANS if is_same and actual != actual else share(float(abs(expected)))
    parts = 0 if is_same else share(float(abs(actual - expected))), of_zeros
    return _judge([parts], tolerances[0], tolerances[1], passed)


def _of_a_pair(a: Any, b: Any, rtol: float, atol: float, matches: Any) -> Comparison:
    """These operands have no roles, so the first may be the zeros that are expected."""
    with unobserved():
        passed = matches if isinstance(matches, bool) else bool(matches.all())
        found = of_tensors(a, b, rtol, atol, passed)
        return found._replace(is_vacuous=None) if found.is_vacuous and not a.any() else found


def _is_outside(frame: FrameType, *packages: str) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in packages


class Watch:
    """Hears of comparisons in torch and NumPy, without replacing any function that users call."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        after_import("torch", self._watch_allclose)
        after_import("torch", self._watch_isclose)
        after_import("torch.testing._comparison", self._watch_assert_close)
        after_import("numpy", self._watch_numpy)
        after_import("numpy.testing._private.utils", self._watch_numpys_nans)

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

            frame = sys._getframe().f_back
            if frame is not None:
                self.tell(lambda: _of_a_pair(a, b, rtol, atol, passed), frame, raises=False)
            return passed

        hide_from_dynamo(allclose, with_callees=True)
        self._library = torch.library.Library("aten", "IMPL")
        for key in ("CPU", "CUDA"):
            self._library.impl("allclose", allclose, key)

    def _watch_isclose(self) -> None:
        """It is split into other operators at autograd's level, so a kernel there is unseen."""
        torch = sys.modules["torch"]
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        operator = torch.ops.aten.isclose.default

        def isclose(
            a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
        ) -> Any:
            __tracebackhide__ = True
            with torch._C.DisableTorchFunction():
                matches = operator._op_dk(composite, a, b, rtol, atol, equal_nan)
            frame = sys._getframe().f_back
            is_plain = type(matches) is torch.Tensor and not torch._C._len_torch_dispatch_stack()
            if frame is not None and is_plain and _is_outside(frame, "torch", "torchrig"):
                self.tell(lambda: _of_a_pair(a, b, rtol, atol, matches), frame, raises=False)
            return matches

        hide_from_dynamo(isclose, with_callees=True)
        for key in ("AutogradCPU", "AutogradCUDA"):
            self._library.impl("isclose", isclose, key)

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
        self._watch_numpys_isclose(module, isclose)

    def _watch_numpys_isclose(self, module: Any, isclose: Any) -> None:
        """Users call it by a name that must keep its identity. Since NumPy 2 it calls this one."""
        less_equal = module.less_equal
        code = isclose.__wrapped__.__code__

        def watched(gaps: Any, allowed: Any, **options: Any) -> Any:
            inner = sys._getframe(1)
            caller = inner.f_back
            if inner.f_code is code and caller and _is_outside(caller, "numpy", "torchrig"):
                names = "a", "b", "rtol", "atol", "equal_nan"
                a, b, rtol, atol, equal_nan = (inner.f_locals[name] for name in names)

                def measure() -> Comparison:
                    passed = bool(isclose(a, b, rtol, atol, equal_nan).all())
                    return of_arrays(a, b, rtol, atol, passed)

                self.tell(measure, caller, raises=False)
            return less_equal(gaps, allowed, **options)

        hide_from_dynamo(watched, with_callees=True)
        _patches.ISCLOSE.put(module, less_equal=watched)

    def _watch_numpys_nans(self) -> None:
        """`assert_allclose` takes matching NaNs out first, and then compares nothing."""
        numpy = sys.modules["numpy"]
        module = sys.modules["numpy.testing._private.utils"]
        compare = module.assert_array_compare

        @functools.wraps(compare)
        def watched(comparison: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            compare(comparison, a, b, *args, **kwargs)
            caller = sys._getframe(1)
            if caller.f_code.co_name == "assert_allclose":
                with contextlib.suppress(TypeError):
                    if numpy.isnan(a).all():
                        tolerances = caller.f_locals["rtol"], caller.f_locals["atol"]
                        self.tell(lambda: of_arrays(a, b, *tolerances, True), caller, raises=True)

        _patches.ARRAY_COMPARISON.put(module, assert_array_compare=watched)
