"""Which of a baseline's tests run before a failed one. They may prepare the way for it."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from torchrig._pytest.controller.live_run import LiveRun
from torchrig._schedule.events import Test

_SECONDS_OF_A_QUICK_SUITE = 10


class Company:
    """Groups of tests, each of which runs in one worker and in the baseline's own order."""

    def __init__(self, run: LiveRun, key: Callable[[Test], Hashable]) -> None:
        """A group is all the files that had tests in one of today's lanes, or an isolated file."""
        self._tests = run.tests
        record = run.record
        self._ran_today = set(map(key, self._tests))
        self._left_out = {*record.unchanged, *(record.shard.elsewhere if record.shard else ())}
        self._names_tests = any("::" in each for each in run.config.option.file_or_dir)
        is_quick = sum(test.duration_s for test in record.tests) < _SECONDS_OF_A_QUICK_SUITE
        self._lanes = ["all" if is_quick else str(test.worker) for test in record.tests]
        self._lanes_of_file: dict[str, set[str]] = defaultdict(set)
        for test, lane in zip(self._tests, self._lanes, strict=False):
            self._lanes_of_file[test.address.file].add(lane)
        self._every_lane = set(self._lanes)

    def of_failed(self, index: int) -> str | None:
        """Name the group of one of today's tests, unless it runs alone."""
        test = self._tests[index]
        if test.isolate == "test":
            return None
        return self._lanes[index] if test.isolate == "worker" else test.address.file

    def that_need(self, test: Test, key: Hashable) -> set[str]:
        """Name the groups of one of the baseline's tests. One that today's version lacks counts."""
        is_unselected = key not in self._ran_today and (
            self._names_tests or test.id in self._left_out
        )
        if test.isolate == "test" or is_unselected:
            return set()
        file = test.address.file
        if test.isolate == "file":
            return {file}
        return self._lanes_of_file.get(file, self._every_lane)
