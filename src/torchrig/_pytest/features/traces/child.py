"""The worker's part in `--traces`."""

import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from torchrig._probes.profiling import late_start, tracing
from torchrig._pytest.features.traces import TRACES
from torchrig._pytest.features.traces.findings import SHIPMENT, Traced
from torchrig._pytest.hooks import ChildPart
from torchrig._pytest.messages import Confirm, Shipment
from torchrig._records.files import printable
from torchrig._schedule.events import Run


def _chooses_a_device(item: pytest.Item) -> bool:
    function = getattr(item, "function", None)
    code = getattr(function, "__code__", None)
    return code is not None and late_start.last_choice(code) >= 0


class Tracer(ChildPart):
    """Records each test's call, unless its worker has been given a rerun."""

    def rig_before_tests(self) -> None:
        self.context.config.pluginmanager.register(self)

    def rig_before_test(self, item: pytest.Item, order: Run | Confirm) -> None:
        manager = self.context.config.pluginmanager
        if order.unseen and manager.is_registered(self):
            manager.unregister(self)

    def _file_for(self, item: pytest.Item) -> Path:
        address = self.context.catalogue.addresses[item]
        name = tracing.file_name(self.context.seeds.of_rank(address.id), address.occurrence)
        return Path(str(self.context.settings[TRACES]), name)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        link = self.context.link
        file = self._file_for(item)
        is_remote = self.context.settings.ray is not None
        written = Path(tempfile.mkdtemp(), file.name) if is_remote else file
        troubles: list[str] = []
        try:
            with tracing.quietly(written, troubles.append, waits=_chooses_a_device(item)):
                return (yield)
        finally:
            if troubles:
                link.post(Traced(None, printable("".join(troubles))))
            else:
                if is_remote:
                    link.post(Shipment(SHIPMENT, file.name, written.read_bytes()))
                link.post(Traced(printable(str(file))))
            if is_remote:
                shutil.rmtree(written.parent)
