"""What `--plan` prints."""

from collections.abc import Iterator, Sequence

from torchrig._records.timings import file_of
from torchrig._records.units import counted, format_duration, some_of
from torchrig._report.text import harmless
from torchrig._schedule.bundles import Bundle

_MOST_NAMED = 4


def _contents(bundle: Bundle, ids: Sequence[str]) -> str:
    indices = [index for unit in bundle.units for index in unit]
    if len(indices) == 1:
        return ids[indices[0]]
    files = list(dict.fromkeys(file_of(ids[index]) for index in indices))
    return f"{counted(len(indices), 'test')} in {some_of(files, _MOST_NAMED)}"


def lines(
    bundles: Sequence[Bundle], ids: Sequence[str], unknown: int, jobs: int, seconds: float
) -> Iterator[str]:
    for bundle in bundles:
        kind = "slow  " if bundle.is_slow else "bundle"
        yield harmless(f"{kind} {format_duration(bundle.seconds):>9}  {_contents(bundle, ids)}")
    slow = sum(bundle.is_slow for bundle in bundles)
    guessed = f"; {counted(unknown, 'test')} with no timing, estimated" if unknown else ""
    yield (
        f"{counted(len(bundles), 'bundle')}, {slow} of them slow and started first; predicted "
        f"{format_duration(seconds)} after collection, with {counted(jobs, 'job')}{guessed}"
    )
