"""Naming the native frames that a process wrote as it ended, and putting them in their place."""

import contextlib
import os
import re
import struct
import subprocess
from collections import defaultdict
from time import monotonic
from typing import NamedTuple

_WRITTEN = re.compile(r"<native (own|other)>\n(.*?)</native>\n", re.DOTALL)
_FRAME = re.compile(r"^([0-9a-f]+) (\S+) (.+)$", re.MULTILINE)
_PYTHONS = re.compile(r"/lib-dynload/|/libffi[.-][^/]*$|/native/(__pycache__/)?guards-\w+\.so$")
_SYSTEMS = re.compile(r"(^|/)(libc|libpthread|libgomp|libiomp5|ld-linux|linux-vdso)[.-][^/]*$")
_TORCHS_OR_SYSTEMS = re.compile(r"/torch/include/|\b(libtorch|libc10|libc\.|libgomp|libstdc)")
_ANSWER = re.compile(r"^(.*)\n(.*):(\d+|\?).*$", re.MULTILINE)
_TITLES = {
    "own": "Native frames (most recent call first):",
    "other": "Native frames of another thread that was running:",
}
_MOST_SECONDS = 3.0
_MOST_LINES = 24
_LONGEST_NAME = 160
_ELF_HEADER = struct.Struct("=40xQ10xHH")
_TYPE_OF_SECTION = struct.Struct("=4xI")
_SYMBOL_TABLE = 2


class _Frame(NamedTuple):
    offset: str
    symbol: str
    """The exported one that it lies in, or a dash."""
    library: str


_named: dict[_Frame, list[str]] = {}
"""A kernel that crashes one test may crash hundreds."""


def _has_all_its_symbols(library: str) -> bool:
    """In a stripped library, addr2line would name the nearest exported function."""
    with contextlib.suppress(OSError, struct.error), open(library, "rb") as file:
        start, size, count = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
        table = os.pread(file.fileno(), size * count, start)
        types = (_TYPE_OF_SECTION.unpack_from(table, size * n)[0] for n in range(count))
        return _SYMBOL_TABLE in types
    return False


def _unnamed(frame: _Frame) -> str:
    name = os.path.basename(frame.library)
    return f"{name}+0x{frame.offset}" if frame.symbol == "-" else f"{frame.symbol} ({name})"


def _look_up(library: str, frames: list[_Frame], seconds: float) -> None:
    """Give each frame a line for each function that has been inlined there, and for its own."""
    command = ["addr2line", "-aCfi", "-e", library, *(each.offset for each in frames)]
    env = {"PATH": os.environ.get("PATH", os.defpath)}  # It must not ask a server for symbols.
    try:
        done = subprocess.run(command, env=env, capture_output=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired):
        return
    answers = re.split(r"(?m)^0x[0-9a-f]+\n", done.stdout.decode(errors="replace"))[1:]
    is_whole = _has_all_its_symbols(library)
    for frame, answer in zip(frames, answers, strict=False):
        _named[frame] = []
        for function, file, line in _ANSWER.findall(answer):
            has_line = line not in ("?", "0")
            if function != "??" and (has_line or is_whole or frame.symbol != "-"):
                name = (
                    function if len(function) <= _LONGEST_NAME else function[:_LONGEST_NAME] + "..."
                )
                place = f" at {file}:{line}" if has_line else ""
                _named[frame].append(f"{name}{place} ({os.path.basename(library)})")


def _section(whose: str, written: str, deadline: float) -> str:
    """Return nothing for a thread that was only in Python or the C library, as when it sleeps."""
    every = map(_Frame._make, _FRAME.findall(written))
    frames = [each for each in every if not _PYTHONS.search(each.library)]
    telling = [each for each in frames if not _SYSTEMS.search(each.library)]
    if not telling:
        return ""
    by_library = defaultdict(list)
    for frame in dict.fromkeys(telling):
        if frame not in _named:
            by_library[frame.library].append(frame)
    for library, unknown in by_library.items():
        _look_up(library, unknown, max(0, deadline - monotonic()))
    lines = [line for each in frames for line in _named.get(each) or [_unnamed(each)]]
    own = [number for number, line in enumerate(lines) if not _TORCHS_OR_SYSTEMS.search(line)]
    if own:  # What lies between an extension and Python is torch's dispatcher.
        del lines[own[-1] + 1 :]
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines[half:-half] = [f"[{len(lines) - _MOST_LINES} more]"]
    return "\n  ".join([_TITLES[whose], *lines]) + "\n\n"


def without(stacks: str) -> str:
    return _WRITTEN.sub("", stacks)


def named(stacks: str) -> str:
    """Return the stacks with their native frames above the Python frames of the same thread."""
    deadline = monotonic() + _MOST_SECONDS
    written = dict.fromkeys(_WRITTEN.findall(stacks))
    sections = "".join(_section(whose, frames, deadline) for whose, frames in written)
    pythons = without(stacks)
    heading = re.search("(?m)^Current thread 0x", pythons) or re.search("(?m)^Thread 0x", pythons)
    start = heading.start() if heading else len(pythons)
    return pythons[:start] + sections + pythons[start:]
