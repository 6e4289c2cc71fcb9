"""Screening for kept tensor memory, confirming it by repetition, and explaining it."""

import contextlib
import gc
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from time import monotonic
from types import FrameType

from torchrig._probes import census, holders, sites
from torchrig._probes.census import Address, Block, Census
from torchrig._probes.holders import Holder
from torchrig._records.leaks import Kept, LeakCheck, Place, total_by_device

FEWEST_RUNS = 4
MOST_RUNS = 10
"""A cache that fills within this many runs is not a leak."""
_SECONDS_FOR_EXTRA_RUNS = 10.0
_BYTES_FOR_EXTRA_RUNS = 1 << 30


@dataclass(frozen=True)
class Screened:
    suspect: bool
    grown: dict[str, int]
    by_fixtures: dict[str, int]


class Screen:
    """Cheap enough for every test: what survives one is frozen, and never looked at again."""

    def __init__(self) -> None:
        self.sightings = 0
        """Goes up whenever tensor memory is seen to stay."""
        self.thaw_wanted = False
        self._places: Collection[Place] = ()

    def thaw(self) -> None:
        """Frozen cycles are never collected, so look at everything once a fixture has gone."""
        if self.thaw_wanted:
            self.thaw_wanted = False
            gc.unfreeze()
            census.collect_garbage()
            gc.freeze()

    def begin(self, places: Collection[Place]) -> None:
        self._places = places
        self._grown: Counter[str] = Counter()
        self._by_fixtures: Counter[str] = Counter()
        self._excused: set[Address] = set()
        census.collect_garbage()
        gc.freeze()
        self._counts = census.counts(places)

    def _change(self) -> Counter[str]:
        census.collect_garbage()
        before, self._counts = self._counts, census.counts(self._places)
        change = self._counts.copy()
        change.subtract(before)
        return change

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """Leave out what a wide fixture's set-up or teardown does in the middle of a test."""
        if not self._places:
            yield
            return
        self._grown.update(self._change())
        earlier = census.scan(gc.get_objects(), self._places)
        try:
            yield
        finally:
            self._by_fixtures += (grown := +self._change())
            new = census.scan(gc.get_objects(), self._places).keys() - earlier.keys()
            self._excused |= new
            self.sightings += bool(grown or new)

    def end(self) -> Screened:
        try:
            self._grown.update(self._change())
            seen = census.scan(gc.get_objects(), self._places).keys() - self._excused
        finally:
            self.abandon()
        suspect = bool(+self._grown or seen)
        self.sightings += suspect
        return Screened(suspect, dict(+self._grown), dict(self._by_fixtures))

    def abandon(self) -> None:
        self._places = ()
        census.pause()


def repeat(step: Callable[[], object], take_census: Callable[[], Census]) -> LeakCheck:
    """Run `step` until its growth has stopped, or has gone on long enough to be a leak."""
    started, first = monotonic(), take_census().totals()
    step()
    last, runs = take_census().totals(), 1
    steady: Counter[str] | None = None
    while runs < FEWEST_RUNS or (
        runs < MOST_RUNS
        and monotonic() - started < _SECONDS_FOR_EXTRA_RUNS
        and (last - first).total() < _BYTES_FOR_EXTRA_RUNS
    ):
        step()
        runs += 1
        before, last = last, take_census().totals()
        steady = last - before if steady is None else steady & (last - before)
        if not steady:
            # The driver's figure also moves with other processes, and with each new kernel.
            retained = {name: size for name, size in (last - first).items() if "driver" not in name}
            return LeakCheck("retained-once" if retained else "clean", retained, runs)
    return LeakCheck("leaked", dict(steady or {}), runs)


def held_by_torch(
    blocks: Mapping[Address, Block],
    found: Mapping[Address, Holder],
    take_census: Callable[[], Census],
) -> dict[Address, Holder]:
    """Empty the compilers' caches, to prove which of the blocks with no named holder are theirs."""
    unnamed = {address: block for address, block in blocks.items() if not _has_name(found, address)}
    if not unnamed:
        return {}
    with contextlib.suppress(Exception):
        sys.modules["torch._dynamo"].reset()
    with contextlib.suppress(Exception):
        sys.modules["torch"].jit._state._python_cu.drop_all_functions()
    freed = unnamed.keys() - take_census().survivors(unnamed).keys()
    return dict.fromkeys(freed, Holder(holders.COMPILER, "torch"))


def explain(
    check: LeakCheck,
    step: Callable[[], object],
    take_census: Callable[[], Census],
    *,
    named: Callable[[], Mapping[str, object]] = dict,
    frame: FrameType | None = None,
    disposable: bool = False,
) -> LeakCheck:
    """Run a leaking step three times more, to say what it keeps, who holds that, and where from.

    The verdict rests on the first run alone: the second is watched for its lines, and may go
    differently. A `disposable` process has torch's caches emptied, to prove what they held.
    """
    start = take_census()
    step()
    plain = take_census()
    with sites.recording() as recorded, contextlib.suppress(Exception):
        step()
    watched = take_census()
    step()  # It frees what the last run only lent to a cache of one.
    after = take_census()
    blocks = _without_replacements(after.survivors(plain.newer_than(start)), start, plain)
    twins = after.survivors(watched.newer_than(plain))
    found = holders.find(blocks | twins, named(), frame=frame, may_unfreeze=disposable)
    twin_sites = defaultdict(list)
    for address, block in twins.items():
        site = recorded.get(address)
        # Unless it tells of an earlier block at the same address.
        if site is not None and site.block.is_alive:
            twin_sites[_likeness(address, block, found)].append(site)
    origins = {
        address: alike.pop()
        for address, block in blocks.items()
        if (alike := twin_sites[_likeness(address, block, found)])
    }
    if disposable:
        found |= held_by_torch(blocks, found, take_census)
    kept = group(blocks, found, origins)
    kept += [
        Kept(name, size, 1, "the driver: something allocates without torch, as cudaMalloc does")
        for name, size in check.bytes.items()
        if name in after.driver
    ]
    return judge(replace(check, kept=kept))


def _without_replacements(
    blocks: dict[Address, Block], before: Census, after: Census
) -> dict[Address, Block]:
    """Leave out sizes of which no more are alive than before, as in a ring buffer."""
    was, now = (
        Counter((device, block.size) for (device, _), block in each.blocks.items())
        for each in (before, after)
    )
    grown = now - was
    return {address: block for address, block in blocks.items() if grown[address[0], block.size]}


def _has_name(found: Mapping[Address, Holder], address: Address) -> bool:
    holder = found.get(address, Holder(holders.UNSEEN))
    return not holder.chain.startswith(("C++", "autograd"))


def judge(check: LeakCheck) -> LeakCheck:
    """Growth that is all torch's or pytest's is not the step's leak."""
    keepers = {each.keeper for each in check.kept}
    if not keepers or keepers == {"code"}:
        return check
    if "code" in keepers:
        own = [each for each in check.kept if each.keeper == "code"]
        return replace(check, bytes=total_by_device(own), kept=own)
    return replace(check, verdict="kept-by-torch") if "torch" in keepers else LeakCheck("clean")


def _likeness(address: Address, block: Block, found: Mapping[Address, Holder]) -> object:
    """What a block shares with its counterpart from another run."""
    chain = found[address].chain if address in found else ""
    return address[0], block.size, re.sub(r"\[[^\]]*\d[^\]]*\]", "[]", chain)


def group(
    blocks: Mapping[Address, Block],
    found: Mapping[Address, Holder],
    origins: Mapping[Address, sites.Site],
) -> list[Kept]:
    groups: dict[object, Kept] = {}
    for address, block in blocks.items():
        holder = found.get(address, Holder(holders.UNSEEN))
        # As it was made: what is held may be a small view of it.
        line, made = origins.get(address, (None, block))
        key = (_likeness(address, block, found), line, made.shape, made.dtype)
        known = groups.get(key) or Kept(
            address[0], 0, 0, holder.chain, holder.keeper, made.shape, made.dtype, line
        )
        groups[key] = replace(known, bytes=known.bytes + block.size, count=known.count + 1)
    return sorted(groups.values(), key=lambda each: -each.bytes)
