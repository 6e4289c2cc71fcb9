"""One try at one test: following it in a worker, and judging how it ended."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from torchrig._process import tasks
from torchrig._process.process import Process
from torchrig._pytest import wire
from torchrig._pytest.messages import (
    Deadline,
    Done,
    Fatal,
    ForJunit,
    Missing,
    Phase,
    PhaseName,
    Reported,
    Stop,
    Test,
    Traced,
    Warned,
)
from torchrig._records.ending import Ending
from torchrig._records.run import Outcome
from torchrig._report import evidence


@dataclass(frozen=True)
class _Crash:
    path: str
    lineno: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.lineno}: {self.message}"


class Verdict:
    """A failure with no exception behind it, in the shape that pytest's reporters read."""

    def __init__(self, test: Test, outcome: Outcome, headline: str, *details: str) -> None:
        path, line, _ = test.location
        self.outcome = outcome
        self.reprcrash = _Crash(path, (line or 0) + 1, headline)
        self._details = [detail for detail in details if detail]

    def add(self, detail: str) -> None:
        self._details.append(detail)

    def toterminal(self, writer: Any) -> None:
        writer.line(self.reprcrash.message, red=True, bold=True)
        for detail in self._details:
            writer.line()
            writer.line(detail)

    def __str__(self) -> str:
        return "\n\n".join([self.reprcrash.message, *self._details])


@dataclass
class Attempt:
    test: Test
    config: pytest.Config
    worker_name: str
    phase: PhaseName | None = None
    """None until the worker has begun the test."""
    reports: list[pytest.TestReport] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    for_junit: list[ForJunit] = field(default_factory=list)
    done: Done | None = None
    ending: Ending | None = None
    traced: Traced | None = None
    gave_up: bool = False
    """The worker chose to end, and so saved what it had."""
    missing: str | None = None
    stop: Stop | None = None
    started: float = field(default_factory=time.time)
    _phase_started: float = field(default_factory=time.time)

    @property
    def failed(self) -> bool:
        return any(report.failed for report in self.reports)

    async def follow(self, worker: Process) -> None:
        """Take the worker's messages until it has finished with the test, or ended."""
        fatal, timer_is_ours = None, True
        while True:
            match message := await tasks.receive(worker):
                case Reported(data):
                    data |= {"nodeid": self.test.id, "worker_id": self.worker_name}
                    self._share_repeats(data)
                    self.reports.append(wire.unpack_report(self.config, data))
                case Phase(name):
                    self.phase, self._phase_started = name, time.time()
                    if name == "setup" and timer_is_ours:
                        worker.limit_time(self.test.timeout)
                case Done():
                    self.done = message
                    break
                case Warned():
                    self.warnings.append(message)
                case Traced():
                    self.traced = message
                case ForJunit():
                    self.for_junit.append(message)
                case Deadline(seconds, grace):
                    timer_is_ours = seconds is None
                    worker.limit_time(seconds or self.test.timeout, grace=grace)
                case Missing(why):
                    self.missing = why
                    break
                case Stop():
                    self.stop = message
                case Fatal():
                    fatal, self.gave_up = message, True
                case Ending():
                    self.ending = message
                    if fatal is not None:
                        self.ending = replace(
                            message, cause=fatal.cause, detail=fatal.detail, stacks=fatal.traceback
                        )
                    break
        worker.lift_limits()

    def _share_repeats(self, data: dict[str, Any]) -> None:
        """pytest keeps every report to the end, and a test's three say much the same."""
        if self.reports and data["keywords"] == self.reports[-1].keywords:
            data["keywords"] = self.reports[-1].keywords
        if data["location"] == self.test.location:
            data["location"] = self.test.location

    def judge(self) -> None:
        """Make `reports` a whole account, whatever became of the worker."""
        test, ending = self.test, self.ending
        phase = self.phase or "setup"
        if self.missing is not None:
            headline = "a worker did not collect this test: collection differs between processes"
            self._close("setup", Verdict(test, "error", headline, self.missing))
        elif ending is None:
            if test.crashes:
                self._fail_for_surviving()
        elif test.crashes and phase == "call" and self._is_own_death(ending):
            self._close(phase, None)
        else:
            details = ending.stacks if ending.cause == "lost-device" else evidence.stacks(ending)
            headline = evidence.headline(ending, phase)
            self._close(phase, Verdict(test, evidence.outcome(ending), headline, details))

    def _is_own_death(self, ending: Ending) -> bool:
        return ending.cause == "lost-device" or (ending.cause == "exit" and not ending.detail)

    def _fail_for_surviving(self) -> None:
        for report in self.reports:
            ran = report.when == "call" and type(report) is pytest.TestReport
            if ran and (report.passed or hasattr(report, "wasxfail")):
                headline = "expected a crash (rig(crashes=True)), but the process lived"
                self.overrule(report, Verdict(self.test, "failed", headline))

    def overrule(self, report: pytest.TestReport, verdict: Verdict) -> None:
        report.outcome, report.longrepr = "failed", verdict  # type: ignore[assignment]
        vars(report).pop("wasxfail", None)

    def _close(self, phase: PhaseName, verdict: Verdict | None) -> None:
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
