"""Passing what children report through the controller's own hooks, and into the run's record."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import msgspec
import pytest

from torchrig._pytest import symptoms, wire
from torchrig._pytest.compat import private
from torchrig._pytest.controller.attempt import Attempt, Verdict
from torchrig._pytest.controller.repeating.command import Command
from torchrig._pytest.messages import Collected, Remark
from torchrig._records.ending import Ending
from torchrig._records.files import printable
from torchrig._records.inputs import Observed
from torchrig._records.leaks import LeakCheck, explanation
from torchrig._records.run import CollectionError, Failure, Outcome, RunRecord, TestRecord
from torchrig._records.status import Draws
from torchrig._report.terminal.memory import leak_headline
from torchrig._schedule.events import Test
from torchrig._schedule.reruns.rerun import ABSENT, RerunResult, Symptom
from torchrig._schedule.tolerances import Share


def failure_of(report: Any) -> Failure:
    longrepr, details = report.longrepr, report.longreprtext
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
        config: pytest.Config,
        tests: list[Test],
        record: RunRecord,
        started: float,
        command: Command,
    ) -> None:
        self.config = config
        self.started = started
        self.hold: Callable[[int, Result], object] | None = None
        """If set, it gets each finished result, whose reports wait for `Result.release`."""
        self.is_aside = False
        """Its tests are reruns, whose warnings and properties have been reported once."""
        self.inputs: dict[int, Observed] = {}
        self._alike: dict[Observed, Observed] = {}
        self.keeps_symptoms = False
        self.failures: dict[int, dict[int, RerunResult]] = {}
        """If it keeps them, how each failed test went under each seed that it failed under."""
        self.failed_reports = 0
        """How many the controller's hooks have been given."""
        self.shares: list[tuple[str, Share]] = []
        self.command = command
        self._tests = tests
        self.record = record
        self.wanted_status = 0
        """What a hook at the end of a worker's session has asked for."""
        self.most_forgiven = 0
        """The most failures in one worker whose hooks then set the status to 0."""
        self.summaries: list[str] = []
        """What hooks wrote for the terminal in the workers."""
        self.unreported: dict[int, pytest.TestReport] = {}
        """By their ids, the reports of accepted attempts that no hook here has had yet."""
        self._said: set[Remark] = set()
        record.paths = self.command.paths
        record.tests = [TestRecord(id=printable(test.id), outcome="not-run") for test in tests]

    def begin(self, index: int) -> "Result":
        result = Result(self, index, self._tests[index], self.record.tests[index])
        if (
            self.record.jobs == 1 and self.hold is None
        ):  # With nothing to interleave, show the test while it runs.
            result.announce()
        return result

    def add_inputs(self, index: int, observed: Observed | None) -> None:
        if observed is not None:
            if index in self.inputs:
                observed = observed.joined(self.inputs[index])
            self.inputs[index] = self._alike.setdefault(observed, observed)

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
        """Each worker may say the same."""
        if (remark := Remark(text, is_fault)) not in self._said:
            self._said.add(remark)
            (self.record.faults if is_fault else self.record.notes).append(printable(text))


class Result:
    """One test's reports. Its last teardown is held back until `close`."""

    def __init__(self, results: Results, index: int, test: Test, record: TestRecord) -> None:
        self._results = results
        self._hook = results.config.hook
        self._index = index
        self._test = test
        self._record = record
        self._announced = self.is_published = False
        self._outcome: Outcome = "not-run"
        self._failure: Outcome | None = None
        self._retried: Attempt | None = None
        self._whole_device: int | None = None
        self._held: list[tuple[pytest.TestReport, bool]] | None = [] if results.hold else None
        self.failed_report: pytest.TestReport | None = None
        self.draws: Draws | None = None
        self._symptoms: list[Symptom] = []
        self._late_symptoms: list[Symptom] = []

    def announce(self) -> None:
        if not self._announced:
            self._announced = True
            self._hook.pytest_runtest_logstart(nodeid=self._test.id, location=self._test.location)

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
            self._hook.pytest_runtest_logfinish(nodeid=self._test.id, location=self._test.location)

    def release(self, index: int) -> None:
        """Pass on the reports that were held, as those of the run's test with this index."""
        held, self._held, self._index = self._held or [], None, index
        for report, ends_attempt in held:
            self._log(report, ends_attempt=ends_attempt)

    @property
    def record(self) -> TestRecord:
        return self._record

    @property
    def in_brief(self) -> RerunResult:
        final = self._final
        loaded = frozenset(final.loaded)
        if final.missing is not None or final.phase is None:
            said = final.missing or (final.ending and final.ending.in_full("start-up"))
            return RerunResult(why_not_run=last_words(said or ABSENT), loaded=loaded)
        if self.failed_report is not None:
            found = [*final.symptoms_of_ranks, *self._symptoms, *self._late_symptoms]
            return RerunResult(found, "" if found else "its failure could not be read", loaded)
        has_passed = self._outcome in ("passed", "xpassed")
        why = "" if has_passed else f"{self._outcome}: {self._record.reason}"
        return RerunResult(why_not_run=why, loaded=loaded)

    def _symptoms_of(self, report: pytest.TestReport) -> list[Symptom]:
        if not (report.failed and self._results.keeps_symptoms):
            return []
        return symptoms.of_report(report, self._test.address.file)

    def _count(self, attempt: Attempt) -> None:
        record = self._record
        record.attempts += max(1, sum(report.when == "setup" for report in attempt.reports))
        record.worker = attempt.worker_name
        if record.started_s is None:
            record.started_s = round(attempt.started - self._results.started, 6)

    def add_retried(self, attempt: Attempt) -> None:
        self._count(attempt)
        self._retried = attempt
        report = next(report for report in attempt.reports if report.failed)
        self._record.failures.append(failure_of(report))
        self._record.duration_s += sum(each.duration for each in attempt.reports)
        # The outcome that pytest-rerunfailures uses, and reporting plugins know.
        outcome: Any = "rerun"
        where = (report.nodeid, report.location, report.keywords)
        number = self._record.attempts - 1
        rerun = pytest.TestReport(*where, outcome, report.longrepr, "call", rerun=number)
        self._log(rerun, ends_attempt=True)

    def add_crowded_out(self, attempt: Attempt) -> None:
        assert attempt.done is not None
        assert attempt.done.usage is not None
        self._record.ran_again_alone, self._whole_device = True, attempt.done.usage.size

    @property
    def device_bytes(self) -> int | None:
        return self._record.device_bytes

    def add_final(self, attempt: Attempt) -> None:
        self._count(attempt)
        if self._retried is not None and not (attempt.failed or attempt.has_passed):
            attempt = self._retried  # Only a pass excuses a failure.
            self._record.failures.pop()
            for report in filter(lambda each: each.failed, attempt.reports):
                report.sections.append(("its retry", "did not run to a pass, so this stands"))
        self._final = attempt
        self._warnings = attempt.warnings
        if attempt.traced is not None:
            self._record.trace, self._record.why_no_trace = attempt.traced
        if (done := attempt.done) is not None:
            self._record.fixtures_s, self._record.session_fixtures_s = done.fixtures_s
            self._results.shares += [(self._record.id, share) for share in done.shares]
            self.draws = done.draws
            self._results.add_inputs(self._index, done.inputs)
            self._record.pollution = list(map(printable, done.pollution))
            self._record.peak_bytes, self._record.resident_before = done.peaks, done.resident_before
            if (usage := done.usage) is not None:
                # If it ran out and then seems to take nothing, it takes what torch does not see.
                self._record.device_bytes = usage.size or self._whole_device or usage.size
                self._record.picks_devices = usage.picks_devices
            if done.leak is not None:
                run = self._results.record
                run.leak_caveat = run.leak_caveat or done.leak.caveat
        self._unpublished = reports = list(attempt.reports)
        self._teardown = reports.pop() if reports and reports[-1].when == "teardown" else None
        self._results.unreported.update((id(report), report) for report in reports)

    def _add_leak_check(self, check: LeakCheck) -> None:
        self._record.leak_check = check = replace(check, caveat=None)
        if check.verdict == "leaked":
            # The call's own report comes after its subtests'; a skipped set-up has none.
            rank = None if check.rank is msgspec.UNSET else check.rank
            texts = leak_headline(check), explanation(check.kept)
            verdict = Verdict(self._test, "leaked", *texts, rank=rank)
            self._final.overrule(self._unpublished[-1], verdict)

    def publish(self, leak: LeakCheck | None = None) -> None:
        if leak is not None:
            self._add_leak_check(leak)
        for entry in () if self._results.is_aside else self._final.for_junit:
            private.add_to_junit(self._results.config, entry)
        self._final.for_junit.clear()
        self.is_published = True
        while self._unpublished:
            self._take(self._unpublished.pop(0))

    def add_late_teardown(self, rest: Attempt) -> None:
        self._warnings += rest.warnings
        if not rest.reports:  # It ended the run.
            return
        late, held = rest.reports[-1], self._teardown
        if rest.done is not None:
            self._results.add_inputs(self._index, rest.done.inputs)
            self._record.fixtures_s += rest.done.fixtures_s[0]
            self._record.session_fixtures_s += rest.done.fixtures_s[1]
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
        for warned in () if self._results.is_aside else self._warnings:
            wire.report_warning(self._results.config, warned)
        record = self._record
        record.duration_s = round(record.duration_s, 6)
        recovered = record.failures and self._outcome == "passed"
        record.outcome = self._failure or ("flaky" if recovered else self._outcome)
        if self._failure is not None and self._results.keeps_symptoms:
            self._results.failures[self._index] = {self._results.record.seed: self.in_brief}
        if self._results.hold is not None:
            self._results.hold(self._index, self)

    def _command(self) -> str:
        command = self._results.command
        if self._test.rerun is not None:  # The record does not say what ran before a rerun.
            return command.with_seed(self._test.rerun.seed).for_test(self._test, after_others=False)
        after_others = bool(self._final.position) or len(self._results.record.imports_s) > 1
        return command.for_test(self._test, after_others=after_others)

    @property
    def inputs(self) -> Observed | None:
        return self._results.inputs.get(self._index)

    @property
    def follows_a_draw(self) -> bool:
        return self._final.follows_a_draw

    @property
    def earlier(self) -> list[Test]:
        """The tests that its worker had run."""
        return self._final.history[: self._final.position]

    def _take(self, report: pytest.TestReport) -> None:
        record, is_subtest = self._record, type(report) is not pytest.TestReport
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
            record.failures.append(failure := failure_of(report))
            if report.failed and (self._failure is None or isinstance(report.longrepr, Verdict)):
                self._failure, self.failed_report = failure.outcome, report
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


def report_collection(
    session: pytest.Session,
    collected: Collected,
    record: RunRecord,
    faults: Mapping[str, Ending],
    command: Command,
) -> int:
    """Return the number of errors that stop the run, as a crash in one file does not."""
    config, blocking = session.config, 0
    record.torch, record.leak_caveat = collected.torch, collected.leak_caveat
    record.imports_s = {printable(k): v for k, v in collected.import_seconds.items()}
    if record.shard is not None:
        record.shard.elsewhere = list(map(printable, collected.elsewhere))
        record.shard.parameters = collected.parameters or msgspec.UNSET
    session.testscollected = len(collected.tests)
    for data in collected.reports:
        report = wire.unpack_report(config, data)
        if report.failed:
            after_others = len(collected.files) > 1
            reproduce = command.for_file(report.fspath, after_others=after_others)
            _record_error(report, record, faults.get(report.nodeid), reproduce)
            blocking += not hasattr(report, "rig_fault")
        config.hook.pytest_collectreport(report=report)
    for warned in collected.warnings:
        wire.report_warning(config, warned)
    _remember_ids(config, collected)
    if (reporter := config.pluginmanager.get_plugin("terminalreporter")) is not None:
        _show_collection(session, collected, reporter)
    return blocking


def _record_error(
    report: pytest.CollectReport, record: RunRecord, ending: Ending | None, command: str
) -> None:
    if ending is not None:
        report.longrepr = f"{report.longrepr}\n\nreproduce: {command}"
    failure = failure_of(report)
    if ending is not None:
        failure.outcome = ending.outcome
        failure.message = ending.headline("collection")
    record.collection_errors.append(
        CollectionError(id=printable(report.nodeid), failure=failure, reproduce=command)
    )


def _remember_ids(config: pytest.Config, collected: Collected) -> None:
    """Do what `--nf` does in a hook that only the collector runs."""
    if config.pluginmanager.has_plugin("nfplugin") and not config.option.collectonly:
        config.pluginmanager.unregister(name="nfplugin")
        known = set(config.cache.get("cache/nodeids", []))
        seen = {*(test.id for test in collected.tests), *collected.deselected}
        if not seen <= known:
            with contextlib.suppress(OSError):
                config.cache.set("cache/nodeids", sorted(known | seen))


def _show_collection(session: pytest.Session, collected: Collected, reporter: Any) -> None:
    deselected = [SimpleNamespace(nodeid=nodeid) for nodeid in collected.deselected]
    private.announce_collection(reporter, len(collected.tests), deselected)
    for line in collected.lines:
        reporter.write_line(line)
    if collected.listing:
        reporter.write(("\n" if reporter.verbosity >= 0 else "") + collected.listing)
    if session.config.getini("console_output_style") == "times":
        stand_ins: list[Any] = [
            SimpleNamespace(nodeid=each.id, location=each.location) for each in collected.tests
        ]
        session.items = stand_ins
