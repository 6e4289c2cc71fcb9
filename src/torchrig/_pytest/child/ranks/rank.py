"""One rank's default group, and keeping its repeats in step with the other ranks'."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep
from typing import Any, TypeVar

import pytest

from torchrig import _patches
from torchrig._probes import devices
from torchrig._probes.frames import module_of, stack_from
from torchrig._probes.imports import after_import
from torchrig._process.link import Link
from torchrig._pytest.child.ranks import recorder, store
from torchrig._pytest.compat import private
from torchrig._pytest.messages import Again, Identity
from torchrig._records.units import counted

if sys.platform == "linux":
    from torchrig._pytest.child.ranks.whereabouts import Watch
_Result = TypeVar("_Result")
_GLOO_AND_NCCL = "cpu:gloo,cuda:nccl"
_PYTESTS_REPR = "_pytest._io.saferepr"
_SECONDS_FOR_QUEUED_WORK = 1.0
_SECONDS_BETWEEN_POLLS = 0.01


def _backend(dist: Any, wanted: str, size: int) -> str:
    """Choose one, or skip if the one that is wanted cannot run here."""
    if not dist.is_available():
        pytest.skip("this torch is built without torch.distributed")
    gpus = len(devices.current.visible())
    if wanted == "auto":
        return _GLOO_AND_NCCL if gpus >= size and dist.is_nccl_available() else "gloo"
    for name in (part.rpartition(":")[2] for part in wanted.split(",")):
        if not dist.is_backend_available(name):
            pytest.skip(f"this torch has no {name} backend")
        if name == "mpi":
            pytest.skip("the mpi backend needs ranks that mpirun has started")
        if name == "nccl" and gpus < size:
            pytest.skip(f"nccl needs {counted(size, 'GPU')}, one for each rank; {gpus} visible")
    return wanted


def _queued_work_ends_soon() -> bool:
    latest = monotonic() + _SECONDS_FOR_QUEUED_WORK
    while recorder.may_have_queued_work():
        if monotonic() > latest:
            return False
        sleep(_SECONDS_BETWEEN_POLLS)
    return True


def _leave_device_values_unread() -> None:
    """pytest shows the tensors of a failure, and to read one is to wait for the device."""
    module = sys.modules["torch._tensor_str"]
    in_words = module._str

    def without_waiting(tensor: Any, *, tensor_contents: str | None = None) -> Any:
        callers = map(module_of, stack_from(sys._getframe()))
        if tensor.is_cuda and _PYTESTS_REPR in callers and recorder.may_have_queued_work():
            tensor_contents = "..."
        return in_words(tensor, tensor_contents=tensor_contents)

    _patches.TENSOR_TEXT.put(module, _str=without_waiting)


class Rank:
    """Gives each test of a rank its process group, and tells the controller where the rank is."""

    def __init__(self, link: Link, config: pytest.Config, identity: Identity) -> None:
        assert identity.rank is not None
        self._link = link
        (self._number, self._ranks) = identity.rank
        if not identity.settings.ranks:  # Or its conftests have had the store already.
            store.serve()
        if self._ranks.is_marked:
            private.share_basetemp(config)
        devices.current.comes_to_rest = _queued_work_ends_soon
        if devices.current.visible():
            after_import("torch", _leave_device_values_unread)
        self._watch = Watch(link) if sys.platform == "linux" else None

    def pytest_runtest_setup(self) -> None:
        """pytest calls this after it has read the skip markers, and before any fixture."""
        if self._ranks.backend is None:
            return
        dist = importlib.import_module("torch.distributed")
        backend = _backend(dist, self._ranks.backend, self._ranks.size)
        if not dist.is_initialized():
            if "nccl" in backend:
                sys.modules["torch"].cuda.set_device(self._number)
            dist.init_process_group(backend)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and call.excinfo.errisinstance(RuntimeError) and self._watch is not None:
            self._watch.tell_collectives(call.excinfo.traceback[-1].frame.raw)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if self._watch is not None:
            self._watch.unreported = partial(private.unreported_errors, item)

    def may_wait_for_devices(self, phase: str, *, has_raised: bool) -> bool:
        """Queued work may need a call that a later phase makes, or that a failure has skipped."""
        if phase == "teardown" and not has_raised:
            return True
        return not recorder.may_have_queued_work()

    def _any_wants_another(self, is_wanted: bool) -> bool:
        self._link.send(Again(is_wanted))
        return bool(self._link.receive().is_wanted)

    def in_step(self, repeat: Callable[[], _Result]) -> _Result:
        self._any_wants_another(True)
        return self._repeat(repeat)

    def _repeat(self, repeat: Callable[[], _Result]) -> _Result:
        dist = sys.modules.get("torch.distributed")
        if self._ranks.is_marked and self._ranks.backend is None and dist and dist.is_initialized():
            dist.destroy_process_group()  # The test makes its own.
        return repeat()

    def keep_company(self, repeat: Callable[[], object]) -> None:
        """Go on repeating a test for as long as another rank does."""
        while self._any_wants_another(False):
            self._repeat(repeat)
