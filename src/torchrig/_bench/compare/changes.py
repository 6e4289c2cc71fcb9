"""Setting a result beside its baseline's: which version it ran in, and what its memory did."""

import msgspec

from torchrig._records.bench import (
    MEMORY_FIGURES,
    Baseline,
    BenchRecord,
    CaseInfo,
    Change,
    MemoryFigure,
    MemoryVerdict,
    Result,
    memory_figure,
)

_UNJUDGED = "--memory-margin cannot be judged, since some of its memory was not counted"
_TRIFLING_BYTES = 1024
"""A scalar or two. On a GPU each takes 512."""


def _change(new: Result, old: Result | None) -> Change | None:
    if new.is_failure:
        return None if old is not None and old.is_failure else "newly-fails"
    if old is None:
        return "added"
    if (new.status == "ok") == (old.status == "ok"):
        return None
    return "newly-runs" if new.status == "ok" else "newly-skips"


def memory_verdicts(
    new: Result, old: Result | Baseline, margin: float
) -> dict[MemoryFigure, MemoryVerdict]:
    """Judge each figure that both have."""
    verdicts: dict[MemoryFigure, MemoryVerdict] = {}
    for figure in MEMORY_FIGURES:
        ours = memory_figure(new, figure)
        theirs = memory_figure(old, figure)
        if ours is None or theirs is None:
            continue
        if figure != "gain" and abs(ours - theirs) <= _TRIFLING_BYTES:
            verdicts[figure] = "same"
        elif ours > theirs * (1 + margin):
            verdicts[figure] = "more"
        else:
            verdicts[figure] = "less" if theirs > ours * (1 + margin) else "same"
    return verdicts


def _judge_memory(result: Result, old: Result, record: BenchRecord) -> None:
    is_gated = record.memory_margin is not None
    margin = record.margin if record.memory_margin is None else record.memory_margin
    verdicts = memory_verdicts(result, old, margin)
    moves: dict[MemoryFigure, MemoryVerdict] = {
        figure: verdict for figure, verdict in verdicts.items() if verdict != "same"
    }
    result.memory_moves = moves or msgspec.UNSET
    if verdicts:
        result.memory_verdict = "more" if "more" in moves.values() else "less" if moves else "same"
    is_partial = old.status == result.status == "ok" and len(verdicts) < len(MEMORY_FIGURES)
    if is_gated and is_partial and result.memory_verdict != "more":
        result.change = "unknown"
        result.warnings = [*result.warnings, _UNJUDGED]


def beside(new: Result | None, old: Result | None, record: BenchRecord) -> Result:
    """Return the new result with the old as its baseline, and as yet no ratio.

    The `record` that it is for has the margins.
    """
    if new is None:
        assert old is not None
        info = {name: getattr(old, name) for name in CaseInfo.__struct_fields__}
        result = Result(**info, variant=old.variant, status="skipped", change="removed")
        result.message = "only the baseline has it"
    else:
        no_ratio = dict.fromkeys(("ratio", "ratio_low", "ratio_high", "verdict", "detectable"))
        left_out = "ratio_of", "explanation", "first_bad_commit", "steps", "work", "memory_moves"
        no_cause = dict.fromkeys(left_out, msgspec.UNSET)
        result = msgspec.structs.replace(new, **no_ratio, **no_cause, change=_change(new, old))
    result.baseline = result.memory_verdict = None
    if old is not None:
        result.baseline = Baseline(**{key: getattr(old, key) for key in Baseline.__struct_fields__})
        _judge_memory(result, old, record)
    return result
