"""The controller's part in `--leaks`: giving each test its verdict on memory."""

from collections.abc import Sequence
from dataclasses import replace

from torchrig._pytest.controller.results import Result
from torchrig._pytest.controller.worker_handle import LaneContext
from torchrig._pytest.features.leaks import LEAKS
from torchrig._pytest.features.leaks.controller.repeater import Repeater
from torchrig._pytest.features.leaks.findings import Caveat, LeakFinding, LookForLeaks
from torchrig._pytest.hooks import ControllerPart, LanePart
from torchrig._records.leaks import LeakCheck, explanation
from torchrig._report.sections.memory import leak_headline
from torchrig._schedule.findings import Finding, all_of, first_of


class LeakJudge(ControllerPart):
    """Puts each test's check in its record, and fails it if that found a leak."""

    def rig_hear(self, news: object) -> None:
        if isinstance(news, Caveat):
            self.context.record.leak_caveat = news.text

    def rig_in_lane(self, context: LaneContext, lane: int) -> LanePart:
        return Repeater(context, lane)

    def rig_credit(self, index: int, findings: Sequence[Finding]) -> None:
        record = self.context.record
        for finding in all_of(LeakFinding, findings):
            record.leak_caveat = record.leak_caveat or finding.check.caveat

    def _check_of(self, result: Result, confirmed: Finding | None) -> LeakCheck | None:
        if first_of(LookForLeaks, result.test.checks) is None:
            if self.context.settings[LEAKS] and result.test.rerun is None:
                return LeakCheck("not-checked", reason="opted out")
            return None
        if result.has_failed:
            return LeakCheck("not-checked", reason="failed")
        finding = first_of(LeakFinding, [confirmed, *result.findings])
        if finding is None:
            return LeakCheck("not-checked", reason="crashed")
        return replace(finding.check, caveat=None)  # The run's record has it once.

    def rig_judge(self, result: Result, confirmed: Finding | None) -> None:
        check = self._check_of(result, confirmed)
        if check is None:
            return
        result.record.leak_check = check
        if check.verdict == "leaked":
            rank = check.rank if isinstance(check.rank, int) else None
            result.fail(leak_headline(check), explanation(check.kept), outcome="leaked", rank=rank)
