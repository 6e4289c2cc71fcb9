"""The controller's part in `--traces`."""

from collections.abc import Sequence
from pathlib import Path

from torchrig._pytest.features.traces import TRACES
from torchrig._pytest.features.traces.findings import SHIPMENT, Traced
from torchrig._pytest.hooks import ControllerPart
from torchrig._pytest.messages import Shipment
from torchrig._records.files import replace_file
from torchrig._schedule.findings import Finding, all_of


class TraceFiles(ControllerPart):
    """Names each test's trace in the record, and writes those that come from other machines."""

    def rig_credit(self, index: int, findings: Sequence[Finding]) -> None:
        record = self.context.record.tests[index]
        for traced in all_of(Traced, findings):
            record.trace = traced.file
            record.why_no_trace = traced.why_not

    def rig_shipment(self, shipment: Shipment, their_root: str) -> None:
        if shipment.kind == SHIPMENT:
            folder = str(self.context.settings[TRACES])
            replace_file(Path(folder, shipment.name), shipment.data)
