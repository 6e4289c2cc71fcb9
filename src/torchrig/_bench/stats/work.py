"""Whether two versions of a case call the same operators, which no noise can blur."""

from collections.abc import Sequence

from torchrig._bench.messages import Profile
from torchrig._records.bench import OperatorUse, Work


def _steady(profiles: Sequence[Profile], name: str) -> tuple[float, frozenset[str]] | None:
    """Return an operator's calls and shapes, unless they vary from one call to the next."""
    uses = (each.operators.get(name, OperatorUse()) for each in profiles)
    found = {(use.calls, frozenset(use.shapes)) for use in uses}
    return found.pop() if len(found) == 1 else None


def operator_names(*runs: Sequence[Profile]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for each in run for name in each.operators))


def change(new: Sequence[Profile], old: Sequence[Profile]) -> Work | None:
    """Say how the operators that every call makes differ between two versions, if they do."""
    changes: set[Work] = set()
    for name in operator_names(new, old):
        ours = _steady(new, name)
        theirs = _steady(old, name)
        if ours is None or theirs is None or ours == theirs:
            continue
        if ours[0] == theirs[0]:
            changes.add("other")
        else:
            changes.add("more" if ours[0] > theirs[0] else "less")
    if len(changes) > 1:
        return "other"
    return next(iter(changes), None)
