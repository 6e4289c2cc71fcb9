"""Making one attempt of what each rank has reported."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pytest

from torchrig._process.process import Process
from torchrig._pytest import symptoms
from torchrig._pytest.controller.attempt import Attempt, Verdict
from torchrig._records.devices import Usage, Use
from torchrig._records.ending import Ending
from torchrig._records.run import Outcome
from torchrig._report.terminal import ranks as wording
from torchrig._schedule import deadlocks, ranks
from torchrig._schedule.deadlocks import State, Whereabouts
from torchrig._schedule.events import Done, Memory
from torchrig._schedule.findings import merge_ranks
from torchrig._schedule.ranks import Kind, Progress, Trouble
from torchrig._schedule.reruns.rerun import Symptom

_LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|Failed to recv, got 0 bytes"
    r"|gloo/transport/.*(Broken pipe|Connection refused|Socket (unexpectedly )?closed)"
)
_SECONDS_TO_HEAR_OF_A_DEATH = 0.05
_ENDED = Done(is_spoiled=True, takes_early=False)
"""Stands for the word of ranks that were ended for another's failure."""


def _kind(report: pytest.TestReport) -> Kind | None:
    if not (report.failed or (report.skipped and hasattr(report, "wasxfail"))):
        return None
    if isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]"):
        return Kind.STRICT_PASS
    if _LOST_A_PEER.search(report.longreprtext):
        return Kind.EFFECT
    return Kind.OWN if report.failed else Kind.EXPECTED


@dataclass
class RankAttempt:
    """One rank's own attempt, and where that rank has got to."""

    attempt: Attempt
    where: Whereabouts | None = None
    last_in_test: Whereabouts | None = None
    is_over: bool = False
    is_dismissed: bool = False
    """It is being ended for another rank's fault."""
    last_output: Ending | None = None
    trouble: Trouble | None = None
    report: pytest.TestReport | None = None
    """The first that was no pass and no skip."""

    def move_to(self, where: Whereabouts | None) -> None:
        self.where = where
        is_final = self.last_in_test is not None and self.last_in_test.state is State.FAILING
        if where is not None and not (is_final or self.trouble or self.is_dismissed):
            self.last_in_test = where

    def take(self, message: object, process: Process) -> None:
        attempt = self.attempt
        if isinstance(message, Ending):
            self.last_output = message
            self.is_over = True
            if self.is_dismissed and (message.was_killed or message.status == -9):
                return
            attempt.done = None
        if attempt.take(message, process):
            self.is_over = True
            process.limit_time(0)
        if self.trouble is None:
            if attempt.ending is not None or attempt.missing is not None:
                self.trouble = Trouble(Kind.OWN, time.time() - _SECONDS_TO_HEAR_OF_A_DEATH)
            elif isinstance(message, dict) and (kind := _kind(report := attempt.reports[-1])):
                self.trouble = Trouble(kind, report.stop)
                self.report = report

    @property
    def skip(self) -> pytest.TestReport | None:
        own = (each for each in self.attempt.reports if type(each) is pytest.TestReport)
        return next((each for each in own if each.skipped and _kind(each) is None), None)

    def progress(self) -> Progress:
        return Progress(self.trouble, bool(self.skip), bool(self.attempt.ending), self.is_over)


def _usage(usages: Sequence[Usage]) -> Usage:
    """Add up what the ranks have used of each device."""
    uses: dict[str, Use] = {}
    for usage in usages:
        for name, use in usage.uses.items():
            known = uses.get(name, Use(0, 0, 0, 0))
            uses[name] = use._replace(peak=known.peak + use.peak, held=known.held + use.held)
    sizes = [each.size for each in usages if each.size is not None]
    size = None
    if len(sizes) == len(usages):
        size = max([*sizes, *(use.peak for use in uses.values())])
    return Usage(
        uses,
        size,
        ran_out=any(each.ran_out for each in usages),
        counts_others=any(each.counts_others for each in usages),
    )


def _done(dones: Sequence[Done], shown_rank: int) -> Done:
    """Make one last word of every rank's."""
    largest = max(dones, key=lambda each: each.memory.peaks.get("resident", 0))
    places = sorted({place for each in dones for place in each.memory.peaks})
    peaks = {place: max(each.memory.peaks.get(place, 0) for each in dones) for place in places}
    growth = sum(each.memory.growth for each in dones)
    usages = [each.usage for each in dones if each.usage]
    return Done(
        is_spoiled=any(each.is_spoiled for each in dones),
        takes_early=False,
        pollution=list(dict.fromkeys(text for each in dones for text in each.pollution)),
        imported=[name for each in dones for name in each.imported],
        memory=Memory(peaks, largest.memory.resident_before, growth),
        fixtures_s=largest.fixtures_s,
        usage=_usage(usages) if usages else None,
        findings=merge_ranks([each.findings for each in dones], shown_rank),
    )


def _adopt(heard: Sequence[RankAttempt], rank: int, into: Attempt) -> None:
    """Take one rank's account for the test's, with what any of them has said beside its reports."""
    own = heard[rank].attempt
    into.phase = own.phase
    into.reports = own.reports
    into.for_junit = own.for_junit
    into.ending = own.ending
    into.missing = own.missing
    into.finished = own.finished
    into.is_importing = own.is_importing
    into.gave_up = own.gave_up
    attempts = [each.attempt for each in heard]
    into.warnings = list(dict.fromkeys(warned for each in attempts for warned in each.warnings))
    into.remarks = [remark for each in attempts for remark in each.remarks]
    into.news = [news for each in attempts for news in each.news]
    into.posted = merge_ranks([each.posted for each in attempts], rank)
    into.stop = own.stop or next((each.stop for each in attempts if each.stop), None)
    dones = [each.done for each in attempts if each.done]
    if len(dones) == len(heard):
        into.done = _done(dones, rank)
    elif into.ending is None and into.missing is None:
        into.done = _ENDED._replace(imported=[name for each in dones for name in each.imported])


def _add_output_of_ranks(
    heard: Sequence[RankAttempt], into: Attempt, *, but: int | None = None
) -> None:
    # One rank's reports are the test's own, and so gain sections below.
    outputs = [{each.when: each.sections for each in rank.attempt.reports} for rank in heard]
    for rank, each in enumerate(heard):
        if rank == but:
            continue
        by_phase = {report.when: report for report in each.attempt.reports}
        latest = next(reversed(outputs[rank].values()), [])
        for report in into.reports:
            sections = [*outputs[rank].get(report.when, latest), *_last_output(each)]
            titled = [(f"{title}, rank {rank}", text) for title, text in sections]
            report.sections = [*report.sections, *titled]
            if report.when in by_phase and type(report) is pytest.TestReport:
                report.duration = max(report.duration, by_phase[report.when].duration)


def _last_output(heard: RankAttempt) -> list[tuple[str, str]]:
    ending = heard.last_output
    if ending is None:
        return []
    streams = (("stdout", ending.stdout), ("stderr", ending.stderr))
    return [(f"Captured {name} {heard.attempt.phase}", text) for name, text in streams if text]


def _fate(rank: RankAttempt, cause: RankAttempt) -> str:
    """Say what became of a rank that was not the first cause."""
    own = rank.attempt
    phase = own.phase or "setup"
    if rank.trouble is None or rank.trouble.kind is Kind.STRICT_PASS:
        if not own.done:
            return f"had to be ended in {phase}"
        return "skipped" if rank.skip else "passed"
    if rank.trouble.kind is Kind.EFFECT:
        return "then lost the connection"
    if rank.report is None:
        return own.ending.headline(phase) if own.ending else "lacked it"
    message, *place = _crash(rank.report)
    _, *place_of_cause = _crash(cause.report)
    if place == place_of_cause:
        return "failed at the same line"
    return f"failed too ({message[:100]})"


def _fate_of_the_others(heard: Sequence[RankAttempt], cause: int) -> str:
    fates = {rank: _fate(each, heard[cause]) for rank, each in enumerate(heard) if rank != cause}
    return wording.in_a_line(fates)


def _crash(report: pytest.TestReport | None) -> tuple[str, str, int]:
    """Give the first line of its message, and where it was raised."""
    crash = getattr(report and report.longrepr, "reprcrash", None)
    if crash is None:
        return (report.longreprtext.strip().rpartition("\n")[2] if report else ""), "", 0
    return crash.message.partition("\n")[0], crash.path, crash.lineno


def _fail(
    heard: Sequence[RankAttempt], rank: int, into: Attempt, headline: str, *details: str
) -> None:
    """Fail a test for what the ranks did together, in the phase that `rank` had reached."""
    own = heard[rank]
    report = own.report or own.skip
    phase = report.when if report else own.attempt.phase
    stuck = [each.attempt.phase for each in heard if not each.attempt.done]
    phase = next(iter(stuck), None) or phase or "setup"
    states = {each.state for each in _whereabouts(heard) if each}
    if phase == "teardown" and State.FINISHING in states:
        phase = "call"  # What holds them up was queued by then, and only waited for later.
    _adopt(heard, rank, into)
    order = ("setup", "call", "teardown")
    into.reports = [r for r in into.reports if r.passed and r.when in order[: order.index(phase)]]
    outcome: Outcome = "failed" if phase == "call" else "error"
    into.close(
        phase,
        Verdict(into.test, outcome, headline.replace("{phase}", phase, 1), *details, rank=rank),
    )
    for each in into.reports:
        each.sections = []
    _add_output_of_ranks(heard, into)


def _whereabouts(heard: Sequence[RankAttempt]) -> list[Whereabouts | None]:
    """A rank that has passed has returned, whether or not it has had the time to say so."""
    found = []
    for each in heard:
        where = each.last_in_test
        if each.attempt.done and not each.trouble:
            where = Whereabouts(
                State.RETURNED, 0, 0, collectives=where.collectives if where else ()
            )
        found.append(where)
    return found


def _rank_that_held_up(heard: Sequence[RankAttempt], places: list[Whereabouts | None]) -> int:
    """Name a rank that the others were waiting for. Whose deadline came first is only chance."""
    groups = wording.odd_ones_first(wording.activities(places))
    return next(rank for some, _ in groups for rank in some if heard[rank].attempt.done is None)


def _about_the_others(
    heard: Sequence[RankAttempt], cause: int, places: list[Whereabouts | None], *, is_timeout: bool
) -> list[str]:
    differing = deadlocks.mismatch(places)
    texts = []
    if not is_timeout:
        texts.append(_fate_of_the_others(heard, cause))
    if is_timeout or differing:
        texts.append(wording.table(places))
    if differing:
        words = wording.activities(places)
        calls = wording.in_a_line({rank: words[rank] for rank in differing})
        texts.append(f"Their calls differ: {calls}")
    return texts


def _blame_one(heard: Sequence[RankAttempt], cause: int, into: Attempt) -> None:
    """Report the test as one rank's failure, with a word on each of the others."""
    places = _whereabouts(heard)
    ending = heard[cause].attempt.ending
    is_timeout = ending is not None and ending.cause == "timeout"
    if is_timeout and heard[cause].report is None:
        cause = _rank_that_held_up(heard, places)
        heard[cause].attempt.ending = heard[cause].attempt.ending or ending
    _adopt(heard, cause, into)
    into.rank = cause
    into.of_other_ranks = _about_the_others(heard, cause, places, is_timeout=is_timeout)
    report = heard[cause].report
    if report is None:
        return
    into.reports = [
        each for each in into.reports if each is report or _kind(each) is not Kind.EFFECT
    ]
    if report.failed:
        outcome: Outcome = "failed" if report.when == "call" else "error"
        headline = f"rank {cause}: {_crash(report)[0]}"
        details = (report.longreprtext, *into.of_other_ranks)
        into.overrule(report, Verdict(into.test, outcome, headline, *details, rank=cause))
    if into.ending is None and into.reports[-1].when != "teardown":
        into.close("teardown", None)


def _symptoms(rank: int, own: Attempt) -> Iterator[Symptom]:
    """Yield what went wrong on one rank, but for the effects of others and of the deadline."""
    file = own.test.address.file
    for report in own.reports:
        if report.failed and _kind(report) is not Kind.EFFECT:
            yield from symptoms.of_report(report, file, rank)
    if own.ending is not None and own.ending.cause != "timeout":
        yield symptoms.of_ending(own.ending, own.phase or "setup", file, rank)


def _fail_for_partial_skip(heard: Sequence[RankAttempt], into: Attempt) -> None:
    skips = {rank: each.skip for rank, each in enumerate(heard) if each.skip}
    others = [rank for rank in range(len(heard)) if rank not in skips]
    first = min(skips)
    why = skips[first].longrepr
    reason = ""
    if isinstance(why, tuple):
        reason = f" ({why[2].removeprefix('Skipped: ')})"
    said = f"{wording.named(skips)} skipped{reason}, and {wording.named(others)} did not"
    _fail(heard, first, into, f"the ranks disagree about skipping: {said}")


def _fail_for_parting(
    heard: Sequence[RankAttempt], cause: int | None, into: Attempt, what: str
) -> None:
    """Fail a test whose ranks went different ways, as the failure of the odd one out."""
    places = _whereabouts(heard)
    activities = wording.activities(places)
    oddest_ranks, _ = wording.odd_ones_first(activities)[0]
    report = None if cause is None else heard[cause].report
    error = report.longreprtext if report else ""
    headline = f"{what} in {{phase}}: {wording.in_a_line(activities)}"
    _fail(heard, oddest_ranks[0], into, headline, wording.table(places), error)


def merge(heard: Sequence[RankAttempt], into: Attempt, *, is_deadlock: bool) -> None:
    """Fill in the test's attempt from those of its ranks."""
    for rank, each in enumerate(heard):
        into.symptoms_of_ranks += _symptoms(rank, each.attempt)
    progress = [each.progress() for each in heard]
    cause = ranks.first_cause(progress)
    trouble = None if cause is None else progress[cause].trouble
    is_effect = trouble is not None and trouble.kind is Kind.EFFECT
    has_returned = any(each and each.state is State.RETURNED for each in _whereabouts(heard))
    if ranks.disagree_about_skipping(progress):
        _fail_for_partial_skip(heard, into)
    elif (is_deadlock and not ranks.is_decided(progress)) or (is_effect and has_returned):
        _fail_for_parting(heard, cause, into, "deadlock" if is_deadlock else "lost connection")
    elif cause is not None:
        _blame_one(heard, cause, into)
    else:
        _adopt(heard, 0, into)
        _add_output_of_ranks(heard, into, but=0)
    if into.done is not None and (into.failed or cause is not None):
        into.done = into.done._replace(is_spoiled=True)  # The ranks may be out of step.
