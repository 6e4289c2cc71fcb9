"""What tests and benchmarks take: the file behind `--timings`, and a checkout's history."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from torchrig._records import reading, writing
from torchrig._records.bench import BenchRecord
from torchrig._records.files import UnreadableError
from torchrig._records.run import RunRecord

_FORMAT = "torchrig-timings"
_WEIGHT_OF_LATEST = 0.5
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class FileCost(msgspec.Struct):
    import_s: _Seconds = 0.0
    fixtures_s: _Seconds = 0.0
    """What each worker that enters the file pays for its shared fixtures."""


class Timings(msgspec.Struct, kw_only=True):
    format: Literal["torchrig-timings"] = "torchrig-timings"
    version: int = 1
    session_fixtures_s: _Seconds = 0.0
    files: dict[str, FileCost] = {}
    tests: dict[str, _Seconds] = {}
    benchmarks: dict[str, _Seconds] = {}
    device_bytes: dict[str, Annotated[int, msgspec.Meta(ge=0, le=2**60)]] = {}
    picking_devices: list[str] = []
    """The tests that read their worker's id or the list of devices as they ran."""
    not_quick: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The tests with no quick pass to their name. Only a checkout's own history has this."""


def file_of(test_id: str) -> str:
    return test_id.partition("::")[0]


def read(path: Path) -> Timings:
    """Read our own format, or pytest-split's `.test_durations` in either of its forms."""
    fields = reading.parse(reading.read_text(path), path)
    name = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(name, str) and name != _FORMAT:
        raise UnreadableError(
            f"{path} holds {name}, not timings; `torchrig show RECORD --timings FILE` writes those"
        )
    try:
        if name == _FORMAT:
            reading.refuse_newer(fields.get("version"), name, path)
            return msgspec.convert(fields, Timings)
        durations = msgspec.convert(fields, dict[str, _Seconds] | list[tuple[str, _Seconds]])
    except msgspec.ValidationError as error:
        raise UnreadableError(f"{path} does not hold timings in seconds: {error}") from None
    return Timings(tests=dict(durations))


def write(timings: Timings, path: Path) -> None:
    """In order, so that a committed file changes only where the times do."""
    writing.write(timings, path, sort_keys=True)


def of_tests(record: RunRecord) -> Timings:
    timings = Timings(files={file: FileCost(seconds) for file, seconds in record.imports_s.items()})
    paid: dict[tuple[str, object], float] = defaultdict(float)
    for number, test in enumerate(record.tests):
        if test.started_s is not None:
            own = test.duration_s - test.fixtures_s - test.session_fixtures_s
            timings.tests[test.id] = round(max(0.0, own) / max(1, test.attempts), 6)
            if test.device_bytes is not None:
                timings.device_bytes[test.id] = test.device_bytes
            if test.picks_devices:
                timings.picking_devices.append(test.id)
            visit = number if record.isolate == "test" else test.worker
            paid[file_of(test.id), visit] += test.fixtures_s
            timings.session_fixtures_s = max(timings.session_fixtures_s, test.session_fixtures_s)
    for (file, _), seconds in paid.items():
        cost = timings.files.setdefault(file, FileCost())
        cost.fixtures_s = round(max(cost.fixtures_s, seconds), 6)
    return timings


def of_benchmarks(record: BenchRecord) -> Timings:
    timings = Timings()
    for result in record.results:
        known = timings.benchmarks.get(result.shard_key, 0.0)
        timings.benchmarks[result.shard_key] = round(known + result.elapsed_s, 6)
    return timings


def _smoothed(old: float | None, new: float) -> float:
    return new if old is None else round(old + _WEIGHT_OF_LATEST * (new - old), 6)


def add_run(history: Timings, latest: Timings) -> None:
    for test_id, seconds in latest.tests.items():
        history.tests[test_id] = _smoothed(history.tests.get(test_id), seconds)
    history.device_bytes |= latest.device_bytes
    still = (name for name in history.picking_devices if name not in latest.tests)
    history.picking_devices = sorted({*still, *latest.picking_devices})
    ran = set(map(file_of, latest.tests))
    for file, cost in latest.files.items():
        old = history.files.setdefault(file, cost)
        old.import_s = _smoothed(old.import_s, cost.import_s)
        if file in ran:
            old.fixtures_s = _smoothed(old.fixtures_s or None, cost.fixtures_s)
    if ran:
        earlier = history.session_fixtures_s or None
        history.session_fixtures_s = _smoothed(earlier, latest.session_fixtures_s)


def add_passes(history: Timings, record: RunRecord, quick_seconds: float) -> None:
    """Note which tests have passed quickly. Call this before `add_run`."""
    is_known = history.not_quick is not msgspec.UNSET
    others = set(history.not_quick or ()) if is_known else set(history.tests)
    for test in record.tests:
        if test.outcome == "passed" and test.duration_s <= quick_seconds:
            others.discard(test.id)
        # One that has timed out may have grown longer on purpose, and must get its chance.
        elif test.outcome in ("passed", "timeout") or test.id not in history.tests:
            others.add(test.id)
    history.not_quick = sorted(others)


def quick_tests(history: Timings, quick_seconds: float) -> set[str]:
    """Return the tests that have passed quickly, even were their shared fixtures all their own."""
    if history.not_quick is msgspec.UNSET:
        return set()
    spare = quick_seconds - history.session_fixtures_s
    of_files = {file: cost.fixtures_s for file, cost in history.files.items()}
    quick = {
        name
        for name, seconds in history.tests.items()
        if seconds + of_files.get(file_of(name), 0) <= spare
    }
    return quick.difference(history.not_quick)
