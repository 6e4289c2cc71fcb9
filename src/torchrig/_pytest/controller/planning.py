"""From collected tests and their timings to bundles and a queue; and back to timings."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pytest

from torchrig._pytest.core_options import DEFAULT_TIMEOUT
from torchrig._pytest.messages import Collected
from torchrig._pytest.settings import Settings
from torchrig._records import timings
from torchrig._records.files import UnreadableError, printable
from torchrig._records.reading import NewerFormatError
from torchrig._records.run import RunRecord
from torchrig._records.timings import Timings, file_of
from torchrig._records.units import counted, format_duration, some_of
from torchrig._report.text import harmless
from torchrig._schedule import bundles, costs, queue

_MOST_NAMED = 4
_QUICK_SECONDS = DEFAULT_TIMEOUT / 10


class History:
    """The timings in pytest's cache folder. Two runs at once may each replace the file, whole."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._path: Path | None = None
        cache = getattr(config, "cache", None)
        if cache is not None:
            with contextlib.suppress(OSError):
                self._path = cache.mkdir("torchrig") / "timings.json"

    def read(self) -> Timings:
        try:
            return Timings() if self._path is None else timings.read(self._path)
        except NewerFormatError:
            self._path = None  # It is a later torchrig's to keep.
        except UnreadableError:
            pass  # It is only a cache, and this run will write another.
        return Timings()

    def quick_tests(self) -> set[str]:
        return timings.quick_tests(self.read(), _QUICK_SECONDS)

    def add(self, record: RunRecord, collected: Collected) -> None:
        latest = timings.of_tests(record)
        history = self.read()  # Afresh, in case another run has written it.
        if self._path is None or not latest.tests:
            return
        timings.add_passes(history, record, _QUICK_SECONDS)
        timings.add_run(history, latest)
        self._forget_the_gone(
            history,
            {*(test.id for test in record.tests), *collected.reports.deselected, *record.unchanged},
        )
        with contextlib.suppress(OSError):
            timings.write(history, self._path)

    def _forget_the_gone(self, history: Timings, seen: set[str]) -> None:
        config = self._config
        gone = {file for file in history.files if not (config.rootpath / file).exists()}
        is_partial = getattr(config.option, "lf", False) or any("::" in a for a in config.args)
        whole = set() if is_partial else set(map(file_of, seen))
        history.files = {file: cost for file, cost in history.files.items() if file not in gone}
        gone |= whole
        history.tests = {
            name: seconds
            for name, seconds in history.tests.items()
            if name in seen or file_of(name) not in gone
        }
        history.device_bytes = {k: v for k, v in history.device_bytes.items() if k in history.tests}
        history.not_quick = [name for name in history.not_quick or () if name in history.tests]
        history.picking_devices = [
            each for each in history.picking_devices if each in history.tests
        ]


def known_timings(config: pytest.Config, settings: Settings, collected: Collected) -> Timings:
    """A given file comes first, though it may be from a machine with no GPU."""
    given = settings.timings
    if given is not None and not collected.devices.names:
        return given
    is_needed = (
        settings.jobs > 1 or settings.plan or collected.devices.names
    )  # One lane keeps its order.
    history = History(config).read() if is_needed else Timings()
    if given is None:
        return history
    return msgspec.structs.replace(
        given,
        device_bytes=history.device_bytes | given.device_bytes,
        picking_devices=history.picking_devices + given.picking_devices,
    )


class Plan:
    """The run's bundles, with what they are expected to take."""

    def __init__(
        self, config: pytest.Config, settings: Settings, collected: Collected, known: Timings
    ) -> None:
        self._tests = collected.tests
        self._known = known
        self._jobs = settings.jobs
        self._placements = [test.placement for test in collected.tests]
        self._costs = costs.of_tests(
            collected.tests, known, imports=collected.forking.hazard is not None
        )
        has_an_order = ("failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset")
        reorders = not any(getattr(config.option, name, False) for name in has_an_order)
        reorders &= not collected.is_in_order
        self._bundles = bundles.pack(self._placements, self._costs, self._jobs, reorders=reorders)

    def queue(self) -> queue.Queue:
        return queue.Queue(self._placements, self._costs, self._bundles, self._jobs)

    def lines(self) -> Iterator[str]:
        """Yield what `--plan` prints."""
        ids = [printable(test.id) for test in self._tests]
        for bundle in self._bundles:
            own = [ids[index] for unit in bundle.units for index in unit]
            files = some_of([*dict.fromkeys(map(file_of, own))], _MOST_NAMED)
            contents = own[0] if len(own) == 1 else f"{counted(len(own), 'test')} in {files}"
            kind = "slow" if bundle.is_slow else "bundle"
            yield harmless(f"{kind:6} {format_duration(bundle.seconds):>9}  {contents}")
        seconds = queue.predict(self._placements, self._costs, self._bundles, self._jobs)
        seconds += self._known.session_fixtures_s * bool(ids)
        slow = sum(bundle.is_slow for bundle in self._bundles)
        first = f"{slow} of them slow and started first" if slow else "with no slow one"
        unknown = sum(name not in self._known.tests for name in ids)
        guessed = f"; {counted(unknown, 'test')} with no timing, estimated" if unknown else ""
        yield (
            f"{counted(len(self._bundles), 'bundle')}, {first}; "
            f"predicted {format_duration(seconds)} after collection, "
            f"with {counted(self._jobs, 'job')}{guessed}"
        )
