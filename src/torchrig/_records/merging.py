"""Putting several runs' records together, and saying what is missing or doubled."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import msgspec

from torchrig._records.bench import BenchRecord
from torchrig._records.run import RunRecord, Tolerance
from torchrig._records.shards import Shard, steady
from torchrig._records.status import FINE, INTERRUPTED
from torchrig._records.units import counted, some_of


def _listed(names: Iterable[object], noun: str, state: str) -> Iterator[str]:
    found = list(names)
    if found:
        yield f"{counted(len(found), noun)} {state}: {some_of(found)}"


def missing_shards(shards: Sequence[Shard | None]) -> list[str]:
    """Name the absent parts of the last split among these."""
    known = [shard for shard in shards if shard is not None]
    count = known[-1].count if known else 0
    seen = {shard.index for shard in known if shard.count == count}
    return [f"{index}/{count}" for index in range(1, count + 1) if index not in seen]


def _problems(
    shards: Sequence[Shard | None], own: Sequence[Counter[str]], ran: Counter[str], noun: str
) -> Iterator[str]:
    """`own` is what each run was given, and `ran` what they finished between them."""
    known = [shard for shard in shards if shard is not None]
    counts = {shard.count for shard in known}
    if len(counts) > 1:
        yield f"the runs were split in different ways: {', '.join(map(str, known))}"
    elif known:
        count = counts.pop()
        seen = Counter(shard.index for shard in known)
        yield from _listed(missing_shards(known), "shard", "missing")
        yield from _listed((f"{i}/{count}" for i, n in seen.items() if n > 1), "shard", "doubled")
    digests = {str(shard.parameters) for shard in known if shard.parameters}
    if len(digests) > len({each.partition(":")[0] for each in digests}):
        yield (
            "the shards gave one id to different parameters, so some may not have run; "
            "sort the parameters that come from a set"
        )
    suite: Counter[str] = Counter()
    for shard, given in zip(shards, own, strict=True):
        suite |= given + Counter(map(steady, shard.elsewhere if shard else ()))
    yield from _listed(suite - ran, noun, "missing")
    yield from _listed(ran - suite, noun, "doubled")


def _merge_tolerances(entries: list[Tolerance]) -> list[Tolerance]:
    worst: dict[str, Tolerance] = {}
    for entry in sorted(entries, key=lambda each: -each.used):
        worst.setdefault(entry.line, entry).vacuous &= entry.vacuous
    return list(worst.values())


def merge_tests(records: Sequence[RunRecord]) -> tuple[RunRecord, list[str]]:
    tests = [
        msgspec.structs.replace(test, worker=test.worker and f"{record.shard or n} {test.worker}")
        for n, record in enumerate(records, start=1)
        for test in record.tests
    ]
    own = [Counter(steady(test.id) for test in record.tests) for record in records]
    ran = Counter(steady(test.id) for test in tests if test.outcome != "not-run")
    for given, record in zip(own, records, strict=True):
        given.update(map(steady, record.unchanged))
        ran.update(map(steady, record.unchanged))
    problems = list(_problems([record.shard for record in records], own, ran, "test"))
    errors = {error.id: error for record in records for error in record.collection_errors}
    firsts = accumulate((len(record.tests) for record in records), initial=0)
    statuses = {record.exit_status or FINE for record in records}
    merged = msgspec.structs.replace(
        records[0],
        faults=[fault for record in records for fault in record.faults],
        sequences=[
            [first + index for index in sequence if index < len(record.tests)]
            for record, first in zip(records, firsts, strict=False)
            for sequence in record.sequences
        ],
        shard=None,
        tolerances=_merge_tolerances([each for record in records for each in record.tolerances]),
        unchanged=[name for record in records for name in record.unchanged],
        tests=tests,
        collection_errors=list(errors.values()),
        notes=[*dict.fromkeys(note for record in records for note in record.notes), *problems],
        duration_s=max(record.duration_s for record in records),
        jobs=sum(record.jobs for record in records),
        workers_started=sum(record.workers_started for record in records),
        exit_status=max(statuses) or (INTERRUPTED if problems else FINE),
        complete=all(record.complete for record in records) and not problems,
    )
    return merged, problems


def merge_benchmarks(records: Sequence[BenchRecord]) -> tuple[BenchRecord, list[str]]:
    own = [Counter(map(steady, {each.shard_key for each in record.results})) for record in records]
    problems = list(_problems([each.shard for each in records], own, sum(own, Counter()), "case"))
    notes = [note for record in records for note in record.notes]
    if len({record.machine.processor for record in records}) > 1:
        notes.append("warning: the parts ran on different processors")
    merged = msgspec.structs.replace(
        next((record for record in records if record.results), records[0]),
        shard=None,
        results=[result for record in records for result in record.results],
        errors=list(dict.fromkeys(error for record in records for error in record.errors)),
        notes=[*dict.fromkeys(notes), *problems],
        complete=all(record.complete for record in records) and not problems,
    )
    return merged, problems
