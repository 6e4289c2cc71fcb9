"""The log in which a test's forks and interpreters write each input as they meet it."""

import ast
import contextlib
import os
import sys
import tempfile
from types import CodeType

from torchrig._probes import start_up
from torchrig._probes.inputs.hooks import Hooks
from torchrig._records.inputs import AMBIENT, Input, Kind

_VARIABLE = "TORCHRIG_INPUTS_LOG"
_STARTED, _LAUNCHED = "started", "launched"


class Writer:
    """A listener. It keeps nothing back, since a child may end without warning."""

    def __init__(self, path: str) -> None:
        self._path, self._seen = path, set[object]()

    def _write(self, *fields: object) -> None:
        with contextlib.suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            os.write(descriptor, f"{fields!a}\n".encode())
            os.close(descriptor)

    def ran(self, code: CodeType) -> None:
        self.read(Input(Kind.FUNCTION, code.co_filename, code.co_firstlineno), by_project=True)

    def read(self, what: Input, *, by_project: bool) -> None:
        is_ambient = what.kind is Kind.VARIABLE and what.name.startswith(AMBIENT)
        if (
            (by_project or not is_ambient)
            and what not in self._seen
            and what.name not in self._seen
        ):
            self._seen.add(what)
            name = os.path.abspath(what.name) if isinstance(what.within, int) else what.name
            self._write(what.kind.value, name, what.within)

    def wrote(self, path: str) -> None:
        self._seen.add(path)

    def begin_import(self, file: str) -> None:
        self.read(Input(Kind.MODULE, os.path.abspath(file)), by_project=True)

    def end_import(self, file: str) -> None:
        """All of a child's imports are the test's."""

    def used_a_compiler(self) -> None:
        """What it reads is heard of by itself."""

    def started_python(self) -> None:
        self._write(_LAUNCHED)

    def has_started(self) -> None:
        self._write(_STARTED)


def record_here() -> None:
    Hooks(writer := Writer(os.environ[_VARIABLE]))
    if not any("multiprocessing." in word for word in sys.orig_argv):  # Its launch is not heard.
        writer.has_started()


class Log:
    """The worker's end."""

    def __init__(self, folder: str | None) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="inputs-", dir=folder)  # noqa: SIM115
        self.path = os.environ[_VARIABLE] = self._file.name
        os.environ.update(start_up.reaching_children(os.environ))

    def take(self) -> tuple[set[Input], int]:
        """Return the new inputs, and how many more interpreters have started than were launched."""
        lines = [
            ast.literal_eval(line.decode())
            for line in self._file.readlines()
            if line.endswith(b"\n")
        ]
        inputs = {Input(Kind(line[0]), *line[1:]) for line in lines if line[1:]}
        return inputs, lines.count((_STARTED,)) - lines.count((_LAUNCHED,))
