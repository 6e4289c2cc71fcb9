"""Passing what children report through the controller's own hooks, and into the run's record."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import pytest

from torchrig._pytest import symptoms, wire
from torchrig._pytest.compat import private
from torchrig._pytest.controller.attempt import Attempt, Verdict
from torchrig._pytest.controller.repeating.command import Command
from torchrig._pytest.hooks import ControllerPart
from torchrig._pytest.messages import Remark
from torchrig._records.files import printable
from torchrig._records.run import Failure, Outcome, RunRecord, TestRecord
from torchrig._report.text import first_line
from torchrig._schedule.events import Done, Test
from torchrig._schedule.findings import Finding
from torchrig._schedule.reruns.rerun import ABSENT, RerunResult, Symptom


def failure_of(report: Any) -> Failure:
    longrepr = report.longrepr
    details = report.longreprtext
    ordinary: Outcome = "failed" if report.when == "call" else "error"
    message = getattr(getattr(longrepr, "reprcrash", None), "message", None)
    rank = longrepr.rank if isinstance(longrepr, Verdict) else None
    return Failure(
        outcome=longrepr.outcome if isinstance(longrepr, Verdict) else ordinary,
        phase=report.when,
        message=printable(message or details.rpartition("\n")[2]),
        details=printable(details),
        output=printable("".join(f"--- {title}\n{text}\n" for title, text in report.sections)),
        rank=msgspec.UNSET if rank is None else rank,
        subtest=symptoms.subtest_of(report) or msgspec.UNSET,
    )


def last_words(text: str) -> str:
    """Return the line of an error's report that says most."""
    lines = (line.removeprefix("E ").strip() for line in reversed(text.splitlines()))
    return printable(next(filter(None, lines), ""))


class Results:
    """The run's record, as the results of its tests come in."""

    def __init__(
        self,
        *,
        config: pytest.Config,
        tests: list[Test],
        record: RunRecord,
        started: float,
        command: Command,
        parts: Sequence[ControllerPart],
        keeps_symptoms: bool,
        are_reruns: bool = False,
    ) -> None:
        """If the tests `are_reruns`, their warnings and properties have been reported once."""
        self.config = config
        self.record = record
        self.started = started
        self.command = command
        self.keeps_symptoms = keeps_symptoms
        self.are_reruns = are_reruns
        self._tests = tests
        self._parts = parts
        self.holder: Callable[[int, Result], object] | None = None
        self.failures: dict[int, dict[int, RerunResult]] = {}
        """If it keeps symptoms, how each failed test went under each seed that it failed under."""
        self.failed_reports = 0
        """How many the controller's hooks have been given."""
        self.wanted_status = 0
        """What a hook at the end of a worker's session has asked for."""
        self.most_forgiven = 0
        """The most failures in one worker whose hooks then set the status to 0."""
        self.summaries: list[str] = []
        """What hooks wrote for the terminal in the workers."""
        self.unreported: dict[int, pytest.TestReport] = {}
        """By their ids, the reports of accepted attempts that no hook here has had yet."""
        self._said: set[Remark] = set()
        record.paths = command.paths
        record.tests = [TestRecord(id=printable(test.id), outcome="not-run") for test in tests]

    def hold_each(self, holder: Callable[[int, "Result"], object]) -> None:
        """Have `holder` get each finished result, whose reports wait for `Result.release`."""
        assert self.holder is None, "only one feature of a run can hold its results"
        self.holder = holder

    def begin(self, index: int) -> "Result":
        result = Result(self, index, self._tests[index], self.record.tests[index])
        # With nothing to interleave, show the test while it runs.
        if self.record.jobs == 1 and self.holder is None:
            result.announce()
        return result

    def credit(self, index: int, findings: Sequence[Finding]) -> None:
        """Tell the features of a test's findings. A rerun's count only if a feature says so."""
        if findings and not self.are_reruns:
            for part in self._parts:
                part.rig_credit(index, findings)

    def by_category(self) -> dict[str, list[Any]]:
        """Return every result so far, as pytest's terminal reporter sorts them."""
        config = self.config
        reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
        stats = {category: list(entries) for category, entries in reporter.stats.items()}
        for report in self.unreported.values():
            category, *_ = config.hook.pytest_report_teststatus(report=report, config=config)
            stats.setdefault(category, []).append(report)
        return stats

    def note(self, text: str, is_fault: bool = False) -> None:
        """Add a note or a fault to the record, once, though each worker may say the same."""
        remark = Remark(text, is_fault)
        if remark not in self._said:
            self._said.add(remark)
            lines = self.record.faults if is_fault else self.record.notes
            lines.append(printable(text))


class Result:
    """One test's reports. Its last teardown is held back until `close`."""

    def __init__(self, results: Results, index: int, test: Test, record: TestRecord) -> None:
        self._results = results
        self._hook = results.config.hook
        self._index = index
        self.test = test
        self.record = record
        self.findings: list[Finding] = []
        """Those of the attempt that stands, and of any late teardown."""
        self.failed_report: pytest.TestReport | None = None
        self.has_failed_a_check = False
        self.is_published = False
        self._announced = False
        self._outcome: Outcome = "not-run"
        self._failure: Outcome | None = None
        self._retried: Attempt | None = None
        self._whole_device: int | None = None
        self._held: list[tuple[pytest.TestReport, bool]] | None = None
        """While it is held, each report with whether that ends an attempt."""
        if results.holder is not None:
            self._held = []
        self._symptoms: list[Symptom] = []
        self._late_symptoms: list[Symptom] = []

    def announce(self) -> None:
        if not self._announced:
            self._announced = True
            self._hook.pytest_runtest_logstart(nodeid=self.test.id, location=self.test.location)

    def _log(self, report: pytest.TestReport, *, ends_attempt: bool = False) -> None:
        if self._held is not None:
            self._held.append((report, ends_attempt))
            return
        self.announce()
        self._results.unreported.pop(id(report), None)
        report.item_index = self._index  # type: ignore[attr-defined]
        self._hook.pytest_runtest_logreport(report=report)
        self._results.failed_reports += report.failed
        if ends_attempt or report.when == "teardown":
            self._announced = False
            self._hook.pytest_runtest_logfinish(nodeid=self.test.id, location=self.test.location)

    def release(self, index: int) -> None:
        """Pass on the reports that were held, as those of the run's test with this index."""
        held = self._held or []
        self._held = None
        self._index = index
        for report, ends_attempt in held:
            self._log(report, ends_attempt=ends_attempt)

    @property
    def has_failed(self) -> bool:
        """Say whether the attempt that stands has failed so far."""
        return self._final.failed

    @property
    def in_brief(self) -> RerunResult:
        """Return what can be compared with another run of the test."""
        final = self._final
        symptoms = []
        why_not_run = ""
        if final.missing is not None or final.phase is None:
            said = final.missing or (final.ending and final.ending.in_full("start-up"))
            why_not_run = last_words(said or ABSENT)
        elif self.failed_report is not None:
            symptoms = [*final.symptoms_of_ranks, *self._symptoms, *self._late_symptoms]
            if not symptoms:
                why_not_run = "its failure could not be read"
        elif self._outcome not in ("passed", "xpassed"):
            why_not_run = f"{self._outcome}: {self.record.reason}"
        return RerunResult(symptoms, why_not_run, final.findings, self.has_failed_a_check)

    def _symptoms_of(self, report: pytest.TestReport) -> list[Symptom]:
        if not (report.failed and self._results.keeps_symptoms):
            return []
        return symptoms.of_report(report, self.test.address.file)

    def _count(self, attempt: Attempt) -> None:
        record = self.record
        record.attempts += max(1, sum(report.when == "setup" for report in attempt.reports))
        record.worker = attempt.worker_name
        if record.started_s is None:
            record.started_s = round(attempt.started - self._results.started, 6)

    def add_retried(self, attempt: Attempt) -> None:
        self._count(attempt)
        self._retried = attempt
        report = next(report for report in attempt.reports if report.failed)
        self.record.failures.append(failure_of(report))
        self.record.duration_s += sum(each.duration for each in attempt.reports)
        # The outcome that pytest-rerunfailures uses, and reporting plugins know.
        outcome: Any = "rerun"
        where = (report.nodeid, report.location, report.keywords)
        number = self.record.attempts - 1
        rerun = pytest.TestReport(*where, outcome, report.longrepr, "call", rerun=number)
        self._log(rerun, ends_attempt=True)

    def add_crowded_out(self, attempt: Attempt) -> None:
        self.record.ran_again_alone = True
        failed = [report for report in attempt.reports if report.failed]
        if failed:
            self.record.error_beside_others = first_line(failure_of(failed[0]).message)
        if attempt.done is not None and attempt.done.usage is not None:
            self._whole_device = attempt.done.usage.size

    def add_final(self, attempt: Attempt) -> None:
        """Take the test's last attempt. If that proves nothing, the failure before it stands."""
        self._count(attempt)
        if self._retried is not None and not (attempt.failed or attempt.has_passed):
            attempt = self._retried  # Only a pass excuses a failure.
            self.record.failures.pop()
            for report in filter(lambda each: each.failed, attempt.reports):
                report.sections.append(("its retry", "did not run to a pass, so this stands"))
        self._final = attempt
        self._warnings = attempt.warnings
        self._add_findings(attempt)
        if attempt.done is not None:
            self._add_measures(attempt.done)
        self._unpublished = list(attempt.reports)
        self._teardown = None
        if self._unpublished and self._unpublished[-1].when == "teardown":
            self._teardown = self._unpublished.pop()
        self._results.unreported.update((id(report), report) for report in self._unpublished)

    def _add_findings(self, attempt: Attempt) -> None:
        findings = attempt.findings
        self.findings += findings
        self._results.credit(self._index, findings)

    def _add_measures(self, done: Done) -> None:
        record = self.record
        record.fixtures_s, record.session_fixtures_s = done.fixtures_s
        record.pollution = list(map(printable, done.pollution))
        record.peak_bytes = done.memory.peaks
        record.resident_before = done.memory.resident_before
        if done.usage is not None:
            record.picks_devices = done.usage.picks_devices
            record.device_bytes = done.usage.size
            # If it ran out and then seems to take nothing, it takes what torch does not see.
            if self._whole_device and not done.usage.size:
                record.device_bytes = self._whole_device

    def fail(
        self, headline: str, *details: str, outcome: Outcome = "failed", rank: int | None = None
    ) -> None:
        """Fail the test for what a check has found. Call this only from `rig_judge`."""
        # The call's own report comes after its subtests'; a skipped set-up has none.
        report = self._unpublished[-1]
        self._final.overrule(report, Verdict(self.test, outcome, headline, *details, rank=rank))
        self.has_failed_a_check = True

    def publish(self) -> None:
        """Report the test, but for its teardown."""
        if not self._results.are_reruns:
            for entry in self._final.for_junit:
                private.add_to_junit(self._results.config, entry)
        self._final.for_junit.clear()
        self.is_published = True
        while self._unpublished:
            self._take(self._unpublished.pop(0))

    def add_late_teardown(self, rest: Attempt) -> None:
        self._warnings += rest.warnings
        if not rest.reports:  # It ended the run.
            return
        late = rest.reports[-1]
        held = self._teardown
        if rest.done is not None:
            self._add_findings(rest)
            self.record.fixtures_s += rest.done.fixtures_s[0]
            self.record.session_fixtures_s += rest.done.fixtures_s[1]
        if held is None or (late.failed and not held.failed):
            if held is not None and rest.ending is not None:
                late.sections[:0] = held.sections
                late.user_properties = held.user_properties
            self._teardown = late
        elif late.failed:
            self._late_symptoms += self._symptoms_of(late)
            held.sections.append(("error in a shared fixture's teardown", late.longreprtext))
        else:
            held.duration += late.duration
            held.sections += [each for each in late.sections if each not in held.sections]

    def close(self) -> None:
        self.publish()
        if self._teardown is not None:
            self._take(self._teardown)
        if not self._results.are_reruns:
            for warned in self._warnings:
                wire.report_warning(self._results.config, warned)
        record = self.record
        record.duration_s = round(record.duration_s, 6)
        if self._failure is not None:
            record.outcome = self._failure
        elif record.failures and self._outcome == "passed":
            record.outcome = "flaky"
        else:
            record.outcome = self._outcome
        if self._failure is not None and self._results.keeps_symptoms:
            self._results.failures[self._index] = {self._results.record.seed: self.in_brief}
        if self._results.holder is not None:
            self._results.holder(self._index, self)

    def _command(self) -> str:
        command = self._results.command
        if self.test.rerun is not None:  # The record does not say what ran before a rerun.
            return command.with_seed(self.test.rerun.seed).for_test(self.test, after_others=False)
        after_others = bool(self._final.position) or len(self._results.record.imports_s) > 1
        return command.for_test(self.test, after_others=after_others)

    @property
    def earlier(self) -> list[Test]:
        """The tests that its worker had run."""
        return self._final.history[: self._final.position]

    def _take(self, report: pytest.TestReport) -> None:
        record = self.record
        is_subtest = type(report) is not pytest.TestReport
        if not is_subtest:
            record.duration_s += report.duration
        if report.when == "setup":  # pytest-rerunfailures may be starting afresh.
            self._failure = self.failed_report = None
            self._symptoms = []
        # Which rank is blamed is a race, so each one's own failure stands for that.
        blames_a_rank = self._final.rank is not None and self._final.symptoms_of_ranks
        if not blames_a_rank or getattr(report.longrepr, "outcome", None) == "timeout":
            self._symptoms += self._symptoms_of(report)
        if report.failed or report.outcome == "rerun":  # type: ignore[comparison-overlap]
            record.reproduce = self._command()
            if isinstance(report.longrepr, Verdict):
                report.longrepr.details.append(f"reproduce: {record.reproduce}")
            failure = failure_of(report)
            record.failures.append(failure)
            if report.failed and (self._failure is None or isinstance(report.longrepr, Verdict)):
                self._failure = failure.outcome
                self.failed_report = report
        elif not is_subtest and (report.when == "call" or report.skipped):
            self._outcome, record.reason = _unfailed(report)
        self._log(report)


def _unfailed(report: pytest.TestReport) -> tuple[Outcome, str]:
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed", printable(report.wasxfail)
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
        return "skipped", printable(reason.removeprefix("Skipped: "))
    return "passed", ""
