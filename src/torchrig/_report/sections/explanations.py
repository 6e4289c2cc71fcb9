"""What `--seeds`, `--tolerances` and `--against` add to a run's summary."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from torchrig._records import account
from torchrig._records.run import Change, RunRecord, TestRecord, Tolerance
from torchrig._records.units import counted, some_of

_MOST_LINES = 10
CLOSE_TO_FAILING = 0.5


def seeds(record: RunRecord) -> Iterator[str]:
    tried = [(test.id, test.seeds) for test in record.tests if test.seeds]
    if not tried:
        return
    kinds = Counter(each.draws for _, each in tried)
    varying = [(name, each) for name, each in tried if each.draws == "varying"]
    failed = [(name, each) for name, each in varying if each.failed]
    most = max(each.run for _, each in tried)
    yield (
        f"Seeds: {counted(len(varying), 'test')} ran under up to {counted(most, 'seed')}, "
        f"and {len(failed)} failed; {kinds['nothing']} drew nothing, and needed no other"
    )
    for name, each in failed:
        cause = ", but not by the seed" if each.repeats is False else ""
        how_many = f"{len(each.failed)} of {each.run}{cause}"
        yield f"  {name} failed under {how_many}: --seed {some_of(each.failed)}"
    fixed = [name for name, each in tried if each.draws == "fixed"]
    if fixed:
        yield f"  {counted(len(fixed), 'test')} with a fixed seed needed no other: {some_of(fixed)}"
        yield "  To vary fixed seeds too, add --reseed."


def share(used: float) -> str:
    return "inf" if used > 1e29 else f"{used:.3g}"


def advice(entry: Tolerance) -> str:
    if entry.enough_rtol is None or entry.used <= CLOSE_TO_FAILING:
        return ""
    return f"rtol={entry.enough_rtol:g}, atol={entry.enough_atol:g} would leave room"


def tolerances(record: RunRecord) -> Iterator[str]:
    if not record.tolerances:
        return
    telling = [each for each in record.tolerances if not each.vacuous and each.used]
    yield f"Tolerances: {counted(len(record.tolerances), 'line')} measured" + (
        "; the closest to failing, where 1 is the limit:" if telling else ""
    )
    for each in telling[:_MOST_LINES]:
        median = "" if each.median is None else f", median {share(each.median)}"
        facts = f"(rtol={each.rtol:g}, atol={each.atol:g}{median})"
        yield "; ".join(
            filter(None, [f"  {share(each.used):>8}  {each.line} {facts}", advice(each)])
        )
    vacuous = [each for each in record.tolerances if each.vacuous]
    if vacuous:
        yield f"{counted(len(vacuous), 'line')} vacuous, since zeros would pass too, or all is NaN:"
        yield from (f"  {each.line} (atol={each.atol:g})" for each in vacuous[:_MOST_LINES])
        if vacuous[_MOST_LINES:]:
            yield f"  and {len(vacuous) - _MOST_LINES} more, which --json and --html list"


def change_of(test: TestRecord | None) -> str:
    if test is None or test.change is None:
        return ""
    there = test.on_baseline and f"on the baseline: {test.on_baseline}"
    return "; ".join(filter(None, [test.change, there, test.bisection]))


def against(record: RunRecord) -> str:
    counts = Counter(test.change for test in record.tests)
    parts = [f"{counts[name]} {name}" for name in get_args(Change) if name in counts]
    nothing_new = "no new failure; " if account.has_only_old_failures(record) else ""
    return f"Against {record.baseline}: {nothing_new}{', '.join(parts)}" if parts else ""


def changes(record: RunRecord) -> Iterator[str]:
    heading = against(record)
    if heading:
        yield heading
        for name, _, _, test in record.latest_failures():
            text = change_of(test)
            if text:
                yield f"  {name}: {text}"
