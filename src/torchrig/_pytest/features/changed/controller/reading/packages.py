"""Digests of the installed packages: by their wheels' records, or else by their contents."""

import base64
import contextlib
import hashlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from torchrig._probes.installed import is_installed
from torchrig._pytest.features.changed.controller.reading.words import digest
from torchrig._pytest.features.changed.probes.packages import first_names, records_in
from torchrig._records.inputs import EXTENSIONS


def _editable_source(info: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        source = json.loads((info / "direct_url.json").read_bytes())
        if source["dir_info"]["editable"]:
            return unquote(urlsplit(source["url"]).path)
    return None


def _is_as_recorded(content: bytes, recorded: str) -> bool:
    found = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
    return recorded == f"sha256={found.decode()}"


def _content(path: Path) -> str:
    with contextlib.suppress(OSError):
        return str(path.stat().st_size) if path.suffix in EXTENSIONS else digest(path.read_bytes())
    return ""


class Packages:
    """Those on this process's import path."""

    def __init__(self, name_of: Callable[[str], str]) -> None:
        """`name_of` gives a path as the store has it."""
        self.records: dict[str, str] = {}
        """A digest for each distribution."""
        self.folders: list[str] = []
        self._owners: dict[str, list[tuple[Path, list[str]]]] = defaultdict(list)
        for folder in dict.fromkeys(map(os.path.abspath, map(str, sys.path))):
            records = records_in(folder)
            if records or is_installed(folder):
                self.folders.append(folder)
            for info, lines in records.items():
                self._add(info, lines, name_of)
            for info in Path(folder).glob("*.egg-info") if is_installed(folder) else ():
                self.records.setdefault(info.stem.partition("-")[0], digest(info.name))

    def _add(self, info: Path, lines: list[str], name_of: Callable[[str], str]) -> None:
        name = info.stem.partition("-")[0]
        source = _editable_source(info)
        if source is None:
            found = digest("\n".join([info.name, *sorted(lines)]))
        elif name == "torchrig":
            found = digest(info.name)
        else:  # Its code is followed as the project's.
            found = digest(name_of(source) + _content(info / "entry_points.txt"))
        self.records.setdefault(name, found)
        for top in first_names(lines):
            self._owners[str(info.parent / top)].append((info, lines if source is None else []))

    def digest(self, name: str) -> str:
        """Cover what the records do not: a file edited by hand, or a package that has no record."""
        paths = (
            Path(folder, name) for folder in ("", *self.folders) if folder or os.path.isabs(name)
        )
        path = next(filter(os.path.exists, paths), None)
        if path is None:
            return ""
        owners = self._owners.get(str(path))
        if owners:
            return digest(ascii([self._edited(name, *owner) for owner in owners]))
        files = [path] if path.is_file() else sorted(path.rglob("*"))
        code = [each for each in files if each.suffix in (".py", *EXTENSIONS)]
        return digest(ascii([(str(each.relative_to(path)), _content(each)) for each in code]))

    def _edited(self, name: str, info: Path, lines: list[str]) -> list[tuple[str, str]]:
        installed_at = (info / "RECORD").stat().st_mtime
        edited = []
        folder = f"{info.parent}{os.sep}"
        start = os.path.basename(name)
        for line in lines:
            file, _, rest = line.partition(",")
            if file.endswith(".py") and file.startswith(start):
                with contextlib.suppress(OSError):
                    if os.stat(folder + file).st_mtime > installed_at:
                        content = Path(folder + file).read_bytes()
                        if not _is_as_recorded(content, rest.partition(",")[0]):
                            edited.append((file, digest(content)))
        return edited
