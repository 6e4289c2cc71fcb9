"""What `--seeds`, `--tolerances` and `--against` add to a run's summary."""

from collections import Counter
from collections.abc import Iterator

from torchrig._records import account
from torchrig._records.run import Change, RunRecord, SeedsTried, TestRecord, Tolerance
from torchrig._records.units import counted, some_of

_MOST_LINES = 10
CLOSE_TO_FAILING = 0.5
WHY_VACUOUS = "zeros would pass too, or every value is NaN"
_KINDS_OF_FAILURE: dict[Change, tuple[str, str]] = {
    "newly-fails": ("new failure", "new failures"),
    "fails-differently": ("changed failure", "changed failures"),
    "added": ("failure of an added test", "failures of added tests"),
    "unknown": ("failure that could not be compared", "failures that could not be compared"),
    "fails-alike": ("old failure", "old failures"),
}


def _seeds_in_all(varied: list[SeedsTried]) -> str:
    if not varied:
        return "Seeds: no test depends on the run's seed, so no other was tried"
    runs = {each.run for each in varied}
    how_many = counted(max(runs), "seed")
    if len(runs) > 1:
        how_many = f"up to {how_many}"
    failed = sum(bool(each.failed) for each in varied) or "none"
    return f"Seeds: {counted(len(varied), 'test')} ran under {how_many}, and {failed} failed"


def seeds(record: RunRecord) -> Iterator[str]:
    tried = [(test.id, test.seeds) for test in record.tests if test.seeds]
    if not tried:
        return
    varied = [(name, each) for name, each in tried if each.draws == "varying"]
    yield _seeds_in_all([each for _, each in varied])
    for name, each in varied:
        if each.failed:
            cause = ", though the seed is not the cause" if each.repeats is False else ""
            how_many = f"{len(each.failed)} of {counted(each.run, 'seed')}"
            yield f"  {name} failed under {how_many}{cause}: --seed {some_of(each.failed)}"
    not_random = sum(each.draws == "nothing" for _, each in tried)
    if not_random:
        yield f"  {counted(not_random, 'test')} drew no random numbers, so one seed was enough"
    fixed = [name for name, each in tried if each.draws == "fixed"]
    if fixed:
        yield f"  {counted(len(fixed), 'test')} set a fixed seed: {some_of(fixed)}"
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
        yield f"{counted(len(vacuous), 'vacuous line')}, where {WHY_VACUOUS}:"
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
    parts = [
        counted(counts[name], *nouns) for name, nouns in _KINDS_OF_FAILURE.items() if name in counts
    ]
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
