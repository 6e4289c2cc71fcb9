"""One run of one test: following it in a worker, and completing its reports."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from torchrig._process import tasks
from torchrig._process.process import Process, time_between_imports, time_to_import
from torchrig._pytest import messages, wire
from torchrig._pytest.compat import peers, private
from torchrig._records.ending import Ending
from torchrig._records.run import Outcome
from torchrig._records.status import StartMethod
from torchrig._schedule import attempts
from torchrig._schedule.attempts import Judgement
from torchrig._schedule.events import Attempted, Done, PhaseName, Stop, Test
from torchrig._schedule.findings import Finding
from torchrig._schedule.reruns.rerun import Symptom

_NOT_COLLECTED = "a worker did not collect this test: collection differs between processes"
_NO_LIMIT = "To allow it longer, give --timeout, or mark it with rig(timeout=)."
_QUICK_BEFORE = "It has passed before in a tenth of that time. Its next run may take longer."


def _is_unfailed_call(report: pytest.TestReport) -> bool:
    is_call = report.when == "call" and type(report) is pytest.TestReport
    return is_call and (report.passed or hasattr(report, "wasxfail"))


class Verdict:
    """A failure with no exception behind it, in the shape that pytest's reporters read."""

    def __init__(
        self, test: Test, outcome: Outcome, headline: str, *details: str, rank: int | None = None
    ) -> None:
        path, line, _ = test.location
        self.outcome = outcome
        self.rank = rank
        self.reprcrash = private.ReprFileLocation(path, (line or 0) + 1, headline)
        self.details = [detail for detail in details if detail]

    def toterminal(self, writer: Any) -> None:
        writer.line(self.reprcrash.message, red=True, bold=True)
        for detail in self.details:
            writer.line()
            writer.line(detail)

    def __str__(self) -> str:
        return "\n\n".join([self.reprcrash.message, *self.details])


@dataclass
class Attempt:
    """All that is heard of one run of one test."""

    test: Test
    config: pytest.Config
    worker_name: str
    start_method: StartMethod = StartMethod.SPAWN
    phase: PhaseName | None = None
    """None until the worker has begun the test."""
    reports: list[pytest.TestReport] = field(default_factory=list)
    warnings: list[messages.Warned] = field(default_factory=list)
    for_junit: list[messages.ForJunit] = field(default_factory=list)
    done: Done | None = None
    ending: Ending | None = None
    posted: list[Finding] = field(default_factory=list)
    """The findings that were sent ahead of `Done`, so as to outlive a crash."""
    news: list[messages.News] = field(default_factory=list)
    gave_up: bool = False
    """The worker chose to end, and so saved what it had."""
    missing: str | None = None
    stop: Stop | None = None
    is_importing: bool = False
    had_company: bool = False
    remarks: list[messages.Remark] = field(default_factory=list)
    finished: messages.Finished | None = None
    rank: int | None = None
    """Of a group, the one whose account this is."""
    of_other_ranks: list[str] = field(default_factory=list)
    symptoms_of_ranks: list[Symptom] = field(default_factory=list)
    longest: float = 0
    """As the test's, unless that is known to be quick."""
    history: list[Test] = field(default_factory=list)
    position: int = 0
    """All that its worker runs, and how many of those came before this."""
    facts: Attempted = field(init=False)
    """Set by `judge`."""
    _fatal: messages.Fatal | None = None
    _timer_is_ours: bool = True
    started: float = field(default_factory=time.time)
    _phase_started: float = field(default_factory=time.time)

    @property
    def failed(self) -> bool:
        return any(report.failed for report in self.reports)

    @property
    def findings(self) -> list[Finding]:
        if self.done is None:
            return self.posted
        return [*self.posted, *self.done.findings]

    async def follow(self, worker: Process) -> None:
        """Take the worker's messages until it has finished with the test, or ended."""
        while not self.take(await tasks.receive(worker), worker):
            pass
        worker.lift_limits()

    def start_timer(self, worker: Process) -> None:
        worker.limit_time(self.test.timeout, longest=self.longest)

    def take(self, message: Any, worker: Process) -> bool:
        """Say whether that was the worker's last word on the test."""
        match message:
            case dict(data):
                data |= {"nodeid": self.test.id, "worker_id": self.worker_name}
                self._share_repeats(data)
                self.reports.append(wire.unpack_report(self.config, data))
            case "setup" | "call" | "teardown":
                self.phase = message
                self._phase_started = time.time()
                if message == "setup" and self._timer_is_ours:
                    self.start_timer(worker)
            case Done():
                self.done = message
                return True
            case messages.Warned():
                self.warnings.append(message)
            case messages.Collecting(file):
                self.is_importing = file is not None
                if file:
                    seconds = time_between_imports(self.test.timeout)
                    worker.limit_time(seconds, longest=self.test.longest)
                else:
                    self.start_timer(worker)
            case messages.Remark():
                self.remarks.append(message)
            case messages.Finished():
                self.finished = message
            case messages.News():
                self.news.append(message)
            case messages.ForJunit():
                self.for_junit.append(message)
            case messages.Deadline(seconds, grace):
                self._timer_is_ours = seconds is None
                if seconds:
                    worker.limit_time(seconds, grace=grace)
                else:
                    self.start_timer(worker)
            case messages.Missing(why):
                self.missing = why
                return True
            case Stop():
                self.stop = message
                if message.how == "exit":  # It now tears down and ends its session.
                    worker.limit_time(time_to_import(self.test.timeout))
            case messages.Fatal():
                self._fatal = message
                self.gave_up = True
            case Ending():
                self.ending = message
                fatal = self._fatal
                if fatal is not None:
                    self.ending = replace(
                        message, cause=fatal.cause, detail=fatal.detail, stacks=fatal.traceback
                    )
                return True
            case Finding():
                self.posted.append(message)
        return False

    def _share_repeats(self, data: dict[str, Any]) -> None:
        """pytest keeps every report to the end, and a test's three say much the same."""
        for name in wire.REPEATED:
            if name not in data:
                data[name] = getattr(self.reports[-1], name)
        if data["location"] == self.test.location:
            data["location"] = self.test.location

    def judge(self) -> Attempted:
        """Return the facts, and make `reports` a whole account, whatever became of the worker."""
        test = self.test
        ending = self.ending
        phase = self.phase or "setup"
        calls = [each for each in self.reports if _is_unfailed_call(each)]
        seconds = sum(report.duration for report in self.reports)
        self.facts = facts = Attempted(
            done=self.done,
            ending=ending,
            phase=self.phase,
            failed=self.failed,
            called=bool(calls),
            stop=self.stop,
            seconds=seconds,
            start_method=self.start_method,
            was_importing=self.is_importing,
            had_company=self.had_company,
            has_hung=any(map(peers.has_timed_out, self.reports)),
            posted=self.posted,
        )
        match attempts.judge(test, facts):
            case Judgement.NOT_COLLECTED:
                self.close("setup", Verdict(test, "error", _NOT_COLLECTED, self.missing or ""))
            case Judgement.SURVIVED:
                headline = "expected a crash (rig(crashes=True)), but the process lived"
                for report in calls:
                    self.overrule(report, Verdict(test, "failed", headline))
            case Judgement.CRASHED_AS_PLANNED:
                self.close(phase, None)
                return facts._replace(failed=self.failed)  # That may have dropped a report.
            case Judgement.DIED if ending is not None:
                details = ending.stacks if ending.cause == "lost-device" else ending.users_stacks()
                who = "" if self.rank is None else f"rank {self.rank} "
                texts = [who + ending.headline(phase), details, *self.of_other_ranks]
                if ending.cause == "timeout" and test.longest:
                    texts.append(_NO_LIMIT if self.longest else _QUICK_BEFORE)
                self.close(phase, Verdict(test, ending.outcome, *texts, rank=self.rank))
        return facts

    @property
    def has_passed(self) -> bool:
        """Its call ran and passed, where a skip or an expected failure would prove nothing."""
        return any(each.passed for each in self.reports if _is_unfailed_call(each))

    def overrule(self, report: pytest.TestReport, verdict: Verdict) -> None:
        report.outcome = "failed"
        report.longrepr = verdict  # type: ignore[assignment]
        vars(report).pop("wasxfail", None)

    def close(self, phase: PhaseName, verdict: Verdict | None) -> None:
        """Report the phase that the worker never finished, and the teardown that ends a test."""
        last = self.reports[-1] if self.reports else None
        if last is not None and last.when == phase and type(last) is pytest.TestReport:
            self.reports.pop()  # The worker died on its way out of the phase.
        sections = list(last.sections) if last else []
        if self.ending is not None:
            for name, text in (("stdout", self.ending.stdout), ("stderr", self.ending.stderr)):
                if text:
                    sections.append((f"Captured {name} {phase}", text))
        now = time.time()
        phases: list[PhaseName] = [phase] if phase == "teardown" else [phase, "teardown"]
        for when in phases:
            failure, start = (verdict, self._phase_started) if when == phase else (None, now)
            report = pytest.TestReport(
                self.test.id,
                self.test.location,
                last.keywords if last else {},
                "passed" if failure is None else "failed",
                failure,  # type: ignore[arg-type]
                when,
                sections,
                duration=now - start,
                start=start,
                stop=now,
                user_properties=last.user_properties if last else None,
                worker_id=self.worker_name,
            )
            self.reports.append(report)
