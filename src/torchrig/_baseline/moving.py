"""Turning paths in the working tree into the same paths in a copy of another commit."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from torchrig._baseline.working_tree import WorkingTree

_REST_OF_A_PATH = r"[^:,;'\"\n]*"
_START_OF_A_PATH = r"(?<!\w)[A-Za-z]:[\\/]" if os.name == "nt" else r"(?<![\w.~/-])/(?!/)"


class Mover:
    """What belongs to no commit stays where it is, such as a venv or a folder of ignored data."""

    def __init__(self, tree: WorkingTree, copy: Path, replaced: Mapping[Path, Path] = {}) -> None:
        """`replaced` gives the baseline's own for some files outside the tree."""
        self._tree = tree
        self._copy = copy
        self._replaced = replaced
        start = rf"{re.escape(str(tree.root))}|{_START_OF_A_PATH}"
        self._absolute_path = re.compile(f"(?:{start}){_REST_OF_A_PATH}")

    def _place_in_tree(self, text: str) -> Path | None:
        for path in (Path(os.path.normpath(text)), Path(os.path.realpath(text))):
            if path.is_relative_to(self._tree.root) and not path.is_relative_to(self._copy):
                return path.relative_to(self._tree.root)
        return None

    def _path(self, text: str, *, keeps_new_files: bool) -> str:
        replacement = self._replaced.get(Path(os.path.realpath(text)))
        if replacement is not None:
            return str(replacement)
        place = self._place_in_tree(text)
        if place is None:
            return text
        tree = self._tree
        name = place.as_posix()
        is_new = (name in tree.files or name in tree.folders) and not keeps_new_files
        is_in_copy = os.path.lexists(self._copy / place)
        if tree.root / place in tree.install_folders or not (is_new or is_in_copy):
            return text
        ending = text[-1] if text.endswith(("/", os.sep)) else ""
        return f"{self._copy / place}{ending}"

    def text(self, text: str, *, keeps_new_files: bool = False) -> str:
        """Move each path in it. That of a file which the copy lacks moves too, unless told."""
        pieces = []
        position = 0
        while found := self._absolute_path.search(text, position):
            path = self._longest_path(found[0])
            moved = self._path(path, keeps_new_files=keeps_new_files)
            pieces += [text[position : found.start()], moved]
            position = found.start() + len(path)
        return "".join([*pieces, text[position:]])

    def _longest_path(self, text: str) -> str:
        """A space may be part of a name, or may end the path."""
        least = len(root) if text.startswith(root := str(self._tree.root)) else 1
        ends = [found.start() for found in re.finditer(r"\s|$", text) if found.start() >= least]
        existing = (text[:end] for end in reversed(ends) if os.path.lexists(text[:end]))
        return next(existing, text[: ends[0]])

    def variables(self, env: Mapping[str, str], *, keeps_new_files: bool = False) -> dict[str, str]:
        """Return those that change."""
        moved = {name: self.text(env[name], keeps_new_files=keeps_new_files) for name in env}
        return {name: value for name, value in moved.items() if value != env[name]}

    def folder(self, folder: Path) -> Path:
        """Return the copy's own for a working folder, which is made if need be."""
        place = self._place_in_tree(str(folder))
        if place is None:
            return folder
        (self._copy / place).mkdir(parents=True, exist_ok=True)
        return self._copy / place
