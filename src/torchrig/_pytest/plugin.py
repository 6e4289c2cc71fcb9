"""pytest's entry point. Without `--rig` it registers names, and imports nothing heavy.

PYTEST_DONT_REWRITE
"""

import argparse
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from torchrig._pytest.options import CHILD, OPTIONS, WATCHER

_CONTROLLER = "torchrig-controller"
_NEED_WORKERS = (
    *("leaks", "blame", "hungriest", "ranks", "retries", "seeds", "tolerances"),
    *("against", "against-python", "bisect", "changed", "shard", "plan", "watch", "ray"),
    *("traces", "json", "html", "build"),
)
# A printed command may hold these, and must still run when --pdb is added to it.
_IDLE_IN_A_DEBUGGER = ("timeout", "max-memory", "isolate", "after")
_NEED_A_WORKER = {"crashes": "it crashes its process", "ranks": "it runs on several ranks"}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchrig", "running tests in disposable workers (torchrig)")
    group.addoption("--rig", action="store_true", help="Run tests in disposable workers.")
    group.addoption("--no-rig", action="store_false", dest="rig", help=argparse.SUPPRESS)
    group.addoption(
        "--rig-only", action="append", metavar="ID", help="Select by the whole test id."
    )
    for option in OPTIONS:
        flag, dest = f"--rig-{option.name}", f"rig_{option.field}"
        if not option.metavar:
            negations = (f"--rig-no-{option.name}", f"--no-rig-{option.name}")
            group.addoption(flag, action="store_const", const=True, help=option.help)
            group.addoption(
                *negations, action="store_const", const=False, dest=dest, help=argparse.SUPPRESS
            )
        else:
            action = "append" if option.repeats else "store"
            group.addoption(flag, action=action, metavar=option.metavar, help=option.help)
        kind: Any = "linelist" if option.repeats else None
        parser.addini(dest, option.help, kind, default=None)


def _should_control(config: pytest.Config, options: argparse.Namespace) -> bool:
    if not getattr(options, "rig", False) or config.pluginmanager.has_plugin(CHILD):
        return False
    local = ("help", "version", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")
    return not _debugging(options) and not any(getattr(options, name, None) for name in local)


def _debugging(options: argparse.Namespace) -> bool:
    return bool(getattr(options, "usepdb", False) or getattr(options, "trace", False))


def _runs_in_process(config: pytest.Config) -> bool:
    return not config.option.rig or _debugging(config.option)


def _typed(config: pytest.Config, names: tuple[str, ...]) -> list[str]:
    """Return those of our options that were typed, and not only configured."""
    words = [
        *map(str, config.invocation_params.args),
        *os.environ.get("PYTEST_ADDOPTS", "").split(),
    ]
    flags = {word.partition("=")[0] for word in words}
    return [
        name
        for name in names
        if f"--rig-{name}" in flags and getattr(config.option, f"rig_{name.replace('-', '_')}")
    ]


def _refuse_idle_flags(config: pytest.Config) -> None:
    """A typed flag that asks for a check or a report must not pass for having done its work."""
    if not _runs_in_process(config) or config.option.help or config.option.version:
        return
    if config.option.rig:
        if names := _typed(config, _NEED_WORKERS):
            why = "needs workers, and --pdb and --trace use none; drop one"
            raise pytest.UsageError(f"--{names[0]} {why}")
    elif names := _typed(config, _NEED_WORKERS + _IDLE_IN_A_DEBUGGER):
        raise pytest.UsageError(f"--rig-{names[0]} does nothing without --rig; add that")


def _take_control(config: pytest.Config, options: argparse.Namespace) -> None:
    if _should_control(config, options) and not config.pluginmanager.has_plugin(_CONTROLLER):
        from torchrig._pytest.controller.controller import Controller
        from torchrig._pytest.controller.settings import read_given

        if (watcher := config.pluginmanager.get_plugin(WATCHER)) is not None:
            watcher.stand_by()
        if (given := read_given(config, options)).get("watch"):
            from torchrig._pytest.watch.watcher import WatchPlugin

            config.pluginmanager.register(WatchPlugin(given.get("seed")), _CONTROLLER)
        else:
            config.pluginmanager.register(Controller(config, options, given), _CONTROLLER)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    options = early_config.known_args_namespace
    if options.rig and not early_config.pluginmanager.has_plugin("xdist"):
        from torchrig._pytest.compat.xdist import stand_in_for_xdist

        stand_in_for_xdist(early_config, parser)
        options = parser.parse_known_args(args)
    if options.rig and _debugging(options):
        from torchrig._pytest.debugging import SeededInProcess

        early_config.pluginmanager.register(SeededInProcess(early_config, options.rig_seed))
    # So early that the collector imports the conftests while this process does.
    _take_control(early_config, options)
    if getattr(early_config.pluginmanager.get_plugin(_CONTROLLER), "needs_no_conftest", False):
        from torchrig._pytest.compat.private import leave_conftests_out

        leave_conftests_out(early_config, parser, args)
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    _take_control(config, config.option)  # In case a conftest loaded this plugin.
    if config.option.rig:
        from torchrig._pytest.compat.xdist import switch_off_xdist

        switch_off_xdist(config)
    _refuse_idle_flags(config)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "rig(timeout=, max_memory=, isolate=, leaks=, crashes=, gpus=, gpu_memory=, ranks=, "
        "backend=, group=, slow=): how torchrig runs this test",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    """Show what did run beside a failed assertion on `torchrig.count()`."""
    report = yield
    if read := getattr(sys.modules.get("torchrig._probes.profiling.counting"), "latest_read", None):
        counts = read.pop()
        has_failed = call.excinfo is not None and call.excinfo.errisinstance(AssertionError)
        if has_failed and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("torchrig.count()", repr(counts))
    return report


def pytest_report_collectionfinish(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    if not _runs_in_process(config):
        return []
    lines = []
    if config.option.rig:
        lines.append(
            "torchrig: --pdb and --trace run tests in-process, with no isolation or limits"
        )
        lines += [
            f"torchrig: --{name} has no effect" for name in _typed(config, _IDLE_IN_A_DEBUGGER)
        ]
    if _asks_for_leaks(config) or any(
        mark.kwargs.get("leaks") for item in items for mark in item.iter_markers("rig")
    ):
        lines.append("torchrig: no leaks are checked, since tests run in-process")
    return lines


def _asks_for_leaks(config: pytest.Config) -> bool:
    if config.option.rig_leaks is not None:
        return bool(config.option.rig_leaks)
    try:
        return str(config.getini("rig_leaks")).lower() in ("true", "yes", "on", "1")
    except (TypeError, pytest.UsageError):  # TOML's own true or false.
        from torchrig._pytest.compat.private import configured_value

        return bool(configured_value(config, "rig_leaks"))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if only := set(config.option.rig_only or ()):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in only])
        items[:] = [item for item in items if item.nodeid in only]
    if config.pluginmanager.has_plugin(CHILD):
        return
    for item in items:
        for name, why in _NEED_A_WORKER.items():
            said = (mark.kwargs[name] for mark in item.iter_markers("rig") if name in mark.kwargs)
            if next(said, False):
                reason = f"{why}: run it with `torchrig test` or `pytest --rig`"
                item.add_marker(pytest.mark.skip(reason=reason))
