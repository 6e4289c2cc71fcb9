"""A run that is under way, as a feature sees it, and the reruns that it can ask for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from torchrig._pytest.controller import lane
from torchrig._pytest.controller.machines import Local
from torchrig._pytest.controller.results import Result, Results
from torchrig._pytest.controller.worker_handle import LaneContext
from torchrig._records.run import RunRecord
from torchrig._schedule import bundles
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.events import Test
from torchrig._schedule.findings import Finding
from torchrig._schedule.queue import Queue
from torchrig._schedule.reruns.rerun import Rerun, RerunResult, as_tests

_LEAST_SECONDS = 0.01
OnResult = Callable[[int, Result], object]


class LiveRun:
    """The run's tests and their results so far. An index is a place in `tests` and the record."""

    def __init__(self, context: LaneContext) -> None:
        self._context = context
        self._results = context.results
        self.config = context.session.config
        self.settings = context.settings
        self.tests = context.dispatcher.tests
        self.record = context.results.record
        self.command = context.results.command
        self.failures = context.results.failures
        """How each failed test went, by index and seed. It needs `Need.COMPARED_FAILURES`."""

    @property
    def failed_reports(self) -> int:
        """How many of the session's failures came from the tests' own reports."""
        return self._results.failed_reports

    def note(self, text: str, *, is_fault: bool = False) -> None:
        """Add a line to the summary. A fault also fails the run."""
        self._results.note(text, is_fault)

    def is_stopping(self) -> bool:
        return self._context.is_stopping()

    def hold_results(self, on_result: OnResult) -> None:
        """Get each finished test before any reporter does. Its reports await `Result.release`."""
        self._results.hold_each(on_result)

    def credit(self, index: int, findings: Sequence[Finding]) -> None:
        """Count a rerun's findings as those of one of the run's own tests."""
        self._results.credit(index, findings)

    def count_another_test(self) -> None:
        """Say that a rerun is about to be released as a test that the run had left out."""
        self._context.session.testscollected += 1

    def on(self, machines: Local) -> "LiveRun":
        """Return the same run, with its reruns in the workers of another version's collector."""
        return LiveRun(replace(self._context, machines=machines, remembered=[]))

    def rerun(self, reruns: Sequence[Rerun], on_result: OnResult) -> RunRecord:
        """Put these through the lanes, unseen by any reporter, and return a record of their own.

        `on_result` hears of each as it ends, by its position among `reruns`.
        """
        tests, places = as_tests(reruns)
        positions_by_place: dict[int, list[int]] = defaultdict(list)
        for position, place in enumerate(places):
            positions_by_place[place].append(position)

        def hear(place: int, result: Result) -> None:
            for position in positions_by_place[place]:
                on_result(position, result)

        context = self._context_for(tests)
        context.results.hold_each(hear)
        for number in range(self.settings.jobs):
            context.gpus.reservations.unpark(number)
        if tests:
            lane.run_lanes(context, self.config.pluginmanager.get_plugin("terminalreporter"))
        return context.results.record

    def results_of(self, reruns: Sequence[Rerun]) -> list[RerunResult]:
        found = [RerunResult(why_not_run="the run was stopped first")] * len(reruns)

        def hear(position: int, result: Result) -> None:
            found[position] = result.in_brief

        self.rerun(reruns, hear)
        return found

    def _queue_for(self, tests: Sequence[Test]) -> Queue:
        durations = {test.id: test.duration_s for test in self.record.tests}
        seconds = [max(_LEAST_SECONDS, durations.get(test.id, 0)) for test in tests]
        costs = bundles.Costs(seconds, {})
        placements = [test.placement for test in tests]
        jobs = self.settings.jobs
        return Queue(placements, costs, bundles.pack(placements, costs, jobs, reorders=False), jobs)

    def _context_for(self, tests: list[Test]) -> LaneContext:
        """Return lanes for reruns, which cannot stop the run, and keep their faults and notes."""
        own = self._context.dispatcher
        dispatcher = Dispatcher(
            tests,
            self._queue_for(tests),
            retries=self.settings.retries,
            ends_together=own.ends_together,
            has_spare_ids=own.has_spare_ids,
            has_devices=own.has_devices,
        )
        results = Results(
            config=self.config,
            tests=tests,
            record=msgspec.structs.replace(self.record, notes=[], faults=[], sequences=[]),
            started=self._results.started,
            command=self.command,
            parts=self._context.parts,
            keeps_symptoms=True,
            are_reruns=True,
        )
        return replace(
            self._context, results=results, dispatcher=dispatcher, stops=[], worker_names={}
        )
