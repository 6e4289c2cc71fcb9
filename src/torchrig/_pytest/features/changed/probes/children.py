"""The log in which a test's forks and interpreters write each input as they meet it."""

import ast
import contextlib
import os
import sys
import tempfile
from collections import Counter, defaultdict
from types import CodeType

from torchrig._probes import start_up
from torchrig._probes.appending import append
from torchrig._pytest.features.changed.probes import hooks
from torchrig._pytest.features.changed.probes.callers import is_own
from torchrig._pytest.features.changed.probes.calls import Calls, follow_calls, functions_in
from torchrig._pytest.features.changed.probes.reads import LOG_VARIABLE
from torchrig._records.inputs import Input, Kind, is_ambient

_STARTED = "started"
_LAUNCHED = "launched"
_UNFOLLOWED = Input(Kind.UNSEEN, "it starts a Python that could not be followed")


class Writer:
    """A listener. It keeps nothing back, since a child may end without warning."""

    def __init__(self, path: str, calls: Calls) -> None:
        self._path = path
        self._calls = calls
        self._seen: set[object] = set()
        calls.report_at_once(self._ran)

    def _write(self, *fields: object) -> None:
        with contextlib.suppress(OSError):
            append(self._path, f"{(os.getpid(), *fields)!a}\n".encode())

    def _ran(self, code: CodeType) -> None:
        if is_own(code.co_filename) and code.co_name != "<module>":
            self.read(Input(Kind.FUNCTION, code.co_filename, code.co_firstlineno), by_project=True)

    def read(self, what: Input, *, by_project: bool) -> None:
        if what in self._seen or what.name in self._seen:
            return
        if by_project or not (what.kind is Kind.VARIABLE and is_ambient(what.name)):
            self._seen.add(what)
            name = os.path.abspath(what.name) if isinstance(what.within, int) else what.name
            self._write(what.kind.value, name, what.within)

    def opened(self, path: str, *, replaces: bool) -> None:
        if replaces:
            self._seen.add(path)

    def made_folder(self, path: str) -> None:
        """What it goes on to list there is heard of by itself."""

    def set_variable(self, name: str) -> None:
        """That ends with this process."""

    def begin_import(self, code: CodeType) -> None:
        self.read(Input(Kind.IMPORTS, os.path.abspath(code.co_filename)), by_project=True)
        for each in functions_in(code):
            self._calls.watch(each)

    def started_python(self) -> None:
        self._write(_LAUNCHED)

    def has_started(self) -> None:
        self._write(_STARTED)


def record_here() -> None:
    hooks.listen(writer := Writer(os.environ[LOG_VARIABLE], follow_calls()))
    if not any("multiprocessing." in word for word in sys.orig_argv):  # Its launch is not counted.
        writer.has_started()


class Log:
    """The worker's end."""

    def __init__(self, folder: str) -> None:
        descriptor, self.path = tempfile.mkstemp(dir=folder)
        os.close(descriptor)
        self._read_so_far = 0
        self._by_process: dict[int, set[Input]] = defaultdict(set)
        self._counts: Counter[str] = Counter()
        os.environ[LOG_VARIABLE] = self.path
        os.environ.update(start_up.reaching_children(os.environ))

    def launched(self) -> None:
        self._counts[_LAUNCHED] += 1

    def _new_lines(self) -> list[bytes]:
        """The file is opened each time, since a test may close descriptors or count them."""
        if os.path.getsize(self.path) == self._read_so_far:
            return []
        with open(self.path, "rb") as file:
            file.seek(self._read_so_far)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_so_far += sum(map(len, lines))
        return lines

    def take(self) -> set[Input]:
        inputs = set()
        for line in self._new_lines():
            process, word, *rest = ast.literal_eval(line.decode())
            if rest:
                inputs.add(what := Input(Kind(word), *rest))
                self._by_process[process].add(what)
            else:
                self._counts[word] += 1
        if self._counts[_LAUNCHED] > self._counts[_STARTED]:
            inputs.add(_UNFOLLOWED)
        self._counts.clear()
        return inputs

    def of_the_living(self) -> set[Input]:
        """Return all that the children that are still there have told. Each tells a thing once."""
        import psutil  # Not in each child, which imports this file as it starts.

        for process in [each for each in self._by_process if not psutil.pid_exists(each)]:
            del self._by_process[process]
        return set().union(*self._by_process.values())
