"""Whether this process is safe to fork, and making it safe and cheap."""

import contextlib
import ctypes
import functools
import os
import re
import socket
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from torchrig._probes import devices, libraries, machine, native_threads

_OPENMP_RUNTIMES = ("libgomp", "libomp", "libiomp")
_OMP_PAUSE_SOFT = 1
_MADV_COLLAPSE = 25
_HEAP_REGION = re.compile(
    rb"^(?P<start>\w+)-(?P<end>\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?\n"
    rb"(?:.*\n)*?Rss: *(?P<resident>\d+)",
    re.MULTILINE,
)
_suspects: dict[int, tuple[os.stat_result, str]] = {}


@functools.lru_cache(maxsize=1)
def openmp_runtimes(modules_loaded: int) -> list[ctypes.CDLL]:
    # Wheels bundle their own copies under altered names, so a process may hold several.
    mapped = {line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_bytes().splitlines()}
    runtimes = []
    for path in map(os.fsdecode, mapped):
        if os.path.basename(path).startswith(_OPENMP_RUNTIMES):
            with contextlib.suppress(OSError):
                runtimes.append(libraries.if_loaded(path))
    return runtimes


def prepare_to_fork() -> None:
    """Disband OpenMP's threads, which a fork would otherwise wait for at its first parallel op."""
    for runtime in openmp_runtimes(len(sys.modules)):
        with contextlib.suppress(AttributeError):
            runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


@contextlib.contextmanager
def keeping_thread_count() -> Iterator[None]:
    """Fork inside this. LLVM's OpenMP, which conda's torch has, starts afresh in a fork."""
    count = getattr(torch := sys.modules.get("torch"), "get_num_threads", int)
    before = count()
    yield
    if torch and count() != before:
        torch.set_num_threads(before)


def open_streams() -> dict[int, str]:
    """Describe the descriptors that forks would read from each other: sockets and input files."""
    import fcntl

    streams = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if stat.S_ISSOCK(mode):
                streams[descriptor] = "a socket"
            elif stat.S_ISREG(mode) and readable and descriptor > 2:
                streams[descriptor] = os.readlink(f"/proc/self/fd/{descriptor}")
    return streams


def _own_child() -> str | None:
    """Name a child of this process. To a fork it would seem to have ended, with status 0."""
    # Forks are meant to share multiprocessing's tracker, which they reach by its pipe.
    trackers = sys.modules.get("multiprocessing.resource_tracker")
    tracker = getattr(getattr(trackers, "_resource_tracker", None), "_pid", None)
    for pid in machine.children(os.getpid()):
        if pid != tracker:
            with contextlib.suppress(OSError):
                return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return None


def _unstarted_process() -> str | None:
    """multiprocessing lets only the process that made one start it."""
    module = sys.modules.get("multiprocessing.process")
    for process in list(getattr(module, "_dangling", ())):
        if not process._closed and process.pid is None:
            return f"process {process.name!r} was prepared"
    return None


def hazard_of_suite() -> str | None:
    """Say what a fork would lose of a process that has imported a suite and has no forks yet."""
    reason = hazard()
    if reason is None and (child := _own_child()) is not None:
        return f"process {child!r} was started"
    return reason or _unstarted_process()


def hazard() -> str | None:
    """Stop what can start again by itself, and say what else a fork would visibly lose."""
    if devices.current.has_started():
        return "CUDA was initialised"
    for thread in threading.enumerate():
        if type(thread).__module__ == "tqdm._monitor":
            thread.exit()  # type: ignore[attr-defined]  # The next progress bar starts another.
        elif thread is not threading.main_thread():
            return f"thread {thread.name!r} was started"
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_bytes().startswith(b"PTThreadPool"):
                return "torch's inter-op threads were started"
    if native_threads.others():
        prepare_to_fork()
    return native_threads.hazard()


def suspect(streams: dict[int, str]) -> None:
    """Have the throwaway fork look whether forks keep these. A fork handler may well close them."""
    _suspects.update({number: (os.fstat(number), name) for number, name in streams.items()})


def _peer_of(descriptor: int) -> str:
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        peer = copy.getpeername()
        if isinstance(peer, tuple):
            return f" to {peer[0]} port {peer[1]}"
    return ""


def try_as_fork() -> str | None:
    """In a throwaway fork, try what forking breaks. This may hang, so keep a deadline."""
    for descriptor, (status, name) in _suspects.items():
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                name += _peer_of(descriptor)
                return f"{name} was opened during collection, and forks would share it"
    kind = devices.spoiled_by_fork()
    if kind:
        return f"{kind} was initialised"
    torch = sys.modules.get("torch")
    if torch:
        try:
            torch.set_num_threads(max(2, torch.get_num_threads()))
            with torch.inference_mode(False), torch.enable_grad():
                torch.ones(1 << 17, device="cpu", requires_grad=True).sum().backward()
        except Exception as error:
            return f"a throwaway fork failed: {str(error).strip().splitlines()[0]}"
    return None


def use_huge_pages() -> None:
    """Move this process's heap to huge pages, where Linux 6.1 or later allows it.

    A fork then copies, and its exit undoes, one page-table entry where there were 512.
    """
    libc = ctypes.CDLL(None)
    for region in _HEAP_REGION.finditer(Path("/proc/self/smaps").read_bytes()):
        start = int(region["start"], 16)
        end = int(region["end"], 16)
        if int(region["resident"]) * 1024 * 2 >= end - start:  # Filling holes costs memory.
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
