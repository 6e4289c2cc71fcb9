"""What some code could see, judged by its words. See `reading/words.py`."""

import functools
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import contains
from typing import NamedTuple

from torchrig._pytest.features.changed.controller.reading import words
from torchrig._pytest.features.changed.controller.reading.files import Files
from torchrig._records.inputs import ANYTHING, WRITES, Kind, Slot
from torchrig._records.store import Group

OWN = slice(0, 1)
RAN = slice(0, 2)
"""Of a test's groups, the first is its own function, and the second all else that it ran or read.

The others are the files around its own, what every test depends on, and its modules' imports.
"""
_SHORTEST_FRAGMENT = 3


class _Words(NamedTuple):
    """Those of one group."""

    words: frozenset[str]
    modules: frozenset[str]
    reflecting: frozenset[str]
    """The files whose code reaches things by names that it works out."""
    listing_their_own: frozenset[str]


class Sight:
    """The words of some code, and the modules that it has imported."""

    def __init__(
        self, code: Sequence[_Words], around: Sequence[_Words], more: Iterable[str]
    ) -> None:
        self._code = code
        self._more = frozenset(more)
        self._words = [self._more, *(each.words for each in code)]
        self._modules = [each.modules for each in (*code, *around)]
        self._reflecting = frozenset[str]().union(*(each.reflecting for each in code))
        self._is_searching = self.has(words.LOOKS_UP) or self.has(words.LISTS)

    def has(self, word: str) -> bool:
        return any(map(contains, self._words, repeat(word)))

    def imports(self, file: str) -> bool:
        return any(map(contains, self._modules, repeat(file)))

    def modules(self) -> frozenset[str]:
        return frozenset[str]().union(*self._modules)

    def sees(self, slot: Slot, *, or_writes: bool = False) -> bool:
        """Say whether it could notice a change that it has not brought about for itself."""
        if slot.through and (slot.through in self._more or self.imports(slot.through)):
            return False
        if slot.name == ANYTHING.name:
            return True
        if slot.file and not self.imports(slot.file):
            return False
        if self.has(slot.name) or slot.file in self._reflecting:
            return True
        if or_writes and self.has(WRITES + slot.name):
            return True
        return self._is_searching and bool(slot.owner) and self.has(slot.owner)

    def among(self, slots: Iterable[Slot]) -> list[Slot]:
        return list(filter(self.sees, slots))

    def lists(self, file: str) -> bool:
        """Say whether it may go through all the names of a module."""
        return self.has(words.LISTS) or any(file in each.listing_their_own for each in self._code)

    def could_spell(self, name: str) -> bool:
        """Say whether it has a piece of this name, such as `visit_`, to join to another."""
        pieces = name.split("_")
        starts = ("_".join(pieces[:n]) + "_" for n in range(1, len(pieces)))
        ends = ("_" + "_".join(pieces[n:]) for n in range(1, len(pieces)))
        return any(self.has(each) for each in (*starts, *ends) if len(each) >= _SHORTEST_FRAGMENT)

    def could_ask_for(self, variable: str) -> bool:
        """Settings libraries find a variable by a field's name in any case, after some prefix."""
        spellings = (str.upper, str.lower, str)

        def has_somehow(word: str) -> bool:
            return any(self.has(spell(word)) for spell in spellings)

        pieces = variable.partition("__")[0].split("_")
        cuts = [("_".join(pieces[:n]) + "_", "_".join(pieces[n:])) for n in range(1, len(pieces))]
        return has_somehow("_".join(pieces)) or any(all(map(has_somehow, cut)) for cut in cuts)


class Sights:
    """It reads the words from the files as they are now."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._of_group = functools.cache(self._read)
        self._split = functools.cache(str.split)

    def _read(self, group: Group) -> _Words:
        found: set[str] = set()
        modules: set[str] = set()
        reflecting: set[str] = set()
        listing: set[str] = set()
        for (kind, file, within), _ in group:
            if kind not in (Kind.FUNCTION, Kind.MODULE):
                continue
            outline = self._files.outline(file)
            if outline is None:
                continue
            if kind is Kind.MODULE:
                modules.add(file)
            part = outline if kind is Kind.MODULE else outline.functions.get(str(within))
            text = "" if part is None else part.words
            found.update(self._split(text))
            if words.REFLECTS in text:
                reflecting.add(file)
            if words.LISTS_ITS_OWN in text:
                listing.add(file)
                if any(each.endswith("*") for each in outline.imports):
                    found.add(words.LISTS)
        return _Words(
            frozenset(found), frozenset(modules), frozenset(reflecting), frozenset(listing)
        )

    def of_all(self, groups: Sequence[Group], more: Iterable[str] = ()) -> Sight:
        """Return that of a test, with all that ran as its modules were imported."""
        return Sight(list(map(self._of_group, groups)), [], more)

    def of_test(self, groups: Sequence[Group], more: Iterable[str] = ()) -> Sight:
        """Return that of what ran during a test."""
        read = list(map(self._of_group, groups))
        return Sight(read[RAN], read[RAN.stop :], more)
