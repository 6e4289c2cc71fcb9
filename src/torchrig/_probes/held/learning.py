"""Which installed modules runs have had to import for themselves, and under what conditions."""

import contextlib
import io
import marshal
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchrig._probes import machine
from torchrig._probes.held import variables


class Conditions(NamedTuple):
    variables: dict[bytes, bytes]
    folder: str
    search_path: list[str]
    defaults: dict[str, str]
    """Those that torchrig had given to variables by its process's last import."""


class Import(NamedTuple):
    name: str
    is_rewritten: bool
    conditions: Conditions


class Log:
    """A file that all the processes of a run add to."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._latest: object = None

    def _add(self, *fields: Any) -> None:
        with contextlib.suppress(OSError, ValueError):  # A test may have closed it.
            os.write(self._descriptor, marshal.dumps((os.getpid(), *fields)))

    def add_import(self, name: str, *, is_rewritten: bool, runs_tests: bool) -> None:
        with contextlib.suppress(OSError):  # The working folder is gone.
            path = [each for each in sys.path if type(each) is str]
            conditions = variables.snapshot(), os.getcwd(), path, dict(machine.defaulted)
            if self._latest != (os.getpid(), conditions):
                self._latest = os.getpid(), conditions
                self._add("conditions", *conditions)
            self._add("import", name, is_rewritten, runs_tests)

    def add_unread(self, libraries: tuple[str, ...], name: str) -> None:
        """Note that some libraries have been searched for a variable's name, in vain."""
        self._add("unread", libraries, name)


def _entries(descriptor: int) -> Iterator[Any]:
    data = io.BytesIO(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    with contextlib.suppress(EOFError, ValueError, TypeError):
        while True:
            yield marshal.load(data)


class Lessons(NamedTuple):
    imports: list[Import]
    unread: set[tuple[tuple[str, ...], str]]


def read(descriptor: int) -> Lessons:
    """The imports of a process that runs tests come first, since its conditions matter most."""
    conditions: dict[int, Conditions] = {}
    defaults: dict[int, dict[str, str]] = {}
    imports: list[tuple[bool, Import]] = []
    unread = set()
    for pid, kind, *fields in _entries(descriptor):
        if kind == "conditions":
            # A default is given after its module was looked for, and before the next one is.
            own = defaults.setdefault(pid, {})
            own |= {name: value for name, value in fields[-1].items() if name not in own}
            conditions[pid] = Conditions(*fields)._replace(defaults=own)
        elif kind == "import":
            name, is_rewritten, runs_tests = fields
            imports.append((not runs_tests, Import(name, is_rewritten, conditions[pid])))
        else:
            unread.add((fields[0], fields[1]))
    imports.sort(key=lambda each: each[0])
    return Lessons([each for _, each in imports], unread)
