"""A watch's fork server, which holds installed packages as a warm server does.

It leaves word for the watch in a folder, since the process that has it may be about to end.
"""

import marshal
import os
import pkgutil
import signal
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from torchrig._probes.held import learning
from torchrig._probes.held.events import StaleError
from torchrig._probes.held.holder import Holder, Refusals
from torchrig._process.leaving import shelter
from torchrig._process.link import Link
from torchrig._process.warm import current

_holders: list[Holder] = []


class Folder:
    def __init__(self, path: Path) -> None:
        self.imports = path / "imports"
        self.refusals = path / "refusals"
        self.stale = path / "stale"


def take(file: Path) -> Any:
    """Return the word that has been left in a file, if any, and remove it."""
    if not file.exists():
        return None
    word = marshal.loads(file.read_bytes())
    file.unlink()
    return word


def _leave_word(file: Path, word: Any) -> None:
    own = file.with_suffix(f".{os.getpid()}")
    own.write_bytes(marshal.dumps(word))
    own.replace(file)


def _give_up(folder: Folder, refusals: Refusals, imports: object) -> NoReturn:
    _leave_word(folder.refusals, refusals)
    os._exit(0)


def begin(folder: Folder, refusals: Refusals, started_ns: int) -> None:
    _holders.append(Holder(refusals, partial(_give_up, folder), started_ns))


def catch_up(folder: Folder) -> None:
    """Import what the runs so far have had to."""
    (holder,) = _holders
    with folder.imports.open("rb") as log:
        holder.learn(learning.read(log.fileno()))
    if holder.has_work():
        holder.catch_up()


def first_change() -> str | None:
    return _holders[0].first_change()


def _end_as_stale(folder: Folder, controller: int, error: StaleError) -> NoReturn:
    _leave_word(folder.stale, error.fields())
    os.kill(controller, signal.SIGKILL)
    os._exit(1)


def run(folder: Folder, function: str, arguments: tuple[object, ...], link: Link) -> None:
    """Be one run's controller. Where there is no fork, it has nothing held."""
    for holder in _holders:
        log = shelter(os.open(folder.imports, os.O_WRONLY | os.O_APPEND))
        revealer = holder.revealer(learning.Log(log), partial(_end_as_stale, folder, os.getpid()))
        current.revealers.append(revealer)
        revealer.install()
    pkgutil.resolve_name(function)(*arguments, link)
