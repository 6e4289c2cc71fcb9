"""The controller's part in `--sanitize`: failing a test with what its reruns have shown."""

import pytest

from torchrig._probes.native import building
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.results import Result
from torchrig._pytest.controller.worker_handle import LaneContext
from torchrig._pytest.features.sanitize import SANITIZE, Fault
from torchrig._pytest.hooks import ControllerContext, ControllerPart, LanePart
from torchrig._records.files import printable
from torchrig._schedule.events import Confirmed
from torchrig._schedule.findings import Finding


class _Diagnoser(LanePart):
    def __init__(self, context: LaneContext, lane: int, bisected: set[str]) -> None:
        self._context = context
        self._lane = lane
        self._bisected = bisected

    async def rig_confirm(self, first: Attempt, *, is_beside: bool) -> Confirmed | None:
        from torchrig._pytest.features.sanitize.controller.reruns import Reruns

        diagnosis = await Reruns(self._context, self._lane, first).diagnose(self._bisected)
        return None if diagnosis is None else Confirmed(diagnosis)


class SanitizeJudge(ControllerPart):
    """Refuses a run that cannot be sanitized, and gives each diagnosis as its test's failure."""

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._bisected: set[str] = set()
        if context.settings[SANITIZE] and not context.only_looks:
            try:
                building.library("guards")
            except building.UnavailableError as error:
                raise pytest.UsageError(printable(f"--sanitize: {error}")) from None

    def rig_hear(self, news: object) -> None:
        faults = self.context.record.faults
        if isinstance(news, Fault) and printable(news.text) not in faults:
            faults.append(printable(news.text))

    def rig_in_lane(self, context: LaneContext, lane: int) -> LanePart:
        return _Diagnoser(context, lane, self._bisected)

    def rig_judge(self, result: Result, confirmed: Finding | None) -> None:
        if confirmed is None:
            return
        from torchrig._pytest.features.sanitize.findings import Diagnosis

        if isinstance(confirmed, Diagnosis) and confirmed.headline:
            found = confirmed
            result.fail(found.headline, *found.details, outcome=found.outcome, rank=found.rank)
