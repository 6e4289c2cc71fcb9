"""Reading a Chrome trace, as PyTorch and torchrig write them and as people keep them."""

import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from torchrig._records.files import UnreadableError
from torchrig._records.reading import is_cut_short, refuse_newer
from torchrig._records.units import format_size

LARGEST_TRACE = 4 * 10**9
VERSION = 1
MEMORY = "[memory]"
CHILDREN = "[child processes]"
THREADS = "[other threads]"
NO_MEMORY = "[OutOfMemory]"
SIGNAL = "[signal]"
LINE = "[line]"
KINDS = "[kinds]"
NO_LINES = "[no lines]"
MODULE = "module"
DEVICE_TYPES = {"cpu": 0, "cuda": 1, "hip": 6, "xla": 9, "xpu": 12, "mps": 13, "privateuseone": 20}
_TOO_LARGE = f"holds more than the limit of {format_size(LARGEST_TRACE)}"
_GZIP = b"\x1f\x8b"
_NAME_WITH_QUOTES = re.compile(rb'("name": ")([^"\n]*"(?!,\s*")[^\n]*?)(",\s*"pid")')
_CHUNK = 1 << 22
_LIKELY_RATIO = 100


class NotATraceError(UnreadableError):
    """The file may yet be a run's record."""


class Args(msgspec.Struct, gc=False):
    sequence: int = field(default=-1, name="Sequence number")
    backend: str | None = field(default=None, name="Backend")
    bytes: int = field(default=0, name="Bytes")
    address: int = field(default=0, name="Addr")
    total: int = field(default=0, name="Total Allocated")
    reserved: int = field(default=0, name="Total Reserved")
    device_type: int = field(default=0, name="Device Type")
    device_id: int = field(default=-1, name="Device Id")
    root: str | None = field(default=None, name="Root module")
    children_ms: int = field(default=0, name="CPU milliseconds")
    line: str | None = field(default=None, name="Line")
    blocks: tuple[tuple[int, str, str | None], ...] = field(default=(), name="Blocks")
    """Each one's address and kind, and the module that it belongs to."""
    sizes: tuple[int, ...] = field(default=(), name="Sizes")
    """The bytes of each of `blocks`."""
    threads: tuple[str, ...] = field(default=(), name="Threads")
    signal: str = field(default="", name="Signal")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: Args | None = None


class _Trace(msgspec.Struct):
    events: list[Event] | None = field(default=None, name="traceEvents")
    version: int = field(default=VERSION, name="torchrigVersion")


def _drain(stream: BufferedIOBase, path: Path, most_kept: int) -> bytearray | None:
    """Read to the end. Past `most_kept`, only count: what is to be refused need not be held."""
    data = bytearray()
    size = 0
    while chunk := stream.read(_CHUNK):
        size = size + len(chunk)
        if size > LARGEST_TRACE:
            raise UnreadableError(f"{path} {_TOO_LARGE}")
        if size <= most_kept:
            data += chunk
    return data if size <= most_kept else None


def _contents(path: Path) -> bytes | bytearray:
    with path.open("rb") as file:
        size = path.stat().st_size
        if size > LARGEST_TRACE:
            raise UnreadableError(f"{path} {_TOO_LARGE}")
        if not file.peek(2).startswith(_GZIP):
            return file.read() if size else _drain(file, path, LARGEST_TRACE) or b""
        data = _drain(gzip.GzipFile(fileobj=file), path, _LIKELY_RATIO * size or LARGEST_TRACE)
        if data is None:
            file.seek(0)
            data = _drain(gzip.GzipFile(fileobj=file), path, LARGEST_TRACE)
        return data or b""


def _mend_names(data: bytes | bytearray) -> bytes:
    """The profiler writes quotation marks in a name as they are, which is not JSON."""

    def escaped(found: re.Match[bytes]) -> bytes:
        return found[1] + re.sub(rb'(?<!\\)"', rb'\\"', found[2]) + found[3]

    return _NAME_WITH_QUOTES.sub(escaped, data)


def decode(data: Any, kind: Any = list[Event]) -> Any:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.DecodeError:
        return msgspec.json.decode(_mend_names(data), type=kind, strict=False)


def read(path: Path, warn: Callable[[str], object]) -> list[Event]:
    try:
        data = _contents(path)
        encoding = json.detect_encoding(bytes(data[:4]))
        if encoding != "utf-8":
            data = data.decode(encoding).encode()
    except EOFError:
        raise UnreadableError(f"{path} is cut short: its gzip stream has no end") from None
    except (OSError, zlib.error) as error:
        raise UnreadableError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeError as error:
        raise NotATraceError(f"{path} is not JSON in UTF-8: {error}") from None
    is_array = re.match(rb"\s*\[", data) is not None
    if is_array and (open_end := re.search(rb"\}(,?\s*)\Z", data[-1000:])):
        # The format lets a writer that was stopped leave this out.
        warn(f"{path} has no closing bracket, and may be cut short")
        data = data[: len(data) - len(open_end[1])] + b"]"
    try:
        trace = decode(data, _Trace | list[Event])
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        if not is_array and b'"traceEvents"' not in data:
            raise NotATraceError(f"{path} is not a trace: {error}") from None
        if isinstance(error, msgspec.ValidationError):
            raise UnreadableError(f"{path} is not a PyTorch trace: {error}") from None
        if is_cut_short(_mend_names(data)):
            raise UnreadableError(f"{path} is a trace that is cut short") from None
        raise UnreadableError(f"{path} is not valid JSON: {error}") from None
    if isinstance(trace, _Trace):
        refuse_newer(trace.version, "torchrig's traces", path)
    events: list[Event] | None = trace.events if isinstance(trace, _Trace) else trace
    if events is None:
        raise NotATraceError(f"{path} is not a trace: it has no traceEvents")
    if not any(event.ph for event in events):
        raise UnreadableError(f"{path} holds no trace events")
    return events


def looks_like_one(path: Path) -> bool:
    """Judge by its first lines, as is enough before replacing it."""
    with (
        contextlib.suppress(OSError, EOFError, zlib.error),
        (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file,
    ):
        return re.search(rb'"(traceEvents|torchrigVersion|ph)"\s*:', file.read(1 << 20)) is not None
    return False
