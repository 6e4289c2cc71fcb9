"""The record of a benchmark run, as `--json` stores it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from torchrig._records.shards import Shard

Status = Literal["ok", "skipped", "failed", "crashed", "timeout", "out-of-memory"]
Verdict = Literal["slower", "faster", "same", "inconclusive"]
MemoryVerdict = Literal["more", "less", "same"]
MemoryFigure = Literal["peak", "held", "gain"]
MEMORY_FIGURES: tuple[MemoryFigure, ...] = ("peak", "held", "gain")
Work = Literal["more", "less", "other"]
Change = Literal["added", "removed", "newly-fails", "newly-runs", "newly-skips", "unknown"]
FAILING_CHANGES = ("newly-fails", "newly-skips", "unknown")
DEFAULT_MARGIN = 0.02
_NotNegative = Annotated[float, msgspec.Meta(ge=0)]


class CaseInfo(msgspec.Struct, kw_only=True):
    """What tells one case from every other."""

    id: str
    name: str
    params: dict[str, str]
    tags: tuple[str, ...]
    device: str
    mode: str
    """Empty, until the set-up has run, where the benchmark declares none."""
    compiler: str
    location: str
    operator_case: str | None = None
    """Its name under operator_benchmark, where names may repeat."""

    @property
    def label(self) -> str:
        """The id, with whatever else tells this case from its siblings."""
        return self._label("")

    @property
    def shard_key(self) -> str:
        """It leaves out the mode, which may not be known until the case is set up."""
        return f"{self.location.rpartition(':')[0]}::{self.id} {self.device} {self.compiler}"

    def _label(self, variant: str) -> str:
        settings = (self.device, self.mode, self.compiler)
        unusual = [each for each in settings if each not in ("cpu", "forward", "eager")]
        return " ".join(filter(None, [self.id, variant, *unusual]))


class ProcessSamples(msgspec.Struct):
    block_length: int
    times_s: list[float]
    """For each block, the mean of its calls."""
    device_times_s: list[float]
    yardstick_s: _NotNegative = 0.0
    """The time of a fixed piece of work, taken just after the blocks."""
    device_is_held: bool | UnsetType = UNSET
    """The device times leave out the host's time to launch."""


class Baseline(msgspec.Struct, kw_only=True):
    """How a case went in the version that it was compared with."""

    status: Status
    message: str = ""
    details: str = ""
    median_s: float | None = None
    low_s: float | None = None
    high_s: float | None = None
    device_median_s: float | None = None
    peak_bytes: int | None = None
    held_bytes: int | None = None
    gain_bytes: int | None = None
    path: dict[str, int] = {}
    warnings: list[str] = []
    processes: list[ProcessSamples] = []


class OperatorUse(msgspec.Struct):
    """One operator's part in one call of a case."""

    calls: float = 0
    shapes: list[str] = []
    seconds: float = 0.0


class OperatorChange(msgspec.Struct):
    name: str
    baseline: OperatorUse
    current: OperatorUse


class Explanation(msgspec.Struct):
    """What differs between the versions of a slower or faster case."""

    operators: list[OperatorChange]
    python_s: float | None = None
    """The change in the time outside operators, where that is most of the whole."""


class Step(msgspec.Struct):
    """A commit that made a case slower."""

    commit: str | None
    """None for the uncommitted changes, or where some commits could not be tried."""
    title: str
    ratio: float | None
    """Over the commit before it. None if the two could not be told apart."""


class Result(CaseInfo, kw_only=True):
    """How one variant of one case went."""

    variant: str
    status: Status
    elapsed_s: float = 0.0
    message: str = ""
    details: str = ""
    median_s: float | None = None
    low_s: float | None = None
    high_s: float | None = None
    device_median_s: float | None = None
    device_low_s: float | None = None
    device_high_s: float | None = None
    compile_s: float | None = None
    peak_bytes: int | None = None
    peak_bytes_by_device: dict[str, int] = {}
    held_bytes: int | None = None
    """The tensor memory that is alive after the set-up, at most, between calls."""
    gain_bytes: int | None = None
    """What each further call adds to that."""
    path: dict[str, int] = {}
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    ratio_of: Literal["device"] | UnsetType = UNSET
    """The device time decided the verdict, and the ratio is of that and not of the wall time."""
    verdict: Verdict | None = None
    detectable: float | None = None
    change: Change | None = None
    memory_verdict: MemoryVerdict | None = None
    """It is "more" if any figure has risen."""
    memory_moves: dict[MemoryFigure, MemoryVerdict] | UnsetType = UNSET
    """The figures that have moved by more than the margin."""
    work: Work | UnsetType = UNSET
    """How the operators' calls and shapes differ from the baseline's."""
    baseline: Baseline | None = None
    warnings: list[str] = []
    processes: list[ProcessSamples] = []
    extra_info: dict[str, Any] | UnsetType = UNSET
    explanation: Explanation | UnsetType = UNSET
    first_bad_commit: str | UnsetType = UNSET
    steps: list[Step] | UnsetType = UNSET

    @property
    def is_failure(self) -> bool:
        return self.status not in ("ok", "skipped")

    @property
    def label(self) -> str:
        return self._label(self.variant)

    @property
    def has_moved(self) -> bool:
        return self.verdict in ("slower", "faster")

    @property
    def moved_memory(self) -> dict[MemoryFigure, MemoryVerdict]:
        """A record with no `memory_moves` has a verdict on the peak alone."""
        if self.memory_moves is not UNSET:
            return self.memory_moves
        verdict = self.memory_verdict or "same"
        return {} if verdict == "same" else {"peak": verdict}

    @property
    def path_changed(self) -> bool:
        old = self.baseline
        return old is not None and old.status == self.status == "ok" and old.path != self.path

    @property
    def identity(self) -> tuple[str, ...]:
        return self.id, self.variant, self.device, self.mode, self.compiler


def memory_figure(of: Result | Baseline, figure: MemoryFigure) -> int | None:
    size: int | None = getattr(of, f"{figure}_bytes")
    return size


class Torch(msgspec.Struct):
    version: str
    commit: str
    cuda: str | None
    threads: int


class Machine(msgspec.Struct, kw_only=True):
    platform: str
    processor: str
    cores: int
    memory_bytes: int
    python: str
    torch: Torch | None = None
    devices: dict[str, str] = {}


class Comparison(msgspec.Struct, kw_only=True):
    kind: Literal["ref", "python", "noise", "saved"]
    baseline: str
    commit: str | None = None
    python: str | None = None
    torch: Torch | None = None
    imports: dict[str, tuple[str, str]] = {}
    """For each package that the versions took from different files: the baseline's, then ours."""


class CommitFacts(msgspec.Struct, kw_only=True):
    """What puts a commit in its place in a history."""

    time: int
    """When it was committed, in Unix seconds."""
    parents: list[str]
    title: str


class BenchRecord(msgspec.Struct, kw_only=True):
    """A whole benchmark run."""

    format: Literal["torchrig-bench-run"] = "torchrig-bench-run"
    version: int = 1
    torchrig: str
    arguments: list[str]
    started: str
    commit: str | None
    commit_facts: CommitFacts | UnsetType = UNSET
    check: bool
    margin: _NotNegative = DEFAULT_MARGIN
    memory_margin: float | None = None
    """With one, a case that needs more memory fails the run."""
    machine: Machine
    comparison: Comparison | None = None
    shard: Shard | None = None
    results: list[Result] = []
    errors: list[str] = []
    notes: list[str] = []
    complete: bool = False

    def counts_against(self, result: Result) -> bool:
        """In a comparison, only what has got worse fails the run."""
        if self.comparison is None or self.comparison.kind == "noise":
            return result.is_failure
        is_worse = result.verdict == "slower" or result.change in FAILING_CHANGES
        return is_worse or self.needs_too_much_memory(result)

    def needs_too_much_memory(self, result: Result) -> bool:
        return self.memory_margin is not None and result.memory_verdict == "more"

    @property
    def has_verdicts(self) -> bool:
        return any(each.verdict for each in self.results)

    @property
    def has_failed(self) -> bool:
        return bool(self.errors) or any(map(self.counts_against, self.results))
