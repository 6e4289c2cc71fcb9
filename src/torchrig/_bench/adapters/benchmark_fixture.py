"""The `benchmark` fixture that a pytest-benchmark file gets under `torchrig bench`."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torchrig._bench.cases import Measure, Rounds


class Stats(dict[str, Any]):
    """This process's figures, by key or by attribute."""

    def __init__(self, times: list[float]) -> None:
        mean = statistics.fmean(times)
        super().__init__(min=min(times), max=max(times), mean=mean, ops=1 / mean, data=times)
        self.update(median=statistics.median(times), stddev=statistics.pstdev(times))
        self.update(rounds=len(times), total=sum(times))

    def __getattr__(self, name: str) -> Any:
        if name != "stats" and name not in self:
            raise AttributeError(f"under torchrig, benchmark.stats has {', '.join(self)}")
        return self.get(name, self)


class BenchmarkFixture:
    """Hands the call to the worker, which measures it while the test waits."""

    def __init__(self, item: Any, measure: Measure, *, disabled: bool) -> None:
        spec = getattr(item, "callspec", None)
        marker = item.get_closest_marker("benchmark")
        self.name = item.name
        self.fullname = item.nodeid
        self.param = getattr(spec, "id", None)
        self.params = getattr(spec, "params", None)
        self.group = marker.kwargs.get("group") if marker else None
        self.disabled = disabled
        self.enabled = not disabled
        self.extra_info: dict[str, Any] = {}
        self.stats: Stats | None = None
        self.was_used = False
        self._measure = measure

    def _hand_over(self, made: object) -> Any:
        if self.was_used:
            raise RuntimeError("a test can use its benchmark fixture only once")
        self.was_used = True
        result, times = self._measure(made)
        self.stats = Stats(times) if times else None
        return result

    def __call__(self, function_to_benchmark: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._hand_over(partial(function_to_benchmark, *args, **kwargs))

    def pedantic(
        self,
        target: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., Any] | None = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
    ) -> Any:
        if min(rounds, iterations, warmup_rounds + 1) < 1 or (setup and iterations > 1):
            raise ValueError("rounds and iterations must be 1 or more, and iterations 1 with setup")
        given: list[Any] = [args, kwargs or {}]

        @contextlib.contextmanager
        def around() -> Iterator[None]:
            if setup is not None and (made := setup()):
                if args or kwargs:
                    raise TypeError("give arguments to pedantic, or return them from setup")
                given[:] = made
            yield
            if teardown is not None:
                teardown(*given[0], **given[1])

        return self._hand_over(
            Rounds(lambda: target(*given[0], **given[1]), around, iterations, warmup_rounds)
        )

    def weave(self, *_: object, **__: object) -> None:
        raise NotImplementedError("torchrig does not run benchmark.weave or benchmark.patch")

    patch = weave
