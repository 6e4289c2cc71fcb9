"""What a baseline must not touch, and hearing whether it has."""

import contextlib
import glob
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torchrig._baseline import told_opens
from torchrig._probes.file_stamps import changed_ns
from torchrig._probes.installed import short_path
from torchrig._probes.opens import CannotWatchError, OpenWatch


@dataclass
class OffLimits:
    """Today's version, as far as it differs from one baseline's."""

    files: set[Path] = field(default_factory=set)
    """Those with other contents there, in the working tree or in an installed copy."""
    new: set[Path] = field(default_factory=set)
    """The files that the baseline lacks, and the folders whose listings differ."""
    built: dict[Path, str] = field(default_factory=dict)
    """What was built from today's sources, and its name in a message."""
    is_stray: Callable[[Path], bool] | None = None
    """Says whether some other library could have been built from them."""
    why_not_built_here: str = ""
    shortfall: str = ""
    """What it is known to lack of its commit, or to share with today's version."""

    def paths(self) -> set[Path]:
        return {*self.files, *self.new, *self.built}

    def foreign_build(self, touched: Iterable[Path]) -> str:
        """Say which of today's builds is among these paths, if any is."""
        for path in sorted(touched):
            if path in self.built or (self.is_stray is not None and self.is_stray(path)):
                name = self.built.get(path, short_path(str(path)))
                return f"it needs its own build of {name}, {self.why_not_built_here}"
        return ""

    def breach(self, touched: Iterable[Path]) -> str:
        """Say how the baseline has used today's version, if these paths show that it has."""
        touched = set(touched)
        why = self.foreign_build(touched)
        if why:
            return why
        for path in sorted(touched & (self.files | self.new), key=lambda p: (p.is_dir(), p)):
            deed = "listed" if path.is_dir() else "opened"
            return f"it {deed} today's {short_path(str(path))}, and not its own"
        return self.shortfall


def _with_bytecode(paths: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield each file that stands for one of these: an import need not open the source."""
    for path in paths:
        yield path, path
        if path.suffix == ".py":
            folder = Path(importlib.util.cache_from_source(str(path))).parent
            yield from ((each, path) for each in folder.glob(f"{glob.escape(path.stem)}.*.pyc"))


def _identity_of_bytecode(module: Path) -> int:
    with contextlib.suppress(OSError):
        return changed_ns(os.stat(importlib.util.cache_from_source(str(module))))
    return 0


class Witness:
    """Hears which of some paths are opened. Nothing of today's may run while it listens."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = set(paths)
        self.heard: set[Path] = set()
        self._why_unwatched = ""
        self._lasting: set[Path] = set()
        self._watch: OpenWatch | told_opens.ToldOpens = OpenWatch(())
        self._bytecode: list[int] | None = None
        self.look_again()

    def look_again(self) -> None:
        """Watch the bytecode too that today's version has written meanwhile."""
        modules = sorted(path for path in self.paths if path.suffix == ".py")
        bytecode = list(map(_identity_of_bytecode, modules))
        if bytecode == self._bytecode:
            return
        self._bytecode, self._meanings = bytecode, dict(_with_bytecode(self.paths))
        self._watch.close()
        watch = OpenWatch if told_opens.folder() is None else told_opens.ToldOpens
        try:
            self._watch = watch(self._meanings)
        except CannotWatchError as error:
            self._why_unwatched = str(error)

    @property
    def why_deaf(self) -> str:
        """Say why it may have missed an opening, if it may."""
        why = self._why_unwatched
        return why and f"nothing proves that it kept to its own files, since {why}"

    def begin(self) -> None:
        """Forget what others have opened since it last listened."""
        self._watch.take()

    def end(self, *, is_lasting: bool = False) -> None:
        """What a fork server opens `is_lasting`, since it counts for each of its forks."""
        opened = {self._meanings[path] for path in self._watch.take()}
        self.heard |= opened
        self._why_unwatched = self._why_unwatched or self._watch.why_partial
        if is_lasting:
            self._lasting |= opened

    def forget(self) -> None:
        """Drop all that it has heard, but for what lasts."""
        self.heard = set(self._lasting)

    def close(self) -> None:
        self.end()
        self._watch.close()
