"""`torchrig.count()`: what was compiled and what ran inside a block."""

import contextlib
import difflib
from collections import Counter
from collections.abc import Iterator

from torchrig._probes.profiling import compilers, profiler, reported, routes
from torchrig._probes.profiling.other_threads import OtherThreads
from torchrig._probes.profiling.profiler import Listener, ProfilerError
from torchrig._records.units import some_of

_FROM_COMPILERS = (
    *("compile.frames", "compile.recompiles", "compile.graph_breaks", "inductor.cache_hits"),
    *(
        f"inductor{kind}.{what}"
        for kind in ("", ".cpp", ".triton")
        for what in ("created", "executed")
    ),
    "nnc.created",
)
_BUILT_IN = sorted((*_FROM_COMPILERS, *routes.NAMES))
_INTERNAL = (
    routes.LAUNCHES,
    routes.UNSEEN_BY_CUPTI,
    routes.DROPPED_BY_CUPTI,
    compilers.UNSEEN_BY_NNC,
)
_MOST_OPERATORS_SHOWN = 25
_MOST_REASONS_SHOWN = 10

latest_read: list["Counts"] = []
"""For the report of a test that fails an assertion."""


class UnknownNameError(KeyError):
    """Nothing is, or can be, counted under this name."""

    def __str__(self) -> str:
        return str(self.args[0])


class Counts:
    """Made by `torchrig.count()`. Index it by name; inside the block, for the count so far."""

    def __init__(self, *, yields: bool = False) -> None:
        self._listener = Listener(devices=True, yields=yields)
        self._stack: contextlib.ExitStack | None = None
        self._is_open = False
        self._counts: Counter[str] = Counter()
        self._reasons: list[str] = []

    def __enter__(self) -> "Counts":
        import torch  # noqa: F401

        if self._stack is not None:
            raise RuntimeError("a count serves one block; call torchrig.count() again")
        compilers.watch()
        self._listener.start()
        self._stack = contextlib.ExitStack()
        self._is_open = True
        self._stack.callback(self._listener.stop)
        self._threads = OtherThreads()
        self._stack.callback(self._threads.stop)
        self._stack.enter_context(compilers.watching_nnc())
        self._reports: list[reported.Ran | reported.Moved] = []
        self._stack.enter_context(reported.listening(self._reports.append))
        self._totals = self._read_totals()
        self._reasons_seen = len(compilers.reasons)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._stack is not None
        self._stack.close()
        self._catch_up()
        self._is_open = False
        if isinstance(error, AssertionError) and hasattr(error, "add_note"):
            error.add_note(repr(self))
            latest_read.clear()

    def _read_totals(self) -> Counter[str]:
        return compilers.totals() + Counter(reported.totals())

    def _catch_up(self) -> None:
        if self._stack is None:
            raise RuntimeError("use it as `with torchrig.count() as ran:`")
        if not self._is_open:
            return
        before = self._totals
        self._totals = self._read_totals()
        self._counts += self._totals - before
        self._reasons += compilers.reasons[self._reasons_seen :]
        self._reasons_seen = len(compilers.reasons)
        for stretch in self._listener.take():
            self._counts += routes.count(stretch)
        while self._reports:
            report = self._reports.pop()
            if isinstance(report, reported.Ran):
                self._counts[f"{report.backend}::{report.operator}"] += 1

    def _check(self, name: str, gap: str | None) -> None:
        own = {*reported.totals(), *("::".join(each) for each in list(reported.operators))}
        if name in own:
            return
        if name not in _BUILT_IN and name not in self._counts:
            known = [*_BUILT_IN, *own, *self._counts, *routes.known_operators()]
            if name not in known:
                alike = [each for each in known if each.endswith((f"::{name}", f".{name}"))]
                nearest = sorted(alike) or difflib.get_close_matches(str(name), known, 1, 0)
                raise UnknownNameError(
                    f"nothing is counted as {name!r}; the nearest is {nearest[0]!r}"
                )
        lacks = [why for start, why in compilers.lacking.items() if name.startswith(start)]
        if name.startswith("cuda.") and not profiler.watches_cuda():
            lacks.append("it sees no CUDA device")
        elif name.startswith("cuda.") and self._counts[routes.UNSEEN_BY_CUPTI]:
            lacks.append("CUPTI, which reports CUDA's work to the profiler, did not start")
        elif (
            name.startswith("cuda.")
            and self._counts[routes.LAUNCHES] > 0 == self._counts["cuda.kernels"]
        ):
            lacks.append("kernels were launched, but CUPTI reported none")
        elif name == "nnc.created" and self._counts[compilers.UNSEEN_BY_NNC]:
            lacks.append("of a scripted module's methods, it shows only forward's kernels")
        why = next(iter(lacks), None) or routes.why_lacking(name)
        if why:
            others = [
                each for each in _BUILT_IN if each.partition(".")[0] != name.partition(".")[0]
            ]
            (nearest_other,) = difflib.get_close_matches(name, others, 1, 0)
            raise UnknownNameError(
                f"this torch cannot count {name!r}: {why}; the nearest is {nearest_other!r}"
            )
        if name.startswith("cuda.") and self._counts[routes.DROPPED_BY_CUPTI]:
            gap = "CUPTI's buffers filled up, and it dropped records; count a shorter block"
        is_of_this_thread = not name.startswith("cuda.")  # CUPTI sees every thread.
        if self._threads.names() and is_of_this_thread:
            gap = gap or (
                f"torch cannot count what other threads run, and {some_of(self._threads.names())} "
                "ran; count on that thread, or keep it out of the block"
            )
        if gap is not None and name not in _FROM_COMPILERS:
            raise ProfilerError(f"{name!r} was not counted throughout: {gap}")

    def __getitem__(self, name: str) -> int:
        __tracebackhide__ = True
        # The read that makes the profiler stop for good is itself still whole.
        gap = self._listener.lost
        self._catch_up()
        latest_read[:] = [self]
        self._check(name, gap)
        return self._counts[name]

    def __iter__(self) -> Iterator[str]:
        """Yield the names whose count is not 0."""
        if self._listener.lost is not None:
            raise ProfilerError(f"not everything was counted: {self._listener.lost}")
        self._catch_up()
        return iter([name for name in self._counts if name not in _INTERNAL])

    def _on_this_thread(self) -> Counter[str]:
        """Return every count that is not 0, whatever other threads have done meanwhile."""
        return Counter({name: self._counts[name] for name in self})

    def keys(self) -> list[str]:
        return list(iter(self))

    def __contains__(self, name: str) -> bool:
        return self[name] > 0

    def __repr__(self) -> str:
        if self._stack is None:
            return "torchrig.count(), not yet entered"
        with contextlib.suppress(ProfilerError):
            self._catch_up()
        counts = self._counts
        operators = [name for name, _ in counts.most_common() if "::" in name]
        operators = [name for name in operators if not name.startswith("autograd::")]
        named = sorted(name for name in counts if "::" not in name and name not in _INTERNAL)
        lines = [f"{name} = {counts[name]}" for name in named]
        if operators:
            shown = [f"{name} = {counts[name]}" for name in operators]
            lines.append(some_of(shown, _MOST_OPERATORS_SHOWN))
        if self._threads.names():
            lines.append(f"and whatever {some_of(self._threads.names())} ran, which is not seen")
        lines += list(dict.fromkeys(self._reasons))[:_MOST_REASONS_SHOWN]
        return "\n  ".join(["What ran:", *(lines or ["nothing"])])


def count() -> Counts:
    """Count what is compiled and what runs inside a `with` block."""
    return Counts()
