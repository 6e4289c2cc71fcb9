"""The process that imports one benchmark file, steps through its cases, and forks for each."""

import importlib
import importlib.machinery
import importlib.util
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from types import ModuleType

from torchrig._baseline import imports
from torchrig._bench import api, cases
from torchrig._bench.adapters import operator_cases, pytest_source
from torchrig._bench.cases import Case, Test
from torchrig._bench.child import sanitizing, timing
from torchrig._bench.child.worker import Worker
from torchrig._bench.messages import BenchFile, Order
from torchrig._bench.plan import BadInputError, Selection
from torchrig._probes.imports import after_import, before_import
from torchrig._probes.leaks import census
from torchrig._probes.seeds import Seeds
from torchrig._process import tree
from torchrig._process.fork.preload import TorchImport, rare_collections
from torchrig._process.interpreter import be_fork_server
from torchrig._process.link import Link
from torchrig._records.bench import CaseInfo
from torchrig._records.paths import relative

_MOST_TO_SURVEY = 100_000
_MOST_TO_PASS_OVER = 10_000


class _OperatorBenchmark(ModuleType):
    """Loads the real thing, and so torch, only for a file that uses it."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        return getattr(importlib.import_module("torchrig._bench.adapters.operator_benchmark"), name)


def _blame(error: BaseException, path: Path) -> BadInputError:
    """Name the file's own last line in the traceback."""
    if isinstance(error, BadInputError):
        return error
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno or 1 for frame in frames if frame.filename == str(path)]
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines.append(error.lineno or 1)
    where = cases.place(str(path), lines[-1] if lines else 1)
    blamed = BadInputError(f"{where}: {type(error).__name__}: {error}")
    if isinstance(error, ImportError):
        blamed.importers = tuple(frame.filename for frame in frames if frame.filename != str(path))
    return blamed


class _File:
    """The imported file, and the case that it has got to."""

    def __init__(self, file: BenchFile) -> None:
        self.path = path = Path(file.path)
        self.method = method = file.method
        self._selection = file.selection
        self.seeds = Seeds(0)  # So that every process makes the same cases and inputs.
        if method.check:
            after_import("torch", census.cpu_counter)
        if method.threads:
            after_import("torch", lambda: sys.modules["torch"].set_num_threads(method.threads))
        self._tests: Callable[[Selection], Iterable[Test]] = lambda _: ()
        with rare_collections(), self.seeds.importing(relative(path)):
            self._import(file.code)
        self._declared = [each for each in api.REGISTERED if each.file == str(path)]
        self.upcoming = self._cases()
        self.current: Case | Test | None = None
        self.passed_over: dict[cases.Key, Case | Test] = {}

    def _import(self, code: imports.CodePaths) -> None:
        packages = list(
            itertools.takewhile(lambda each: (each / "__init__.py").exists(), self.path.parents)
        )
        # As with `python FILE` and with `python -m PACKAGE.FILE`, from any folder above it.
        folders = [Path.cwd(), *self.path.parents[: len(packages) + 1][::-1]]
        if self.method.sanitize:
            sanitizing.start()
        code.install(self.path, folders if packages else folders[::-1])
        if pytest_source.is_for_pytest(self.path):
            from torchrig._bench.adapters.pytest_cases import Session

            self._tests = Session(self.path, self.method, imports.come_first).cases
            return
        sys.modules["operator_benchmark"] = _OperatorBenchmark("operator_benchmark")
        name = ".".join([*(each.name for each in reversed(packages)), self.path.stem])
        name = f"{name}_benchmarks" if name in sys.modules else name
        loader = importlib.machinery.SourceFileLoader(name, str(self.path))
        spec = importlib.util.spec_from_file_location(name, self.path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.argv = [str(self.path)]
        loader.exec_module(module)

    def _cases(self) -> Iterator[Case | Test]:
        for declared in self._declared:
            yield from cases.expand(declared, self._selection)
        yield from operator_cases.expand(self._selection)
        yield from self._tests(self._selection)

    def survey(self) -> int | None:
        """Count the cases and look for faults in them, if that uses nothing up."""
        sources = [each.rows for each in self._declared]
        sources += [each.configs for each in operator_cases.REGISTERED]  # type: ignore[misc]
        sizes = [each.__len__() for each in sources if isinstance(each, Sized)]
        if len(sizes) < len(sources) or sum(sizes) > _MOST_TO_SURVEY:
            return None
        seen: dict[object, str] = {}
        for case in self._cases():
            key = cases.key(case.info)
            if key in seen:
                raise cases.duplicate(case.info, seen[key])
            seen[key] = case.info.location
        return len(seen)


_file: _File


def advance(count: int) -> list[CaseInfo] | BadInputError:
    """Go `count` cases on. Forks made from now on have the last of them."""
    infos = []
    try:
        passed_over = (_file.passed_over.pop(key) for key in list(_file.passed_over))
        for case in itertools.islice(itertools.chain(passed_over, _file.upcoming), count):
            _file.current = case
            infos.append(case.info)
    except (Exception, SystemExit) as error:
        return _blame(error, _file.path)
    return infos


def seek(key: cases.Key, keeping: bool) -> bool | BadInputError:
    """Go to a case if the file makes it, perhaps `keeping` those before it for later."""
    waiting = _file.passed_over
    try:
        while key not in waiting and len(waiting) < _MOST_TO_PASS_OVER:
            case = next(_file.upcoming, None)
            if case is None:
                break
            if keeping or cases.key(case.info) == key:
                waiting[cases.key(case.info)] = case
    except (Exception, SystemExit) as error:
        return _blame(error, _file.path)
    _file.current = waiting.pop(key, None)
    return _file.current is not None


def load(file: BenchFile) -> None:
    global _file
    _file = _File(file)
    file.code.reclaim_caches()


def collect(file: BenchFile, survey: bool, link: Link) -> None:
    timing.shift_heap()
    try:
        load(file)
        count = _file.survey() if survey else None
    except (Exception, SystemExit) as error:
        link.send(_blame(error, Path(file.path)))
        return
    link.send(count)
    if not tree.LINUX or not hasattr(os, "fork"):
        while True:
            link.send(link.receive().function())
    be_fork_server(link)


def try_current(order: Order, link: Link) -> None:
    assert _file.current is not None
    link.send(Worker(_file.current, order, _file.method, _file.seeds, link).run())


def try_afresh(file: BenchFile, key: cases.Key, order: Order, confirms: bool, link: Link) -> None:
    """Where the collector cannot be forked, import the file again and go to the same case."""
    load(file)
    _file.current = next(case for case in _file.upcoming if cases.key(case.info) == key)
    if confirms:
        link.send(None)
    try_current(order, link)


def report_torch_import(file: BenchFile, link: Link) -> None:
    """Load a file as far as its `import torch`, and say how it would have gone on."""

    def report() -> None:
        link.send(TorchImport.now())
        os._exit(0)

    before_import("torch", report)
    load(file)
