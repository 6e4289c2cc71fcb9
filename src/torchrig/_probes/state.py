"""What one test can leave behind for the next: process-wide settings, and threads."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from functools import partial
from os import getcwd  # Bound now, since tests mock modules.
from time import monotonic
from typing import Any

from torchrig._probes.imports import after_import

_Readers = dict[str, Callable[[], object]]
_TIME_TO_FINISH = 0.1
_POOL = "concurrent.futures.thread"
# These libraries keep service threads for the life of a process, by design.
_SERVICES = ("torch.", "tqdm.", "multiprocessing.queues", "multiprocessing.resource_sharer")


def _torch_readers(torch: Any) -> _Readers:
    backends = torch.backends
    core = torch._C

    def default_device() -> str:
        # torch.get_default_device() makes a tensor there, which would initialise the device.
        context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        usual = str(core._get_default_device())
        if context is not None and str(context.device) == usual:
            return f"{usual}, set explicitly (None unsets it)"  # It still moves what it is given.
        return usual if context is None else str(context.device)

    def modes(kind: str) -> list[str]:
        at = vars(core)[f"_get_{kind}_stack_at"]
        count = vars(core)[f"_len_torch_{kind}_stack"]
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        return [type(mode).__name__ for mode in map(at, range(count())) if mode is not default]

    def current_cuda_device() -> int:
        return int(torch.cuda.current_device()) if torch.cuda.is_initialized() else 0

    readers: _Readers = {
        "default dtype": torch.get_default_dtype,
        "default device": default_device,
        "current CUDA device": current_cuda_device,
        "grad mode": torch.is_grad_enabled,
        "inference mode": torch.is_inference_mode_enabled,
        "anomaly detection": torch.is_anomaly_enabled,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
        "deterministic warn_only": torch.is_deterministic_algorithms_warn_only_enabled,
        "thread count": torch.get_num_threads,
        "function mode stack": partial(modes, "function"),
        "dispatch mode stack": partial(modes, "dispatch"),
        "cudnn.enabled": core._get_cudnn_enabled,
        "cudnn.benchmark": core._get_cudnn_benchmark,
        "cudnn.deterministic": core._get_cudnn_deterministic,
        "mkldnn.enabled": core._get_mkldnn_enabled,
        "flash attention": backends.cuda.flash_sdp_enabled,
        "memory-efficient attention": backends.cuda.mem_efficient_sdp_enabled,
        "cuDNN attention": backends.cuda.cudnn_sdp_enabled,
        "math attention": backends.cuda.math_sdp_enabled,
    }
    for device in ("cpu", "cuda"):
        readers[f"{device} autocast"] = partial(torch.is_autocast_enabled, device)
        readers[f"{device} autocast dtype"] = partial(torch.get_autocast_dtype, device)

    def precision(backend: str, operation: str) -> str:
        # The allow_tf32 getters raise once old and new setters are mixed; these never do.
        value: str = core._get_fp32_precision_getter(backend, operation)
        return "ieee" if value == "none" else value

    for name, backend, operation in (
        ("cuda.matmul", "cuda", "matmul"),
        ("cudnn.conv", "cuda", "conv"),
        ("cudnn.rnn", "cuda", "rnn"),
        ("mkldnn.matmul", "mkldnn", "matmul"),
    ):
        readers[f"{name} float32 precision (TF32)"] = partial(precision, backend, operation)
    if torch.distributed.is_available():
        readers["default process group"] = torch.distributed.is_initialized
    return readers


def _torch_writers(torch: Any) -> dict[str, Callable[[Any], object]]:
    """For the settings that a call can put back. A mode or a process group cannot be."""
    cuda = torch.backends.cuda
    core = torch._C

    def default_device(name: str) -> None:
        is_unset = name == str(core._get_default_device())
        torch.set_default_device(None if is_unset else name.partition(",")[0])

    def matmul(precision: str) -> None:  # The older setters, which also set the newer values.
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")

    return {
        "default dtype": torch.set_default_dtype,
        "default device": default_device,
        "current CUDA device": torch.cuda.set_device,
        "grad mode": core._set_grad_enabled,
        "anomaly detection": torch.set_anomaly_enabled,
        "deterministic algorithms": torch.use_deterministic_algorithms,
        "thread count": torch.set_num_threads,
        "cudnn.enabled": core._set_cudnn_enabled,
        "cudnn.benchmark": core._set_cudnn_benchmark,
        "cudnn.deterministic": core._set_cudnn_deterministic,
        "mkldnn.enabled": core._set_mkldnn_enabled,
        "flash attention": cuda.enable_flash_sdp,
        "memory-efficient attention": cuda.enable_mem_efficient_sdp,
        "cuDNN attention": cuda.enable_cudnn_sdp,
        "math attention": cuda.enable_math_sdp,
        "cuda.matmul float32 precision (TF32)": matmul,
        "cudnn.conv float32 precision (TF32)": lambda v: core._set_cudnn_allow_tf32(v == "tf32"),
    }


class TorchState:
    """Reads the settings; torch's join in when it is imported, with `on_torch` told first."""

    def __init__(self, on_torch: Callable[[dict[str, object]], object] | None = None) -> None:
        self._readers: _Readers = {"working directory": getcwd}
        self._on_torch = on_torch
        self._left_out: tuple[str, ...] = ()
        if on_torch is not None or "torch" in sys.modules:
            after_import("torch", self._add_torch)

    def _add_torch(self) -> None:
        readers = _torch_readers(sys.modules["torch"])
        self._readers |= readers
        if self._on_torch is not None:
            self._on_torch({name: value for name, value in self.read().items() if name in readers})

    def leave_out(self, *names: str) -> None:
        self._left_out = names

    def watch_descriptors(self, descriptors: list[int]) -> None:
        fstat = os.fstat

        def are_open() -> str:
            for descriptor in descriptors:
                fstat(descriptor)
            return "open"

        self._readers["pytest's file descriptors"] = are_open

    def restore(self, values: Mapping[str, object]) -> None:
        """Put back what can be. Read again to learn whether that was all."""
        writers: dict[str, Callable[[Any], object]] = {"working directory": os.chdir}
        if "default dtype" in self._readers:
            writers |= _torch_writers(sys.modules["torch"])
        for name, now in self.read().items():
            if name in writers and now != values[name]:
                with contextlib.suppress(Exception):
                    writers[name](values[name])

    def read(self) -> dict[str, object]:
        values = {}
        for name, reader in self._readers.items():
            try:
                if name not in self._left_out:
                    values[name] = reader()
            except Exception as error:
                values[name] = f"unreadable ({error})"
        return values


def _home_of(thread: threading.Thread) -> str:
    """Return the module of what it runs."""
    function = getattr(thread, "_target", None)
    return str(getattr(function, "__module__", None) or type(thread).__module__)


def is_a_librarys(thread: threading.Thread) -> bool:
    """Say whether it is a helper of torch's or another library's, which runs no user's code."""
    is_native = type(thread).__name__ == "_DummyThread"  # Such as autograd's device threads.
    return is_native or _home_of(thread).startswith(_SERVICES)


def is_service(thread: threading.Thread) -> bool:
    if _home_of(thread) == _POOL:
        frame = sys._current_frames().get(thread.ident or 0)
        return frame is None or frame.f_code.co_name == "_worker"  # An idle pool does no harm.
    return is_a_librarys(thread)


def stray_threads(known: Collection[threading.Thread]) -> list[threading.Thread]:
    """Return the threads beyond `known`, but for any that were just about to end."""
    new = [each for each in threading.enumerate() if each not in known and not is_service(each)]
    if not new:
        return new
    deadline = monotonic() + _TIME_TO_FINISH
    for thread in new:
        if thread.is_alive():
            thread.join(max(0, deadline - monotonic()))
    return [thread for thread in new if thread.is_alive() and not is_service(thread)]


def _is_a_pools(thread: threading.Thread) -> bool:
    """These end only when Python's exit tells them to, and their futures keep their exceptions."""
    function = getattr(thread, "_target", None) or type(thread)
    module = str(getattr(function, "__module__", ""))
    return module.startswith("concurrent.futures.") or "loky" in module


def await_threads(known: Collection[threading.Thread], seconds: float) -> list[threading.Thread]:
    """Wait for the new threads that Python would wait for at its exit. Return those that go on."""
    awaited = [
        thread
        for thread in threading.enumerate()
        if not (thread in known or thread.daemon or is_service(thread))
        if not _is_a_pools(thread)
    ]
    deadline = monotonic() + seconds
    for thread in awaited:
        thread.join(max(0, deadline - monotonic()))
    return [thread for thread in awaited if thread.is_alive()]
