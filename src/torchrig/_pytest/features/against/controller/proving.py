"""Rerunning tests on other commits, with proof that none of them touched today's version."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torchrig._baseline.checkout import Checkout
from torchrig._baseline.limits import Witness
from torchrig._probes.installed import short_path
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.features.against.findings import loaded_files
from torchrig._schedule.reruns.alike import Likeness
from torchrig._schedule.reruns.rerun import Rerun, RerunResult

Asked = tuple[Checkout, Rerun]


def _missed_a_removed_file(checkout: Checkout, result: RerunResult) -> str:
    """A search for a file that is gone opens nothing, but the failure tells of it."""
    said = "\n".join(f"{each.message}\n{each.output}" for each in result.symptoms)
    for name in checkout.differences.removed if said else ():
        module = name.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
        if name.endswith(".py") and f"No module named {module!r}" in said:
            return f"it looked for {module} in today's version, which lacks it"
        path = next((each for each in checkout.tree.places_of(name) if str(each) in said), None)
        if path:
            return f"it looked for today's {short_path(str(path))}, which has been removed"
    return ""


def _judged(checkout: Checkout, result: RerunResult, witness: Witness) -> RerunResult:
    why = (
        checkout.limits.breach(witness.heard | loaded_files(result.findings))
        or _missed_a_removed_file(checkout, result)
        # Whatever else it did, only a failure could excuse today's.
        or (witness.why_deaf if result.symptoms else "")
    )
    return RerunResult(why_not_run=why) if why else result


def _listen(run: LiveRun, asked: Sequence[Asked]) -> tuple[list[RerunResult], Witness]:
    paths: set[Path] = set().union(*(each.limits.paths() for each in {c for c, _ in asked}))
    with contextlib.closing(Witness(paths)) as witness:
        return run.results_of([rerun for _, rerun in asked]), witness


def _reconciled(
    checkout: Checkout, together: RerunResult, alone: RerunResult, witness: Witness
) -> RerunResult:
    """Alone, it kept to its own files. But its neighbours may have a part in its result."""
    if together.has_passed:
        return together
    roots = [str(checkout.copy), str(checkout.links)]
    if Likeness(roots, roots, tempfile.gettempdir()).is_among(alone, together):
        return alone
    return RerunResult(why_not_run=checkout.limits.breach(witness.heard))


def proven_results(run: LiveRun, asked: Sequence[Asked]) -> list[RerunResult]:
    """The kernel does not say who opened a file, so if anyone has, each test runs again alone."""
    together, witness = _listen(run, asked)
    found = []
    for (checkout, rerun), result in zip(asked, together, strict=True):
        is_alone = len(asked) == 1 and not rerun.after
        if is_alone or not checkout.limits.breach(witness.heard):
            found.append(_judged(checkout, result, witness))
            continue
        file = rerun.test.address.file
        is_seeded = rerun.test.seeded_by_suite
        needed = [each for each in rerun.after if is_seeded and each.address.file == file]
        single = rerun._replace(after=needed, is_isolated=True)
        (alone,), own_witness = _listen(run, [(checkout, single)])
        judged = _judged(checkout, alone, own_witness)
        found.append(
            judged if judged.why_not_run else _reconciled(checkout, result, alone, witness)
        )
    return found
