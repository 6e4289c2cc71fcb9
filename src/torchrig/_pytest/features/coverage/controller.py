"""Counting the coverage that was lost with workers, and gathering that of other machines."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from torchrig._pytest.compat import covering
from torchrig._pytest.features.coverage import SHIPMENT
from torchrig._pytest.hooks import ControllerPart
from torchrig._pytest.messages import Shipment


class CoverageGatherer(ControllerPart):
    """Keeps the controller's own coverage whole, or says by how many tests it is not."""

    def rig_worker_ended(self, unsaved_tests: int) -> None:
        if unsaved_tests and covering.is_measured(self.context.config):
            self.context.record.coverage_lost += unsaved_tests

    def rig_leave_node(self, node: Any) -> None:
        """Take the files that the tests' subprocesses have left there."""
        if covering.engine(self.context.config):
            for name, data in node.files(".coverage.*").items():
                self.rig_shipment(Shipment(SHIPMENT, name, data), node.root)

    def rig_shipment(self, shipment: Shipment, their_root: str) -> None:
        """Add a worker's dump or, if the shipment has a name, a whole file."""
        if shipment.kind != SHIPMENT:
            return
        import coverage

        our_root = self.context.machines.hub.project.root

        def on_this_machine(path: str) -> str:
            if path.startswith(their_root):
                return str(our_root + path.removeprefix(their_root))
            return path

        # A file may be half written, by a process that was killed.
        unreadable = coverage.exceptions.DataError
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(unreadable):
            file = Path(folder, "data")
            theirs = coverage.CoverageData(str(file))
            if shipment.name:
                file.write_bytes(shipment.data)
                theirs.read()
            else:
                theirs.loads(shipment.data)
            ours = covering.engine(self.context.config).cov._data
            ours.update(theirs, map_path=on_this_machine)
