"""Telling the changes that a test has undone from those that it has left."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchrig._pytest.features.changed.probes.calls import address_of
from torchrig._pytest.features.changed.probes.fingerprints import fingerprint
from torchrig._records.inputs import A_VARIABLE, Slot


@dataclass
class _Entry:
    """How one name stood before its first change."""

    values: Mapping[str, Any]
    name: str
    address: int | None
    """Of its value. With none, it had no value."""
    number: int | None
    """The value's fingerprint, if that was known."""
    has_changed_inside: bool = False
    slots: set[Slot] = field(default_factory=set)

    def is_undone(self) -> bool:
        if self.name not in self.values:
            return self.address is None
        value = self.values[self.name]
        if self.number is not None:
            return fingerprint(value).number == self.number
        return address_of(value) == self.address and not self.has_changed_inside


class Journal:
    """The changes of one test, which may be seen as a fixture makes them, and again as it ends."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], _Entry] = {}
        self._variables: dict[str, str | None] = {}
        self._first_values: dict[str, str | None] = {}
        """For each variable that any test has set, what it was before."""

    def note(
        self,
        values: Mapping[str, Any],
        name: str,
        before: tuple[int | None, int | None],
        slots: Iterable[Slot],
        *,
        is_inside: bool,
    ) -> None:
        """Note that a name has changed, given its value's earlier address and fingerprint."""
        key = address_of(values), name
        entry = self._entries.setdefault(key, _Entry(values, name, *before))
        entry.has_changed_inside |= is_inside
        entry.slots.update(slots)

    def note_variable(self, name: str) -> None:
        """Call this before one of the environment's is set."""
        before = os.environ.get(name)
        self._variables.setdefault(name, before)
        self._first_values.setdefault(name, before)

    def forget(self) -> None:
        """Take things as they now are for how they should be."""
        self._entries.clear()
        self._variables.clear()

    def take_undone(self) -> set[Slot]:
        """Return the slots that are again as they were, and begin afresh."""
        undone: set[Slot] = set()
        lasting: set[Slot] = set()
        for entry in self._entries.values():
            if entry.is_undone():
                undone |= entry.slots
            else:
                lasting |= entry.slots
        for name, before in self._variables.items():
            # To set what an earlier test had left is a change too, since that test may go.
            if os.environ.get(name) == before == self._first_values[name]:
                undone.add(Slot("", A_VARIABLE + name))
        self.forget()
        return undone - lasting
