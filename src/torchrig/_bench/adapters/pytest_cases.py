"""The cases of a pytest-benchmark file: a pytest session that collects once, and runs one test."""

import contextlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import pytest
from _pytest.config import _prepareconfig
from _pytest.runner import runtestprotocol

from torchrig import _patches
from torchrig._bench.adapters.benchmark_fixture import BenchmarkFixture
from torchrig._bench.cases import Measure, Test, place, spell
from torchrig._bench.plan import BadInputError, Method, Selection
from torchrig._records.bench import CaseInfo
from torchrig._records.files import printable

# These would time, trace, shuffle or repeat the tests. A suite may still name their options.
_LEFT_OUT = ("benchmark", "torchrig", "pytest_cov", "randomly", "rerunfailures")
_THEIR_FLAGS = ("--benchmark", "--rig", "--no-rig", "--cov", "--no-cov", "--randomly", "--rerun")
_THEIR_MARKS = ("benchmark", "rig", "no_cover", "flaky")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


def _stand_in_for_the_package() -> None:
    """Files import it for their annotations."""
    if importlib.util.find_spec("pytest_benchmark") is None:
        package = ModuleType("pytest_benchmark")
        inner = ModuleType("pytest_benchmark.fixture")
        vars(package).update(fixture=inner, __path__=[])
        vars(inner).update(BenchmarkFixture=BenchmarkFixture)
        sys.modules.update({each.__name__: each for each in (package, inner)})


def _from_the_test_on(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(
        ("_pytest", "pluggy")
    ):
        frames = frames.tb_next
    return error.with_traceback(frames)


class Session:
    """Holds a pytest session open after collection, and sets up its tests as cases."""

    def __init__(self, path: Path, method: Method, before_conftests: Callable[[], object]) -> None:
        self._path = path
        self._is_check = method.check
        self._before_conftests = before_conftests
        self._errors: list[BaseException] = []
        self._fixture: BenchmarkFixture | None = None
        _stand_in_for_the_package()
        args = ["-qqs", "-o", "required_plugins=", *(f"-pno:{each}" for each in _LEFT_OUT)]
        try:
            config = _prepareconfig([*args, str(path)], [self])
            config._do_configure()
            config.hook.pytest_sessionstart(session=(session := pytest.Session.from_config(config)))
            config.hook.pytest_collection(session=session)
        except Exception as raised:
            self._errors.append(raised)
        for error in self._errors:
            is_wrapped = type(error).__module__.startswith("_pytest") and error.__cause__
            raise (error.__cause__ or error) if is_wrapped else error
        self._items = session.items

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, parser: pytest.Parser, args: list[str]) -> None:
        for flag in {each.partition("=")[0] for each in args if each.startswith(_THEIR_FLAGS)}:
            parser.addoption(flag, nargs="?")
        self._before_conftests()

    def pytest_configure(self, config: pytest.Config) -> None:
        for name in _THEIR_MARKS:
            config.addinivalue_line("markers", name)

    def pytest_plugin_registered(self, manager: pytest.PytestPluginManager) -> None:
        """A conftest may have hooks of pytest-benchmark's, which pytest would refuse as unknown."""
        for name in [each for each in vars(manager.hook) if each.startswith("pytest_benchmark_")]:
            for each in getattr(manager.hook, name).get_hookimpls():
                _patches.OPTIONAL_HOOK.put(each, optionalhook=True)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        if call.when == "collect" and call.excinfo is not None:
            self._errors.append(call.excinfo.value)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> None:
        self._errors += [call.excinfo.value] if call.excinfo else []

    @pytest.fixture
    def benchmark(self, request: pytest.FixtureRequest) -> BenchmarkFixture:
        self._fixture = BenchmarkFixture(request.node, self._measure, disabled=self._is_check)
        return self._fixture

    @pytest.fixture
    def benchmark_weave(self, benchmark: BenchmarkFixture) -> object:
        return benchmark.weave

    def _run(self, item: pytest.Item, measure: Measure) -> dict[str, Any]:
        self._measure = measure
        with tempfile.TemporaryDirectory(prefix="torchrig-", ignore_cleanup_errors=True) as folder:
            os.environ["PYTEST_DEBUG_TEMPROOT"] = folder
            reports = runtestprotocol(item, log=False)
        failed = [each for each in reports if each.failed]
        for report in [] if failed else [each for each in reports if each.skipped]:
            why = (
                report.longrepr[2]
                if isinstance(report.longrepr, tuple)
                else "it is expected to fail"
            )
            raise NotImplementedError(why.removeprefix("Skipped: "))
        for report in failed:
            error = next((each for each in self._errors if isinstance(each, Exception)), None)
            if error is None or type(error).__module__.startswith("_pytest"):
                raise BadInputError(report.longreprtext)
            raise _from_the_test_on(error)
        if self._fixture is None or not self._fixture.was_used:
            raise NotImplementedError("the test did not call its benchmark fixture")
        info = self._fixture.extra_info
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            return dict(msgspec.json.decode(msgspec.json.encode(info, enc_hook=str)))
        return {printable(str(name)): printable(str(value)) for name, value in info.items()}

    def _info(self, item: pytest.Item) -> CaseInfo:
        values = getattr(getattr(item, "callspec", None), "params", {})
        params = {name: spell(value) for name, value in values.items()}
        marker = item.get_closest_marker("benchmark")
        device = params.get("device", "")
        group = marker.kwargs.get("group") if marker else None
        return CaseInfo(
            id=printable(item.nodeid),
            name=printable(item.nodeid.partition("::")[2].partition("[")[0]),
            params=params,
            tags=() if group is None else (printable(str(group)),),
            device=device if _DEVICE.fullmatch(device) else "cpu",
            mode="forward",
            compiler="eager",
            location=place(str(self._path), (item.location[1] or 0) + 1),
        )

    def cases(self, selection: Selection) -> Iterator[Test]:
        for item in self._items:
            if "benchmark" in getattr(item, "fixturenames", ()):
                info = self._info(item)
                tags = {*selection.tags}
                if (
                    selection.wants_id(info.id)
                    and selection.wants_device(info.device)
                    and (not tags or tags & {"all", *info.tags})
                    and info.mode in (selection.modes or [info.mode])
                    and info.compiler in (selection.compilers or [info.compiler])
                ):
                    yield Test(info, partial(self._run, item))
