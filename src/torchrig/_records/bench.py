"""The record of a benchmark run, as `--json` stores it."""

from pathlib import Path
from typing import IO, Literal

import msgspec

Status = Literal["ok", "skipped", "failed", "crashed", "timeout", "out-of-memory"]
Verdict = Literal["slower", "faster", "same", "inconclusive"]


class CaseInfo(msgspec.Struct, kw_only=True):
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

    def _label(self, variant: str) -> str:
        settings = (self.device, self.mode, self.compiler)
        unusual = [each for each in settings if each not in ("cpu", "forward", "eager")]
        return " ".join(filter(None, [self.id, variant, *unusual]))


class ProcessSamples(msgspec.Struct):
    block_length: int
    times_s: list[float]
    """For each block, the mean of its calls."""
    device_times_s: list[float]


class Result(CaseInfo, kw_only=True):
    variant: str
    status: Status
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
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    verdict: Verdict | None = None
    warnings: list[str] = []
    processes: list[ProcessSamples] = []

    @property
    def is_failure(self) -> bool:
        return self.status not in ("ok", "skipped")

    @property
    def label(self) -> str:
        return self._label(self.variant)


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


class BenchRecord(msgspec.Struct, kw_only=True):
    format: Literal["torchrig-bench-run"] = "torchrig-bench-run"
    version: int = 1
    torchrig: str
    arguments: list[str]
    started: str
    commit: str | None
    check: bool
    results: list[Result] = []
    machine: Machine
    errors: list[str] = []
    complete: bool = False


class Journal:
    """Keeps a file that is a whole record after each result, at a cost that does not grow.

    Each result is written over the record's ending, with a new ending after it, in one write.
    """

    def __init__(self, record: BenchRecord, path: Path) -> None:
        self._record = record
        self._path = path
        self._file: IO[bytes] | None = None
        self._written = self._end_of_results = self._size = 0

    def update(self) -> None:
        frame = msgspec.json.encode(msgspec.structs.replace(self._record, results=[]))
        opening, marker, ending = frame.partition(b'"results":[')
        data = b""
        if self._file is None:  # Only now, so that a run that never starts destroys nothing.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file, data = self._path.open("wb", buffering=0), opening + marker
        for result in self._record.results[self._written :]:
            data += (b",\n" if self._written else b"\n") + msgspec.json.encode(result)
            self._written += 1
        self._file.seek(self._end_of_results)
        self._end_of_results += len(data)
        ending = (b"\n" + ending).ljust(self._size - self._end_of_results - 1) + b"\n"
        self._file.write(data + ending)
        self._size = self._end_of_results + len(ending)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
