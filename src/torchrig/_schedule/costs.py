"""What each test is expected to take, whether or not it has ever run."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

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
