"""The worker's part in `--traces`."""

import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from torchrig._probes.profiling import late_start, tracing
from torchrig._probes.seeds import Seeds
from torchrig._process.link import Link
from torchrig._pytest.child.catalogue import Catalogue
from torchrig._pytest.messages import Shipment, Traced
from torchrig._pytest.options import Settings
from torchrig._records.files import printable


def _chooses_a_device(item: pytest.Item) -> bool:
    code = getattr(getattr(item, "function", None), "__code__", None)
    return code is not None and late_start.last_choice(code) >= 0


class Traces:
    """A plugin. A worker that only repeats tests takes it out."""

    def __init__(self, link: Link, settings: Settings, catalogue: Catalogue, seeds: Seeds) -> None:
        self._link, self._seeds = link, seeds
        self._folder = Path(str(settings.traces))
        self._ships = settings.ray is not None
        self._catalogue = catalogue

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        address = self._catalogue.addresses[item]
        file = self._folder / tracing.file_name(self._seeds.of_rank(address.id), address.occurrence)
        troubles: list[str] = []
        written = Path(tempfile.mkdtemp(), file.name) if self._ships else file
        try:
            with tracing.quietly(written, troubles.append, waits=_chooses_a_device(item)):
                return (yield)
        finally:
            if self._ships:
                if not troubles:
                    self._link.post(Shipment("trace", file.name, written.read_bytes()))
                shutil.rmtree(written.parent)
            why_not = printable("".join(troubles))
            self._link.post(Traced(None if troubles else printable(str(file)), why_not))
