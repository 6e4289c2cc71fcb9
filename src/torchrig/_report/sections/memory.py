"""What a test run found about memory: leaks, and the hungriest tests."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from torchrig._records.leaks import LeakCheck, by_device
from torchrig._records.run import RunRecord, TestRecord
from torchrig._records.units import counted, format_size, some_of
from torchrig._report import wording

_LARGEST = 5
_ORDER = ("leaked", "clean", "retained-once", "kept-by-torch", "allowed", "not-confirmed")
_WORDS = {verdict: verdict.replace("-", " ") for verdict in _ORDER}


def leak_headline(check: LeakCheck) -> str:
    who = f"rank {check.rank} " if isinstance(check.rank, int) else ""
    if isinstance(check.period, int):
        every = f"in every {check.period} runs, and kept growing for {check.runs} runs"
        return f"{who}leaked {by_device(check.bytes)} {every}"
    return f"{who}leaked {by_device(check.bytes)} per run, and grew in each of {check.runs} runs"


def leaks(record: RunRecord) -> Iterator[str]:
    checks: dict[str, list[tuple[str, LeakCheck]]] = defaultdict(list)
    for test in record.tests:
        if test.leak_check is not None:
            checks[test.leak_check.verdict].append((test.id, test.leak_check))
    if not checks:
        return
    unchecked = Counter(check.reason for _, check in checks.pop("not-checked", []))
    unchecked["not run"] += sum(test.outcome == "not-run" for test in record.tests)
    unchecked["not asked for"] += sum(
        test.leak_check is None and test.outcome != "not-run" for test in record.tests
    )
    parts = [f"{len(checks[name])} {word}" for name, word in _WORDS.items() if name in checks]
    unchecked = +unchecked
    if unchecked:
        reasons = ", ".join(f"{count} {reason}" for reason, count in unchecked.items())
        parts.append(f"{unchecked.total()} not checked ({reasons})")
    yield f"Leak checks: {', '.join(parts)}"
    if record.leak_caveat is not None:
        yield f"  Less exact than usual: {record.leak_caveat}."
    roots: Counter[str] = Counter()
    for _, check in checks["leaked"]:
        roots.update({each.holder.partition(" -> ")[0]: 1 for each in check.kept})
    for root, count in roots.most_common(_LARGEST * 2):
        yield f"  {counted(count, 'test')} leaked into {root}"
    for test_id, check in checks["not-confirmed"]:
        kept = by_device(check.bytes) or "tensors"
        yield f"  warning: not confirmed: {test_id} kept {kept}, but {check.reason}"
    for verdict in ("kept-by-torch", "retained-once"):
        by_size = sorted(checks[verdict], key=lambda each: -sum(each[1].bytes.values()))
        for test_id, check in by_size[:_LARGEST]:
            is_each_run = verdict == "kept-by-torch" and check.kept
            how = f" per run, in {check.kept[0].holder}" if is_each_run else f" {check.reason}"
            yield f"  {_WORDS[verdict]}: {test_id}: {by_device(check.bytes)}{how}".rstrip()


def rise(test: TestRecord, place: str) -> int | None:
    """A warm worker's resident size includes what earlier tests left, so take that off."""
    peak = test.peak_bytes.get(place)
    if peak is None:
        return None
    return max(0, peak - (test.resident_before or 0)) if place == "resident" else peak


def hungriest(record: RunRecord, count: int) -> Iterator[str]:
    if not count:
        return
    places = dict.fromkeys(place for test in record.tests for place in test.peak_bytes)
    if not places and record.tests:
        yield "No test's peak memory was measured."
    for place in places:
        resident = place == "resident"
        rows = [
            (size, test.peak_bytes[place], test.id)
            for test in record.tests
            if (size := rise(test, place)) is not None
        ]
        rows = sorted(rows, key=lambda row: -row[0])[:count]
        what = "resident memory above where each began" if resident else f"memory on {place}"
        yield f"{wording.ranked('Hungriest', len(rows))}, by peak {what}:"
        for size, peak, test_id in rows:
            total = f" ({format_size(peak)} in all)" if resident else ""
            yield f"  {format_size(size):>8}  {test_id}{total}"
    unranked = [test.id for test in record.tests if test.outcome == "out-of-memory"]
    if unranked:
        yield f"Out of memory, and so of unknown peak: {some_of(unranked)}"
