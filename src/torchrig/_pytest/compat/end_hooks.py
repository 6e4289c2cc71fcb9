"""Judging from its code whether a hook for the end of a session needs to run in the workers.

One that reads what tests can change must. One that only clears up, or looks at the results, must
not: it would clear up under other workers' feet, or judge by a part of the results.
"""

import dis
import inspect
import os
from collections.abc import Container, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pytest

from torchrig import _patches
from torchrig._probes import variables
from torchrig._probes.installed import file_of, is_installed
from torchrig._pytest.compat import plugins, private

_WAYS_TO_STATE = frozenset(
    {"items", "stash", "workeroutput", "environ", "getenv", "modules", "torch", "getattr"}
)
_WAYS_TO_FAIL = frozenset(
    {"exit", "_exit", "abort", "fail", "exitstatus", "testsfailed", "kill", "ctypes", "threading"}
)
_KNOWS_XDIST = frozenset({"workerinput", "workeroutput", "is_xdist_worker", "is_xdist_controller"})
_SESSIONS_OWN = frozenset(
    {"config", "exitstatus", "testsfailed", "testscollected", "name", "path", "parent", "trace"}
    | {"keywords", "own_markers", "extra_keyword_matches", "session"}
)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes(each)


class _Reach:
    """The project's code that a function can call, and the variables that this names."""

    def __init__(self, function: Any) -> None:
        self.names: set[str] = set()
        self.texts: set[str] = set()
        self.raises = self.reads_variables = False
        self._seen: set[int] = set()
        self._follow(function, ())

    def _follow(self, value: Any, names: Container[str]) -> None:
        kind = type(value)
        if issubclass(kind, str | bytes | os.PathLike) or id(value) in self._seen:
            return
        if inspect.ismethod(value):
            self._follow(value.__func__, ())
            self._follow(value.__self__, self.names.copy())
        elif kind is FunctionType:
            self._seen.add(id(value))
            self._follow_function(value)
        elif issubclass(kind, ModuleType | type):
            module = value if issubclass(kind, ModuleType) else inspect.getmodule(value)
            if (file := file_of(module)) and not is_installed(file):
                for name, each in list(vars(value).items()):
                    if name in names and not issubclass(type(each), ModuleType):
                        self._follow(each, ())
        elif not (inspect.isbuiltin(value) or kind.__module__ == "logging"):
            self.reads_variables = True
            self._follow(kind, names)

    def _follow_function(self, function: FunctionType) -> None:
        self._follow(getattr(function, "__wrapped__", ""), ())
        if is_installed(file := function.__code__.co_filename) or file.startswith("<frozen"):
            return
        codes = list(_codes(function.__code__))
        self.names |= (names := {name for code in codes for name in code.co_names})
        self.texts |= {each for code in codes for each in code.co_consts if type(each) is str}
        steps = (step for code in codes for step in dis.get_instructions(code))
        self.raises |= any(step.opname == "RAISE_VARARGS" for step in steps)
        named = [function.__globals__[name] for name in names if name in function.__globals__]
        for each in [*named, *variables.closure(function)]:
            self._follow(each, names)

    def reads_state(self, session: pytest.Session) -> bool:
        added = {
            name
            for owner, own in ((session, _SESSIONS_OWN), (session.config, plugins.CONFIGS_OWN))
            for name, value in vars(owner).items()
            if name in self.names and name not in own
            if not (type(value).__module__.startswith(("_pytest", "pluggy", "argparse")))
            if not isinstance(value, str | os.PathLike)
        }
        gets_plugin = bool({"getplugin", "get_plugin"} & self.names)
        gets_plugin &= "terminalreporter" not in self.texts
        return self.reads_variables or gets_plugin or bool(added or self.names & _WAYS_TO_STATE)

    @property
    def may_fail(self) -> bool:
        return self.raises or bool(self.names & _WAYS_TO_FAIL)


def _projects(config: pytest.Config, hook: str) -> Iterator[tuple[plugins.Plugin, _Reach]]:
    for plugin, function in plugins.implementations(config, hook):
        if plugin.is_projects:
            yield plugin, _Reach(function)


def why_whole_sessions(session: pytest.Session, in_controller: Container[int]) -> str | None:
    """A fork shares its session's start, and so cannot end it. `in_controller` has plugins' ids."""
    config = session.config
    for hook in ("testnodedown", "sessionfinish", "unconfigure", "runtestloop"):
        for plugin, reach in _projects(config, f"pytest_{hook}"):
            is_only_here = id(plugin.value) not in in_controller and reach.may_fail
            is_needed = reach.reads_state(session) and (hook == "sessionfinish" or reach.may_fail)
            if is_needed or is_only_here or hook == "testnodedown":
                return f"pytest_{hook} in {plugin.label} needs a whole session in each worker"
    for function in private.cleanups(config):
        if (reach := _Reach(function)).may_fail and reach.reads_state(session):
            return "a cleanup of the configuration needs a whole session in each worker"
    return None


def leave_to_workers(session: pytest.Session) -> Iterator[str]:
    """In the controller, skip what would only overwrite the workers' findings. Name the others."""
    config = session.config
    needed_here = {
        id(plugin.value)
        for hook in ("configure", "sessionstart", "runtest_logreport")
        for plugin, reach in _projects(config, f"pytest_{hook}")
        if reach.names - {"addinivalue_line"}
    }
    for plugin, reach in _projects(config, "pytest_sessionfinish"):
        if reach.reads_state(session) and not _KNOWS_XDIST & (reach.names | reach.texts):
            for each in config.hook.pytest_sessionfinish.get_hookimpls():
                is_plain = not (each.wrapper or each.hookwrapper)
                if each.plugin is plugin.value and is_plain and id(each.plugin) not in needed_here:
                    _patches.HOOK.put(each, function=lambda *_: None)
            yield plugin.label
