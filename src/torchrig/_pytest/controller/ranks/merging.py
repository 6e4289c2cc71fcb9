"""Making one attempt of what each rank has reported."""

import functools
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pytest

from torchrig._process.process import Process
from torchrig._pytest import symptoms
from torchrig._pytest.controller.attempt import Attempt, Verdict
from torchrig._records.devices import Usage, Use
from torchrig._records.ending import Ending
from torchrig._records.inputs import Observed
from torchrig._records.run import Outcome
from torchrig._report.terminal import ranks as wording
from torchrig._schedule import deadlocks, ranks
from torchrig._schedule.deadlocks import State, Whereabouts
from torchrig._schedule.events import Done
from torchrig._schedule.ranks import Kind, Progress, Trouble
from torchrig._schedule.reruns.rerun import Symptom

_LOST_A_PEER = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|Failed to recv, got 0 bytes"
    r"|gloo/transport/.*(Broken pipe|Connection refused|Socket (unexpectedly )?closed)"
)
_SECONDS_TO_HEAR_OF_A_DEATH = 0.05
_WORST_LEAKS_FIRST = (
    "leaked",
    "not-confirmed",
    "not-checked",
    "kept-by-torch",
    "retained-once",
    "clean",
)
_ENDED = Done([], True, False, [], {}, None, 0, (0, 0), None, False)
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
class Heard:
    """One rank's own attempt."""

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
            self.last_output, self.is_over = message, True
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
                self.trouble, self.report = Trouble(kind, report.stop), report

    @property
    def skip(self) -> pytest.TestReport | None:
        own = (each for each in self.attempt.reports if type(each) is pytest.TestReport)
        return next((each for each in own if each.skipped and _kind(each) is None), None)

    def progress(self) -> Progress:
        return Progress(self.trouble, bool(self.skip), bool(self.attempt.ending), self.is_over)


def _usage(usages: Sequence[Usage]) -> Usage:
    uses: dict[str, Use] = {}
    for name, use in (pair for each in usages for pair in each.uses.items()):
        known = uses.get(name, Use(0, 0, 0, 0))
        uses[name] = use._replace(peak=known.peak + use.peak, held=known.held + use.held)
    sizes = [each.size for each in usages if each.size is not None]
    size = (
        max([*sizes, *(use.peak for use in uses.values())]) if len(sizes) == len(usages) else None
    )
    ran_out, counts_others = any(e.ran_out for e in usages), any(e.counts_others for e in usages)
    return Usage(uses, size, ran_out, counts_others=counts_others)


def _done(dones: Sequence[Done]) -> Done:
    leaks = [replace(each.leak, rank=rank) for rank, each in enumerate(dones) if each.leak]
    largest = max(dones, key=lambda each: each.peaks.get("resident", 0))
    places = {place for each in dones for place in each.peaks}
    usages = [each.usage for each in dones if each.usage]
    observed = [each.inputs for each in dones if each.inputs is not None]
    return largest._replace(
        pollution=list(dict.fromkeys(text for each in dones for text in each.pollution)),
        is_spoiled=any(each.is_spoiled for each in dones),
        takes_early=False,
        imported=[name for each in dones for name in each.imported],
        peaks={place: max(each.peaks.get(place, 0) for each in dones) for place in sorted(places)},
        growth=sum(each.growth for each in dones),
        leak=min(leaks, key=lambda each: _WORST_LEAKS_FIRST.index(each.verdict), default=None),
        fails_alone=any(each.fails_alone for each in dones),
        usage=_usage(usages) if usages else None,
        draws=max((each.draws for each in dones if each.draws is not None), default=None),
        inputs=functools.reduce(Observed.joined, observed) if observed else None,
        recorded=[part for each in dones for part in each.recorded],
        shares=[share for each in dones for share in each.shares],
    )


def _adopt(heard: Sequence[Heard], rank: int, into: Attempt) -> None:
    own = heard[rank].attempt
    for name in ("phase", "reports", "for_junit", "ending", "traced", "missing", "finished"):
        vars(into)[name] = vars(own)[name]
    attempts = [each.attempt for each in heard]
    into.warnings = list(dict.fromkeys(warned for each in attempts for warned in each.warnings))
    into.remarks = [remark for each in attempts for remark in each.remarks]
    into.stop = own.stop or next((each.stop for each in attempts if each.stop), None)
    into.loaded = set().union(*(each.loaded for each in attempts))
    into.is_importing, into.gave_up = own.is_importing, own.gave_up
    if len(dones := [each.done for each in attempts if each.done]) == len(heard):
        into.done = _done(dones)
    elif into.ending is None and into.missing is None:
        into.done = _ENDED._replace(imported=[name for each in dones for name in each.imported])


def _add_the_others_output(heard: Sequence[Heard], into: Attempt, *, but: int) -> None:
    for rank, each in enumerate(heard):
        own = {report.when: report for report in each.attempt.reports}
        for report in into.reports if rank != but else ():
            theirs = own.get(report.when) or next(reversed(own.values()), None)
            sections = [*(theirs.sections if theirs else ()), *_last_output(each)]
            report.sections = [*report.sections, *((f"{t}, rank {rank}", s) for t, s in sections)]
            if report.when in own and type(report) is pytest.TestReport:
                report.duration = max(report.duration, own[report.when].duration)


def _last_output(heard: Heard) -> list[tuple[str, str]]:
    if (ending := heard.last_output) is None:
        return []
    streams = (("stdout", ending.stdout), ("stderr", ending.stderr))
    return [(f"Captured {name} {heard.attempt.phase}", text) for name, text in streams if text]


def _fate_of_the_others(heard: Sequence[Heard], cause: int) -> str:
    words = {}
    for rank, each in enumerate(heard):
        trouble, own = each.trouble, each.attempt
        if trouble is None or trouble.kind is Kind.STRICT_PASS:
            passed = "skipped" if each.skip else "passed"
            words[rank] = passed if own.done else f"had to be ended in {own.phase or 'setup'}"
        elif trouble.kind is Kind.EFFECT:
            words[rank] = "then lost the connection"
        elif each.report is None:
            words[rank] = own.ending.headline(own.phase or "setup") if own.ending else "lacked it"
        else:
            is_alike = _crash(each.report)[1:] == _crash(heard[cause].report)[1:]
            words[rank] = (
                "failed at the same line"
                if is_alike
                else f"failed too ({_crash(each.report)[0][:100]})"
            )
    del words[cause]
    return wording.in_a_line(words)


def _crash(report: pytest.TestReport | None) -> tuple[str, str, int]:
    """Give the first line of its message, and where it was raised."""
    if (crash := getattr(report and report.longrepr, "reprcrash", None)) is None:
        return (report.longreprtext.strip().rpartition("\n")[2] if report else ""), "", 0
    return crash.message.partition("\n")[0], crash.path, crash.lineno


def _fail(heard: Sequence[Heard], rank: int, into: Attempt, headline: str, *details: str) -> None:
    """Fail a test for what the ranks did together, in the phase that `rank` had reached."""
    own = heard[rank]
    report = own.report or own.skip
    phase = report.when if report else own.attempt.phase
    stuck = [each.attempt.phase for each in heard if not each.attempt.done]
    phase = next(iter(stuck), None) or phase or "setup"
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
    _add_the_others_output(heard, into, but=-1)


def _whereabouts(heard: Sequence[Heard]) -> list[Whereabouts | None]:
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


def _blame_one(heard: Sequence[Heard], cause: int, into: Attempt) -> None:
    own, places = heard[cause], _whereabouts(heard)
    is_timeout = own.attempt.ending is not None and own.attempt.ending.cause == "timeout"
    if (
        is_timeout and own.report is None
    ):  # Each has its deadline, so name one that held the rest up.
        late = wording.odd_ones_first(wording.activities(places))
        cause = next(n for some, _ in late for n in some if heard[n].attempt.done is None)
        own, ending = heard[cause], own.attempt.ending
        own.attempt.ending = own.attempt.ending or ending
    _adopt(heard, cause, into)
    into.rank, into.of_other_ranks = cause, [_fate_of_the_others(heard, cause)]
    if differing := deadlocks.mismatch(places):
        words = wording.activities(places)
        calls = wording.in_a_line({rank: words[rank] for rank in differing})
        into.of_other_ranks.append(f"Their calls differ: {calls}")
    if is_timeout or differing:
        into.of_other_ranks[is_timeout ^ 1 : 1] = [wording.table(places)]
    if (report := own.report) is None:
        return
    is_kept = [each is report or _kind(each) is not Kind.EFFECT for each in into.reports]
    into.reports = [each for each, keep in zip(into.reports, is_kept, strict=True) if keep]
    if report.failed:
        outcome: Outcome = "failed" if report.when == "call" else "error"
        headline, traceback = f"rank {cause}: {_crash(report)[0]}", report.longreprtext
        details = (traceback, *into.of_other_ranks)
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


def merge(heard: Sequence[Heard], into: Attempt, *, is_deadlock: bool) -> None:
    for rank, each in enumerate(heard):
        into.symptoms_of_ranks += _symptoms(rank, each.attempt)
    progress, places = [each.progress() for each in heard], _whereabouts(heard)
    cause, words = ranks.first_cause(progress), wording.activities(places)
    trouble = None if cause is None else progress[cause].trouble
    has_returned = any(each and each.state is State.RETURNED for each in places)
    is_effect = trouble is not None and trouble.kind is Kind.EFFECT
    if ranks.disagree_about_skipping(progress):
        skips = {rank: skip for rank, each in enumerate(heard) if (skip := each.skip)}
        first, others = min(skips), [rank for rank in range(len(heard)) if rank not in skips]
        why = skips[first].longrepr
        reason = f" ({why[2].removeprefix('Skipped: ')})" if isinstance(why, tuple) else ""
        said = f"{wording.named(skips)} skipped{reason}, and {wording.named(others)} did not"
        _fail(heard, first, into, f"the ranks disagree about skipping: {said}")
    elif (is_deadlock and not ranks.is_decided(progress)) or (is_effect and has_returned):
        odd = wording.odd_ones_first(words)[0][0][0]
        what = "deadlock" if is_deadlock else "lost connection"
        report = None if cause is None else heard[cause].report
        lost = report.longreprtext if report else ""
        _fail(
            heard,
            odd,
            into,
            f"{what} in {{phase}}: {wording.in_a_line(words)}",
            wording.table(places),
            lost,
        )
    elif cause is not None:
        _blame_one(heard, cause, into)
    else:
        _adopt(heard, 0, into)
        _add_the_others_output(heard, into, but=0)
    if into.done is not None and (into.failed or cause is not None):
        into.done = into.done._replace(is_spoiled=True)  # The ranks may be out of step.
