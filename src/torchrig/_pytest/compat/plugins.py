"""The conftests and plugins that torchrig has no knowledge of, and what they keep between tests."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import pytest

from torchrig._probes import variables
from torchrig._probes.installed import file_of, is_installed, short_path

# These keep nothing that decides an outcome, or have their needs met in the files beside this.
_KNOWN = frozenset(
    {"_pytest", "pytest", "torchrig", "xdist", "anyio", "_hypothesis_pytestplugin", "hypothesis"}
    | {f"pytest_{name}" for name in ("cov", "timeout", "randomly", "rerunfailures", "split")}
    | {"pytest_benchmark", "pytest_forked", "flaky"}
)
_AROUND_TESTS = ("protocol", "setup", "call", "teardown", "makereport", "logreport")
_CONFIGS_OWN = frozenset(
    {"workerinput", "workeroutput", "option", "failures_db", "args", "add_cleanup"}
)


class Plugin(NamedTuple):
    """A registered conftest, module or object."""

    value: Any
    module: str
    label: str
    is_projects: bool

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def is_known(module: str) -> bool:
    return module.partition(".")[0] in _KNOWN


def describe(value: object, module: object, file: str | None) -> Plugin | None:
    """Describe what a module has registered, unless it is a known plugin's."""
    if is_known(str(module)):
        return None
    is_projects = file is None or not is_installed(file)
    label = short_path(file) if file and is_projects else str(module)
    return Plugin(value, str(module), label, is_projects)


def _describe_registered(value: object) -> Plugin | None:
    if isinstance(value, ModuleType):
        return describe(value, value.__name__, file_of(value))
    module = (value if isinstance(value, type) else type(value)).__module__
    return describe(value, module, file_of(sys.modules.get(module)))


def unknown(config: pytest.Config) -> Iterator[Plugin]:
    registered = (value for _, value in config.pluginmanager.list_name_plugin())
    return filter(None, (_describe_registered(each) for each in registered if each is not None))


def implementations(config: pytest.Config, hook: str) -> Iterator[tuple[Plugin, Any]]:
    if not hasattr(config.hook, hook):
        return
    for each in getattr(config.hook, hook).get_hookimpls():
        plugin = _describe_registered(each.plugin)
        if plugin is not None:
            yield plugin, each.function


def call(config: pytest.Config, hook: str, only: list[Any], /, **arguments: object) -> Any:
    manager = config.pluginmanager
    wanted = set(map(id, only))
    if not only or not hasattr(manager.hook, hook):
        return None
    others = [plugin for plugin in manager.get_plugins() if id(plugin) not in wanted]
    return manager.subset_hook_caller(hook, others)(**arguments)


class Memory:
    """Tells which plugins' variables have changed since collection."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._plugins = list(unknown(config))
        self._before = list(map(self._snapshot, self._plugins))

    def _snapshot(self, plugin: Plugin) -> dict[str, object]:
        config = self._config
        own = dict(variables.attributes(plugin.value))
        for name, value in own.items():
            if type(value) is pytest.StashKey:
                own[name] = config.stash.get(value, None)
        if plugin.is_projects:
            public = (name for name in vars(config) if name[0] != "_" and name not in _CONFIGS_OWN)
            own |= {f"config.{name}": vars(config)[name] for name in public}
        outline = variables.snapshot(own, plugin.module)
        for name, value in own.items():  # Its state may lie in a module that it imports.
            if type(value) is ModuleType and (file := file_of(value)):
                is_kin = value.__name__.partition(".")[0] == plugin.module.partition(".")[0]
                if is_kin or not (is_installed(file) or value.__name__.startswith("torchrig")):
                    outline[name] = variables.snapshot(vars(value), value.__name__, 1)
        return outline

    def changed(self) -> list[Plugin]:
        pairs = zip(self._plugins, self._before, strict=True)
        return [each for each, before in pairs if variables.changed(before, self._snapshot(each))]

    def followers(self) -> list[Plugin]:
        """List those with hooks round each test. They may keep things anywhere."""
        hooks = (f"pytest_runtest_{name}" for name in _AROUND_TESTS)
        return [plugin for hook in hooks for plugin, _ in implementations(self._config, hook)]
