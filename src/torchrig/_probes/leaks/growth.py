"""Confirming by repetition that tensor memory is kept, and explaining it."""

import contextlib
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from time import monotonic, sleep
from types import FrameType

from msgspec import UNSET

from torchrig._probes import devices
from torchrig._probes.leaks import bounds, holders, sites
from torchrig._probes.leaks.census import Address, Block, Census
from torchrig._probes.leaks.holders import Holder
from torchrig._probes.profiling import reported
from torchrig._records.leaks import Kept, LeakCheck, outside_allocator, total_by_device
from torchrig._records.units import some_of

FEWEST_RUNS = 4
MOST_RUNS = 10
_SHORTEST_PATIENCE = 2
_LONGEST_PATIENCE = 10
_SECONDS_OF_PATIENCE = 0.05
"""Growth has stopped once it has stayed away for as many runs as fit in this, within those."""
_SECONDS_FOR_EXTRA_RUNS = 10.0
_BYTES_FOR_EXTRA_RUNS = 1 << 30
_MOST_DISTURBED_RUNS = 4
_PAUSES = 3
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_BY_OTHERS = "another process's memory on that device was changing too"


class Repeats:
    """A step that counts its runs, and can be made to take several at once."""

    def __init__(self, step: Callable[[], object]) -> None:
        self._step = step
        self.runs = 0
        self.period = 1
        self.latest_seconds = 0.0

    def __call__(self) -> None:
        for _ in range(self.period):
            started = monotonic()
            self._step()
            self.latest_seconds = monotonic() - started
            self.runs += 1


def repeat(
    step: Repeats,
    take_census: Callable[[], Census],
    find_holders: Callable[[Collection[Address]], Mapping[Address, Holder]] | None = None,
    *,
    is_patient: bool = False,
    patience: int = _SHORTEST_PATIENCE,
) -> LeakCheck:
    """Run `step` until its growth has stopped, or has gone on long enough to be a leak.

    If it grows only at every few runs, that number becomes the step's period. It waits
    `patience` runs for that, and one that `is_patient` waits longer where the step is quick.
    """
    start = take_census()
    check, last = _steady_growth(step, take_census, start)
    if check is None:
        if is_patient:
            fitting = int(_SECONDS_OF_PATIENCE / max(step.latest_seconds, 1e-6))
            patience = min(max(patience, fitting), _LONGEST_PATIENCE)
        period, last = _period_of_growth(step, take_census, last, patience)
        if period is not None:
            step.period = period
            check, last = _steady_growth(step, take_census, last)
    if check is not None:
        return replace(check, runs=step.runs, period=step.period if step.period > 1 else UNSET)
    # The driver's figure also moves with other processes, and with each new kernel.
    grown = last.totals() - start.totals()
    retained = {name: size for name, size in grown.items() if name not in last.driver}
    if not retained or find_holders is None:
        return LeakCheck("retained-once" if retained else "clean", retained, step.runs)
    blocks = last.newer_than(start)
    kept = group(blocks, find_holders(blocks), {})
    return LeakCheck("retained-once", retained, step.runs, kept, _by_holders(kept))


def _by_holders(kept: list[Kept]) -> str:
    names = list(dict.fromkeys(each.holder for each in kept)) or [holders.UNSEEN]
    return f"by {some_of(names, 2)}"


def _period_of_growth(
    step: Repeats, take_census: Callable[[], Census], last: Census, patience: int
) -> tuple[int | None, Census]:
    """Return the most runs between two rises, or None once `patience` runs bring none.

    The `last` census is of a run that was out of step with the earlier ones.
    """
    highest = last
    gaps: list[int] = []
    quiet = 1
    while len(gaps) < FEWEST_RUNS and quiet < patience:
        step()
        quiet += 1
        last = take_census()
        if bounds.has_grown(highest, last):
            highest = last
            gaps.append(quiet)
            quiet = 0
    return (max(gaps) if len(gaps) == FEWEST_RUNS else None), last


def _steady_growth(
    step: Repeats, take_census: Callable[[], Census], start: Census
) -> tuple[LeakCheck | None, Census]:
    """Return a verdict unless some run after the first does not grow, and the last census.

    Growth is in bytes or in the number of blocks: a cache of one, whose size varies, can hide
    a leak from the first, and a tensor that is replaced by a larger one from the second.
    """
    started = monotonic()
    first = start.totals()
    step()
    last = take_census()
    runs = 1
    disturbed = 0
    in_bytes = in_blocks = Counter[str]()  # The growth that every run since the first has shown.
    while runs - disturbed < FEWEST_RUNS or (
        runs < MOST_RUNS
        and monotonic() - started < _SECONDS_FOR_EXTRA_RUNS
        and (last.totals() - first).total() < _BYTES_FOR_EXTRA_RUNS
    ):
        step()
        runs += 1
        before = last
        last = take_census()
        if before.driver - last.driver and disturbed < _MOST_DISTURBED_RUNS:
            disturbed += 1  # Another process may have freed more than this one kept.
            continue
        more = last.totals() - before.totals(), last.block_counts() - before.block_counts()
        is_first = runs - disturbed == 2
        in_bytes, in_blocks = more if is_first else (in_bytes & more[0], in_blocks & more[1])
        if not in_bytes and not in_blocks:
            return None, last
    if last.driver and not devices.current.has_statistics():
        for device in list(in_bytes):  # The same tensors again.
            del in_bytes[outside_allocator(device)]
    by_driver = Counter({name: in_bytes[name] for name in last.driver})
    if +by_driver and any(devices.current.own_bytes(i) is None for i in devices.current.used()):
        seconds = min(max((monotonic() - started) / runs, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        for name in by_driver - _own_growth(by_driver, step, take_census, seconds):
            del in_bytes[name]
        if not in_bytes and not in_blocks:
            return LeakCheck("not-confirmed", reason=_BY_OTHERS), last
    return LeakCheck("leaked", dict(in_bytes)), last


def _own_growth(
    grown: Counter[str], step: Callable[[], object], take_census: Callable[[], Census], pause: float
) -> Counter[str]:
    """Keep the growth that comes with each run, and not with a pause that is as long."""
    own = grown.copy()
    last = take_census().driver
    for _ in range(_PAUSES):
        sleep(pause)
        paused = take_census().driver
        step()
        before = last
        last = take_census().driver
        for name in list(own):
            if last[name] - paused[name] <= 2 * abs(paused[name] - before[name]):
                del own[name]
        if not own:
            break
    return own


def unlisted(before: Census, after: Census) -> list[Kept]:
    grown = after.unlisted - before.unlisted
    return [Kept(device, size, 1, holders.UNSEEN) for device, size in grown.items()]


def held_by_torch(
    blocks: Mapping[Address, Block],
    found: Mapping[Address, Holder],
    take_census: Callable[[], Census],
) -> dict[Address, Holder]:
    """Empty the compilers' caches, to prove which of the blocks with no named holder are theirs."""
    unnamed = {a: block for a, block in blocks.items() if not (a in found and found[a].has_name)}
    if not unnamed:
        return {}
    with contextlib.suppress(Exception):
        sys.modules["torch._dynamo"].reset()
    with contextlib.suppress(Exception):
        sys.modules["torch"].jit._state._python_cu.drop_all_functions()
    freed = unnamed.keys() - take_census().survivors(unnamed).keys()
    # A scan does not see a storage that has been frozen meanwhile.
    return {each: Holder(holders.COMPILER, "torch") for each in freed if not unnamed[each].is_alive}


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
    blocks = _without_replacements(after.survivors(plain.newer_than(start)), start, after)
    swollen = _swollen(check, blocks, watched, after)
    blocks |= swollen
    twins = after.survivors(watched.newer_than(plain))
    found = holders.find(blocks | twins, named(), frame=frame, may_unfreeze=disposable)
    made_at = _lines_of_twins(blocks, twins, found, recorded)
    replaced = {a: block for a, block in watched.newer_than(plain).items() if a not in twins}
    made_at |= _lines_of_forerunners(swollen, replaced, recorded)

    def find_others(
        wanted: Collection[Address], avoiding: list[object]
    ) -> Mapping[Address, Holder]:
        return holders.find(wanted, named(), frame=frame, avoiding=avoiding)

    containers = bounds.containers_on_the_way(blocks, found)
    found = {address: replace(holder, path=()) for address, holder in found.items()}
    find = None if disposable else find_others
    limits = bounds.within_a_bound(blocks, containers, step, take_census, find)
    bounded = group({address: blocks.pop(address) for address in limits}, found, made_at)
    if disposable:
        found |= held_by_torch(blocks, found, take_census)
    kept = group(blocks, found, made_at)
    kept += [each for each in unlisted(start, plain) if each.device in check.bytes]
    kept += [
        Kept(name, size, 1, "the driver: something allocates without torch, as cudaMalloc does")
        for name, size in check.bytes.items()
        if name in after.driver
    ]
    if not bounded:
        return judge(replace(check, kept=kept))
    sizes = total_by_device(bounded)
    rest = judge(replace(check, bytes=dict(Counter(check.bytes) - Counter(sizes)), kept=kept))
    if rest.verdict in ("leaked", "kept-by-torch"):
        return rest
    reason = f"{_by_holders(bounded)}, in each run until it has {max(limits.values())} entries"
    return LeakCheck("retained-once", sizes, check.runs, bounded, reason)


def outlast(check: LeakCheck, step: Repeats, take_census: Callable[[], Census]) -> LeakCheck:
    """Repeat a leaking step for longer, and take the verdict back if its growth stops."""
    if not check.bytes.keys().isdisjoint(take_census().driver):
        return check
    if any(each.holder.startswith(holders.HOOKS) for each in check.kept):
        return check  # No name reaches it, so no code can trim it.
    if not bounds.stops_growing(step, take_census):
        return check
    reason = f"{_by_holders(check.kept)}, in each run until it stopped within {step.runs}"
    return LeakCheck("retained-once", check.bytes, step.runs, check.kept, reason)


def _lines_of_twins(
    blocks: Mapping[Address, Block],
    twins: Mapping[Address, Block],
    found: Mapping[Address, Holder],
    recorded: Mapping[Address, sites.Site],
) -> dict[Address, sites.Site]:
    """Give each block the site of one like it from the watched run."""
    alike = defaultdict(list)
    for address, block in twins.items():
        site = recorded.get(address)
        # Unless it tells of an earlier block at the same address. A backend's has no storage.
        if site is not None and (site.block.is_alive or site.block.storage is None):
            alike[_likeness(address, block, found)].append(site)
    return {
        address: candidates.pop()
        for address, block in blocks.items()
        if (candidates := alike[_likeness(address, block, found)])
    }


def _lines_of_forerunners(
    swollen: Mapping[Address, Block],
    replaced: Mapping[Address, Block],
    recorded: Mapping[Address, sites.Site],
) -> dict[Address, sites.Site]:
    """Give a block that took a smaller one's place that one's line."""
    made_at = {}
    for address, block in swollen.items():
        earlier = [a for a, each in replaced.items() if each.size < block.size and a in recorded]
        if earlier:
            largest = max(earlier, key=lambda each: replaced[each].size)
            made_at[address] = sites.Site(recorded[largest].line, block)
    return made_at


def _swollen(
    check: LeakCheck, explained: Mapping[Address, Block], before: Census, after: Census
) -> dict[Address, Block]:
    """Where lasting blocks fall short of the growth, find those that replace smaller ones."""
    short = Counter(check.bytes)
    for (device, _), block in explained.items():
        short[device] -= block.size
    sizes = {(device, block.size) for (device, _), block in before.blocks.items()}
    return {
        address: block
        for address, block in after.newer_than(before).items()
        if short[address[0]] > 0 and (address[0], block.size) not in sizes
    }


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


def judge(check: LeakCheck) -> LeakCheck:
    """Growth is the step's own leak, but for what is shown to be torch's or pytest's."""
    own = [each for each in check.kept if each.keeper == "code"]
    others = Counter(total_by_device([each for each in check.kept if each.keeper != "code"]))
    # Where only the number of blocks grew steadily, their sizes are the measure.
    grown = total_by_device(own) | dict(Counter(check.bytes) - others)
    if grown:
        return replace(check, bytes=grown, kept=own)
    if any(each.keeper == "torch" for each in check.kept):
        return replace(check, verdict="kept-by-torch", bytes=dict(others))
    if check.kept:  # All of it is pytest's.
        return LeakCheck("clean", runs=check.runs)
    reason = "the number of its blocks grew in each run, and then none could be found"
    return LeakCheck("not-confirmed", runs=check.runs, reason=reason)


def _likeness(address: Address, block: Block, found: Mapping[Address, Holder]) -> object:
    """What a block shares with its counterpart from another run."""
    chain = found[address].chain if address in found else ""
    return address[0], block.size, re.sub(r"\[[^\]]*\d[^\]]*\]", "[]", chain)


def group(
    blocks: Mapping[Address, Block],
    found: Mapping[Address, Holder],
    made_at: Mapping[Address, sites.Site],
) -> list[Kept]:
    groups: dict[object, Kept] = {}
    backends = reported.bytes_by_backend()
    for address, block in blocks.items():
        unseen = "the backend: it reported no free" if address[0] in backends else holders.UNSEEN
        holder = found.get(address, Holder(unseen))
        # As it was made: what is held may be a small view of it.
        line, made = made_at.get(address, (None, block))
        key = (_likeness(address, block, found), line, made.shape, made.dtype)
        known = groups.get(key) or Kept(
            address[0], 0, 0, holder.chain, holder.kept_by, made.shape, made.dtype, line
        )
        groups[key] = replace(known, bytes=known.bytes + block.size, count=known.count + 1)
    return sorted(groups.values(), key=lambda each: -each.bytes)
