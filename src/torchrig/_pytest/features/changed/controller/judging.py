"""Why each test of a collection must run, if it must."""

from collections.abc import Mapping

from torchrig._pytest.features.changed.controller.differences import Differences, in_words
from torchrig._pytest.features.changed.controller.neighbours import Neighbours
from torchrig._pytest.features.changed.controller.selecting import Reason, Urgency
from torchrig._pytest.features.changed.controller.sight import Sights
from torchrig._records.store import Known, Store

FAILED = Reason(Urgency.FAILED, "it failed, or was flaky, last time")


def id_of(key: str) -> str:
    return key.partition("\n")[0]


class Judgement:
    """A test is excused by a pass that no change reaches, and that came after its neighbours."""

    def __init__(
        self,
        store: Store,
        differences: Differences,
        sights: Sights,
        shapes: Mapping[str, str],
        *,
        wants_leaks: bool,
    ) -> None:
        """`shapes` has the tests, in the order of their collection."""
        self._store = store
        self._differences = differences
        self._wants_leaks = wants_leaks
        self.keys = list(shapes)
        self.failed = store.failed
        judged = [self._judge(key, shape) for key, shape in shapes.items()]
        runs = [
            passes or store.tests.get(key, [])[:1]
            for key, (passes, _) in zip(self.keys, judged, strict=True)
        ]
        self.neighbours = Neighbours(sights, self.keys, runs)
        self.latest = self.neighbours.latest
        self.reasons = [
            reason or self._for_neighbours(index, passes)
            for index, (passes, reason) in enumerate(judged)
        ]

    def is_reached(self, index: int) -> bool:
        """Say whether some change may reach what a test ran or read in its last run."""
        known = self.latest[index]
        return not known or bool(self._differences.reaching(known.footprint, known.occasion.suite))

    def _against(self, known: Known, shape: str) -> Reason | None:
        if not known.has_passed:
            return FAILED
        reason = self._differences.reaching(known.footprint, known.occasion.suite)
        if reason:
            return reason
        if known.shape != shape:
            return Reason(Urgency.OTHER, "its markers or its fixtures changed")
        if self._wants_leaks and not known.has_leak_check:
            return Reason(Urgency.OTHER, "it has not been checked for leaks")
        return None

    def _judge(self, key: str, shape: str) -> tuple[list[Known], Reason | None]:
        """Return the passes that no change reaches or, with none, what speaks against the last."""
        entries = self._store.tests.get(key, [])
        reasons = [self._against(each, shape) for each in entries]
        passes = [each for each, why in zip(entries, reasons, strict=True) if why is None]
        if passes:
            return passes, None
        if reasons:
            return [], reasons[0]
        is_new = key not in self._store.failed
        return [], Reason(Urgency.NEW, "it has no recorded pass") if is_new else FAILED

    def _for_neighbours(self, index: int, passes: list[Known]) -> Reason | None:
        unmet = [next(self.neighbours.unmet(index, each), None) for each in passes]
        if unmet[0] is None or not all(unmet):
            return None
        leaver, slot = unmet[0]
        text = f"it could see {in_words(slot)}, which {id_of(self.keys[leaver])} changes"
        return Reason(Urgency.OTHER, text)
