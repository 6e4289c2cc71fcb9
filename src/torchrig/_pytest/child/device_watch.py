"""The worker's part in sharing devices: what each test took, and whether it picked its own."""

import os
from collections.abc import Mapping
from typing import Any

import pytest

from torchrig._probes import devices
from torchrig._pytest.child.identity_watch import IdentityWatch
from torchrig._pytest.messages import Identity
from torchrig._records.devices import Room, Usage, Use, tells_of_crowding
from torchrig._records.units import counted, format_size

_SHARE_LEFT_CACHED = 0.01


def why_skipped(marked: dict[str, Any], visible: int, rooms: Mapping[str, Room]) -> str | None:
    count = marked.get("gpus", 0)
    if count > visible:
        return f"needs {counted(count, 'GPU')}; {visible} visible"
    size = marked.get("gpu_memory")
    if size:
        needs = f"needs {format_size(size)} of GPU memory"
        if not visible:
            return f"{needs}; no GPU is visible"
        if rooms and size > (largest := max(room.total for room in rooms.values())):
            return f"{needs}; the largest GPU has {format_size(largest)}"
    return None


class DeviceWatch:
    """Measures each test's use of the devices. It is installed only where there are any."""

    def __init__(self, config: Any, identity: Identity) -> None:
        self._unspread = identity.unspread
        self._rooms = identity.rooms
        self._names: list[str] = []
        self._failed_allocations = 0
        self._picks = self._is_misplaced = self._has_raised = self._has_run_out = False
        watch = IdentityWatch(self._on_pick, self._on_pick)
        config.workerinput = watch.watched(config.workerinput, frozenset())

    def _on_pick(self) -> None:
        self._picks = True
        if self._unspread and devices.current.has_started():
            self._is_misplaced = True
        elif order := self._unspread:
            self._unspread = []
            os.environ[devices.current.variable] = ",".join(order)

    def _name(self, index: int) -> str:
        self._names = self._names or devices.current.visible()
        return self._names[index] if index < len(self._names) else str(index)

    def bare(self, index: int) -> int:
        """What the driver would count outside the allocator, with nothing but a new context."""
        room = self._rooms.get(self._name(index))
        if room is None:
            return 0
        return room.context + (room.others if devices.current.own_bytes(index) is None else 0)

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if fixturedef.argname == "worker_id":
            self._on_pick()

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        for index in devices.current.used():  # Before a teardown can put the variable back.
            self._name(index)
        if call.excinfo is not None:
            self._has_raised = True
            self._has_run_out |= devices.may_come_of_sharing(call.excinfo.value)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A child that has run out may leave only its output, and a status to be checked."""
        if report.failed:
            self._has_run_out |= tells_of_crowding(report.capstderr)

    def finish(self, *, is_checked: bool) -> Usage:
        """Give back a large cache, which would count as the next test's and crowd out others."""
        device = devices.current
        indices = devices.current.used()
        peaks = [device.reserved(i, "peak") if device.peak(i) else 0 for i in indices]
        sizes = list(map(device.taken_and_total, indices))
        cached = (device.reserved(index) - device.allocated(index) for index in indices)
        if any(c > _SHARE_LEFT_CACHED * total for c, (_, total) in zip(cached, sizes, strict=True)):
            device.empty_cache()
            sizes = list(map(device.taken_and_total, indices))
        uses = {
            self._name(index): Use(peak, device.reserved(index), *size)
            for index, peak, size in zip(indices, peaks, sizes, strict=True)
        }
        before = self._failed_allocations
        self._failed_allocations = sum(map(device.failed_allocations, indices))
        ran_out = self._has_run_out or (self._has_raised and self._failed_allocations > before)
        size = max(peaks, default=0) if not indices or device.has_statistics() else None
        if self._has_run_out:
            size = max((total for _, total in sizes), default=None)
        counts_others = is_checked and any(device.own_bytes(i) is None for i in indices)
        usage = Usage(uses, size, ran_out, self._picks, self._is_misplaced, counts_others)
        self._picks = self._is_misplaced = self._has_raised = self._has_run_out = False
        return usage
