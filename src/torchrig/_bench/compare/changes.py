"""Setting a result beside its baseline's: which version it ran in, and what its memory did."""

import msgspec

from torchrig._records.bench import Baseline, CaseInfo, Change, Result


def _change(new: Result, old: Result | None) -> Change | None:
    if new.is_failure:
        return None if old is not None and old.is_failure else "newly-fails"
    if old is None:
        return "added"
    if (new.status == "ok") == (old.status == "ok"):
        return None
    return "newly-runs" if new.status == "ok" else "newly-skips"


def beside(new: Result | None, old: Result | None, margin: float) -> Result:
    """Return the new result with the old as its baseline, and as yet no ratio."""
    if new is None:
        assert old is not None
        info = {name: getattr(old, name) for name in CaseInfo.__struct_fields__}
        result = Result(**info, variant=old.variant, status="skipped", change="removed")
        result.message = "only the baseline has it"
    else:
        no_ratio = dict.fromkeys(("ratio", "ratio_low", "ratio_high", "verdict", "detectable"))
        left_out = "ratio_of", "explanation", "first_bad_commit", "steps"
        no_cause = dict.fromkeys(left_out, msgspec.UNSET)
        result = msgspec.structs.replace(new, **no_ratio, **no_cause, change=_change(new, old))
    result.baseline = result.memory_verdict = None
    if old is not None:
        result.baseline = Baseline(**{key: getattr(old, key) for key in Baseline.__struct_fields__})
        if result.peak_bytes is not None and old.peak_bytes is not None:
            more = result.peak_bytes > old.peak_bytes * (1 + margin)
            less = old.peak_bytes > result.peak_bytes * (1 + margin)
            result.memory_verdict = "more" if more else "less" if less else "same"
    return result
