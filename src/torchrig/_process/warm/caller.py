"""What a process inherits from its caller: the client describes it, and a warm run takes it on."""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`.
import os
import resource
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_READ_AT_START = (b"PYTHON", b"LD_", b"LC_", b"LANG", b"GLIBC_", b"MALLOC_", b"TZ", b"COVERAGE_")
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
_CGROUP_LIMITS = ("memory.max", "memory.high", "cpu.max", "pids.max")
_STREAMS = ("stdin", "stdout", "stderr")


def _text_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode()
    except OSError:
        return ""


def _cgroup() -> object:
    """Return the limits of this process's cgroup, since each terminal may have its own group."""
    membership = _text_of("/proc/self/cgroup").strip()
    if not membership.startswith("0::"):
        return membership
    limits = []
    group = membership.removeprefix("0::")
    while group.strip("/"):
        values = (_text_of(f"/sys/fs/cgroup{group}/{name}") for name in _CGROUP_LIMITS)
        limits += [value for value in values if value and not value.startswith("max")]
        group = os.path.dirname(group)
    return limits


def fixed_at_start() -> dict[str, object]:
    """Return, by name, what a fork cannot take on. The server must have been started with it."""
    variables = os.environb.items()
    return {
        "Python's options": (tuple(sys.flags), list(sys.warnoptions), dict(sys._xoptions)),
        "the set of usable cores": sorted(os.sched_getaffinity(0)),
        "the priority": os.nice(0),
        "the user's groups": (os.getegid(), os.getgroups()),
        "a hard limit": [resource.getrlimit(kind)[1] for kind in _LIMITS],
        "the stack's limit": resource.getrlimit(resource.RLIMIT_STACK),
        "the cgroup": _cgroup(),
        **{f"${os.fsdecode(k)}": value for k, value in variables if k.startswith(_READ_AT_START)},
    }


def inherited_descriptors() -> list[int]:
    """List the standard ones that are open, and any other that a shell has passed on."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if os.get_inheritable(descriptor) or descriptor <= 2:
                found.append(descriptor)
        except OSError:  # The listing's own.
            continue
    return found


def describe() -> "dict[str, Any]":
    umask = os.umask(0o077)
    os.umask(umask)
    signals = range(1, _signal.NSIG)
    streams = (getattr(sys, f"__{name}__") for name in _STREAMS)
    return {
        "variables": dict(os.environb),
        "folder": os.getcwd(),
        "path": [each for each in sys.path if isinstance(each, str)],
        "argv": list(sys.argv),
        "orig_argv": list(sys.orig_argv),
        "umask": umask,
        "limits": [(kind, resource.getrlimit(kind)) for kind in _LIMITS],
        "ignored": [each for each in signals if _signal.getsignal(each) == _signal.SIG_IGN],
        "blocked": sorted(_signal.pthread_sigmask(_signal.SIG_BLOCK, ())),
        "streams": [
            (each.encoding, each.errors, each.line_buffering, each.write_through)
            for each in streams
        ],
    }


def _open_streams(settings: "list[Any]") -> None:
    """The server's own objects have taken these descriptors for files that can seek."""
    for descriptor, (encoding, errors, by_line, is_unbuffered) in enumerate(settings):
        name = _STREAMS[descriptor]
        mode = "w" if descriptor else "r"
        stream = open(descriptor, mode, -1, encoding, errors, "\n", closefd=False)  # noqa: SIM115
        stream.reconfigure(line_buffering=by_line or is_unbuffered)  # type: ignore[attr-defined]
        stream.buffer.raw.name = f"<{name}>"  # type: ignore[attr-defined]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def take_on(caller: "dict[str, Any]", descriptors: dict[int, int]) -> None:
    """Become as the client is. `descriptors` has its own numbers, each with a copy far above."""
    for number, copy in descriptors.items():
        os.dup2(copy, number)
        os.close(copy)
    _open_streams(caller["streams"])
    os.chdir(caller["folder"])
    os.environb.clear()
    os.environb.update(caller["variables"])
    os.umask(caller["umask"])
    for kind, limits in caller["limits"]:
        resource.setrlimit(kind, limits)
    sys.path[:] = caller["path"]
    sys.argv = caller["argv"]
    sys.orig_argv[:] = caller["orig_argv"]
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        usual = _signal.default_int_handler if number == _signal.SIGINT else _signal.SIG_DFL
        _signal.signal(number, _signal.SIG_IGN if number in caller["ignored"] else usual)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, caller["blocked"])
