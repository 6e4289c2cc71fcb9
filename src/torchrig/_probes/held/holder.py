"""A fork server's part: importing ahead what its runs have imported, as they did."""

import contextlib
import gc
import os
import pkgutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from torchrig._probes import machine
from torchrig._probes.held import modules, variables
from torchrig._probes.held.events import StaleError
from torchrig._probes.held.learning import Conditions, Import, Lessons, Log
from torchrig._probes.held.modules import Holdings
from torchrig._probes.held.recording import NOT_INSTALLED, Recorder
from torchrig._probes.held.revealing import Revealer
from torchrig._probes.held.stamps import Stamps
from torchrig._probes.installed import loaded_files

Refusals = dict[str, str]
"""The modules that are not to be held, with their submodules, and why."""
MOST_FRESH_STARTS = 20
_MOST_REFUSALS_IN_A_PACKAGE = 3
_REWRITING = "torchrig._pytest.compat.private:rewriting_plugins"
"""By name, since pytest is among what is imported ahead and hidden."""


@contextlib.contextmanager
def _under(conditions: Conditions) -> Iterator[None]:
    usual = dict(os.environb), os.getcwd(), list(sys.path), dict(machine.defaulted)
    names = variables.THREAD_VARIABLES.values()
    defaults = {name: value for name, value in conditions.defaults.items() if name in names}
    try:
        _adopt(conditions.variables, conditions.folder, conditions.search_path, defaults)
        yield
    finally:
        _adopt(*usual)


def _adopt(
    values: dict[bytes, bytes], folder: str, search_path: list[str], defaults: dict[str, str]
) -> None:
    os.environb.clear()
    os.environb.update(values)
    os.environ.update(defaults)
    machine.defaulted.clear()
    machine.defaulted.update(defaults)
    sys.path[:] = search_path
    os.chdir(folder)


def with_refusal(refusals: Refusals, names: Sequence[str], why: str) -> Refusals:
    """Add modules of which each imports the next, and the last cannot be held for this reason."""
    added = dict.fromkeys(names[:-1], f"it imports {names[-1]}") | {names[-1]: why}
    counts = Counter(name.partition(".")[0] for name in refusals)
    for name, reason in list(added.items()):
        package = name.partition(".")[0]
        # Each refusal costs a fresh start, and a large package could need hundreds.
        if counts[package] >= _MOST_REFUSALS_IN_A_PACKAGE and package != "torch":
            added[package] = reason
    return refusals | added


def for_a_successor(refusals: Refusals, error: StaleError, *, is_repeated: bool) -> Refusals:
    """Return what the next server must not hold, after a run has found this one stale.

    It `is_repeated` if the last was stale for the same module, and nothing has changed since.
    """
    if error.module and (error.is_lasting or is_repeated):
        return with_refusal(refusals, [error.module], error.reason)
    return refusals


class Holder:
    """Make it in a process that has imported nothing of the project's."""

    def __init__(
        self,
        refusals: Refusals,
        start_again: Callable[[Refusals, list[Import]], NoReturn],
        started_ns: int,
    ) -> None:
        """`start_again` replaces this process, once an import has spoilt it."""
        self.refusals = refusals
        self._start_again = start_again
        self._imports: dict[str, Import] = {}
        self._unread: set[tuple[tuple[str, ...], str]] = set()
        self._stamps = Stamps()
        self.holdings = Holdings()
        self._recorder = Recorder(self.holdings, self._stamps, self._refuse)
        self.own_files = loaded_files()
        for file in (*self.own_files, *variables.mapped_libraries()):
            self._stamps.add_read_file(file, started_ns)
        self._stamp_installed(modules.installed_search_path(), started_ns)
        for why in refusals.values():
            if why.startswith(NOT_INSTALLED):  # Once it has gone, its importers can be held.
                self._stamps.add_presence(why.removeprefix(NOT_INSTALLED))

    def _stamp_installed(self, folders: Iterable[str], since_ns: int) -> None:
        for folder in folders:
            self._stamps.add_folder(folder)
            with contextlib.suppress(OSError):
                for name in os.listdir(folder):
                    if name.endswith(".pth"):
                        self._stamps.add_read_file(os.path.join(folder, name), since_ns)

    def first_change(self) -> str | None:
        """Say which file is not as it was when it was imported or read, if any."""
        return self._stamps.first_change()

    def revealer(self, log: Log, on_stale: Callable[[StaleError], NoReturn]) -> Revealer:
        return Revealer(self.holdings, log, self._unread, on_stale)

    def _is_refused(self, name: str) -> bool:
        while name:
            if name in self.refusals:
                return True
            name = name.rpartition(".")[0]
        return False

    def _refuse(self, names: list[str], why: str) -> NoReturn:
        self._start_again(with_refusal(self.refusals, names, why), list(self._imports.values()))

    def _is_new(self, name: str) -> bool:
        is_known = name in self.holdings.by_name or name in self.holdings.visible
        return not (is_known or name in self._recorder.attempted or self._is_refused(name))

    def learn(self, lessons: Lessons) -> None:
        self._unread |= lessons.unread
        for each in lessons.imports:
            self._imports.setdefault(each.name, each)

    def has_work(self) -> bool:
        return any(map(self._is_new, self._imports))

    def catch_up(self) -> None:
        """Import all that has been learnt of. This may take as long as the suite's imports do."""
        self.holdings.show()
        gc.disable()
        with self._recorder.recording(self._is_refused), contextlib.ExitStack() as rewriting:
            plugins = None
            for each in list(self._imports.values()):
                if not self._is_new(each.name):
                    continue
                with contextlib.suppress(FileNotFoundError), _under(each.conditions):
                    self._stamp_installed(modules.installed_search_path(), time.time_ns())
                    if each.is_rewritten and plugins is None:
                        plugins = self._begin_rewriting(rewriting)
                    # Any other that pytest rewrites is a test, wherever it is installed.
                    if not each.is_rewritten or each.name.partition(".")[0] in (plugins or ()):
                        self._recorder.import_ahead(each.name)
                self._recorder.attempted.add(each.name)
        self.holdings.hide()
        self._stamps.forget_spent_temporaries()
        self._forget_the_project()
        gc.enable()

    def _begin_rewriting(self, stack: contextlib.ExitStack) -> Any:
        """Return the names of the plugins' packages."""
        self._recorder.import_ahead(_REWRITING.partition(":")[0])
        return stack.enter_context(pkgutil.resolve_name(_REWRITING)())

    def _forget_the_project(self) -> None:
        for folder in list(sys.path_importer_cache):
            if not modules.is_holdable(os.path.join(folder, "")):
                del sys.path_importer_cache[folder]
