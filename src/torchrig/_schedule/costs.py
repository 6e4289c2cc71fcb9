"""What each test is expected to take, in time and on a device, and so its shard."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torchrig._records.files import printable
from torchrig._records.shards import Shard, steady
from torchrig._records.timings import Timings, file_of
from torchrig._schedule import shards
from torchrig._schedule.bundles import Costs
from torchrig._schedule.events import Test

_GUESS = 0.05
_SLOW_OVER_USUAL = 20


def _kin(name: str) -> tuple[str, ...]:
    """From the nearest: its function's other parameters, its file, everything."""
    return name.partition("[")[0], name.partition("::")[0], ""


def expected_seconds(
    names: Sequence[str], known: Mapping[str, float], marked_slow: Sequence[bool] = ()
) -> list[float]:
    """Timings of tests that are not among `names` have no say."""
    seconds = [known.get(name) for name in names]
    if None not in seconds:
        return [each or 0.0 for each in seconds]
    families: dict[str, list[float]] = defaultdict(list)
    for name, each in zip(names, seconds, strict=True):
        for family in set(_kin(name)) if each is not None else ():
            families[family].append(each or 0.0)
    # fmean sums exactly, and so gives the same in any order.
    usual = {"": _GUESS} | {family: statistics.fmean(each) for family, each in families.items()}

    def guess(number: int) -> float:
        nearest = next(usual[family] for family in _kin(names[number]) if family in usual)
        is_slow = bool(marked_slow) and marked_slow[number]
        return max(nearest, _SLOW_OVER_USUAL * usual[""]) if is_slow else nearest

    return [guess(number) if each is None else each for number, each in enumerate(seconds)]


def of_tests(tests: Sequence[Test], known: Timings, *, imports: bool) -> Costs:
    ids = [printable(test.id) for test in tests]
    setups = {
        file: cost.fixtures_s + imports * cost.import_s
        for file, name in {
            t.placement.file: file_of(i) for t, i in zip(tests, ids, strict=True)
        }.items()
        if (cost := known.files.get(name)) is not None
    }
    slow = [bool(test.placement.slow) for test in tests]
    return Costs(expected_seconds(ids, known.tests, slow), setups)


def in_shard(tests: Sequence[Test], shard: Shard, given: Timings | None) -> list[bool]:
    """Every shard imports every file, so only fixtures count as a file's cost."""
    names = [f"{steady(t.id)} {t.address.occurrence} {t.address.file}" for t in tests]
    costs = of_tests(tests, given or Timings(), imports=False)
    chosen = shards.split(names, [test.placement for test in tests], costs, shard.count)
    return [each == shard.index - 1 for each in chosen]


class Sizes:
    """The device memory that tests need: as marked, as learnt, or as their other parameters do."""

    def __init__(self, tests: Sequence[Test], known: Mapping[str, int]) -> None:
        self._known: dict[str, int] = {}
        self._by_function: dict[str, int] = {}
        for test in tests if known else ():
            self.learn(test, known.get(printable(test.id)))

    def learn(self, test: Test, size: int | None) -> None:
        if size is not None:
            self._known[test.id], function = size, _kin(test.id)[0]
            self._by_function[function] = max(size, self._by_function.get(function, 0))

    def of(self, test: Test) -> int | None:
        if test.gpu_memory is not None:
            return test.gpu_memory
        return self._known.get(test.id, self._by_function.get(_kin(test.id)[0]))
