"""The controller's part in `--tolerances`: summing up every test's shares for the record."""

import contextlib
from collections.abc import Iterator, Sequence

from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.features.seeds import SEEDS
from torchrig._pytest.features.tolerances.shares import Share, SharesUsed, summarise
from torchrig._pytest.hooks import ControllerContext, ControllerPart
from torchrig._schedule.findings import Finding, all_of


class ToleranceSummary(ControllerPart):
    """Gathers the shares as tests end, and puts each line's figures in the record."""

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._shares: list[tuple[str, Share]] = []
        """Each with the id of its test."""

    def rig_credit(self, index: int, findings: Sequence[Finding]) -> None:
        test_id = self.context.record.tests[index].id
        for found in all_of(SharesUsed, findings):
            self._shares += [(test_id, share) for share in found.shares]

    @contextlib.contextmanager
    def rig_around_tests(self, run: LiveRun) -> Iterator[None]:
        try:
            yield
        finally:
            run.record.tolerances = summarise(self._shares, has_seeds=SEEDS.is_set(run.settings))
            if not self._shares:
                run.note("--tolerances saw no numeric assertion with a tolerance.")
