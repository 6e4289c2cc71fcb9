"""Saying where each rank of a distributed test is."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torchrig._records.units import some_of
from torchrig._schedule.deadlocks import Collective, State, Whereabouts, mismatch

_MOST_INPUTS = 3


def named(ranks: Iterable[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _call(call: Collective, size: int) -> str:
    inputs = some_of([f"{dtype}{list(shape)}" for dtype, shape in call.inputs], _MOST_INPUTS)
    members = call.group[1]
    if call.has_peer:
        sender, receiver = members
        peer = f"to rank {receiver}" if call.name == "send" else f"from rank {sender}"
        return f"{call.name} {peer}"
    group = f" among {named(members)}" if 0 < len(members) < size else ""
    return call.name + (f" of {inputs}" if call.inputs and call.name != "barrier" else "") + group


def _is_in_a_later_call(where: Whereabouts) -> bool:
    """Say whether the call that it is in, and not a pending one, is what holds it up."""
    return where.has_peer or (where.joining is not None and bool(where.call))


def activities(ranks: Sequence[Whereabouts | None]) -> dict[int, str]:
    """Give words that can follow "rank 0" or "ranks 0 and 1"."""
    differing = mismatch(ranks)
    words = {}
    for rank, where in enumerate(ranks):
        if where is None:
            words[rank] = "not heard from"
        elif where.state is State.RETURNED:
            made = f" after {_call(differing[rank], len(ranks))}" if rank in differing else ""
            words[rank] = f"returned{made}"
        elif call := differing.get(rank) or (not _is_in_a_later_call(where) and where.pending):
            waits = where.state is not State.RUNNING or where.call or rank in differing
            words[rank] = ("in " if waits else "running, with a pending ") + _call(call, len(ranks))
        elif where.call or where.state is not State.RUNNING:
            words[rank] = f"in {where.call or 'a wait for other ranks'}"
        else:
            words[rank] = "running"
    return words


def odd_ones_first(words: Mapping[int, str]) -> list[tuple[list[int], str]]:
    """Group ranks that do the same. Those that wait for no one go first, and then the fewest."""
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, text in words.items():
        groups[text].append(rank)
    ordered = sorted(groups, key=lambda text: (text.startswith("in "), len(groups[text])))
    return [(groups[text], text) for text in ordered]


def in_a_line(words: Mapping[int, str]) -> str:
    return "; ".join(f"{named(ranks)} {text}" for ranks, text in odd_ones_first(words))


def table(ranks: Sequence[Whereabouts | None]) -> str:
    lines = []
    for (rank, text), where in zip(activities(ranks).items(), ranks, strict=True):
        lines.append(f"rank {rank}: {text}")
        if where is not None and where.place:
            lines.append(f"  {where.place}: {where.line}")
        if where is not None and where.error:
            lines.append(f"  It had raised {where.error}")
    return "\n".join(lines)
