"""pytest's entry point. Without `--rig` it registers names, and imports nothing heavy.

PYTEST_DONT_REWRITE
"""

import argparse
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from torchrig._process.warm import current
from torchrig._pytest import registry
from torchrig._pytest.core_options import CORE_OPTIONS, ONLY_HELP
from torchrig._pytest.options import Heading, Option, typed_flags
from torchrig._pytest.plugin_names import CHILD, REPLAY, WATCHER

_CONTROLLER = "torchrig-controller"
_NEED_A_WORKER = {"crashes": "it crashes its process", "ranks": "it runs on several ranks"}
_MARKER_ARGUMENTS = (
    *("timeout", "max_memory", "isolate", "crashes", "gpus", "gpu_memory"),
    *("ranks", "backend", "group", "slow"),
)


def _group(parser: pytest.Parser, heading: Heading) -> pytest.OptionGroup:
    title = heading.value[0].lower() + heading.value[1:]
    return parser.getgroup(f"torchrig-{heading.name.lower()}", f"torchrig: {title}")


def _respelled(text: str) -> str:
    """Name the flags in an option's help as pytest does, but for those in a quoted command."""
    pieces = text.split("`")
    pieces[::2] = [piece.replace(" --", " --rig-") for piece in pieces[::2]]
    return "`".join(pieces)


def _add_option(parser: pytest.Parser, option: Option[Any]) -> None:
    group = _group(parser, option.heading)
    text = _respelled(option.help)
    if option.metavar:
        action = "append" if option.repeats else "store"
        group.addoption(option.flag, action=action, metavar=option.metavar, help=text)
    else:
        group.addoption(option.flag, action="store_const", const=True, help=text)
        group.addoption(
            *option.negations,
            action="store_const",
            const=False,
            dest=option.key,
            help=argparse.SUPPRESS,
        )
    kind: Any = "linelist" if option.repeats else None
    parser.addini(option.key, f"Default for {option.flag}", kind, default=None)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchrig", "running tests in disposable workers (torchrig)")
    group.addoption(
        "--rig",
        action="store_true",
        help="Run tests in worker processes, so that a crash or a hang fails only one test. "
        "The --rig-* options need it. Each switch has a negative: --no-rig, --rig-no-leaks.",
    )
    group.addoption("--no-rig", action="store_false", dest="rig", help=argparse.SUPPRESS)
    choosing = _group(parser, Heading.CHOOSING)
    choosing.addoption("--rig-only", action="append", metavar="ID", help=ONLY_HELP)
    order = list(Heading)
    for option in sorted(registry.all_options(), key=lambda each: order.index(each.heading)):
        _add_option(parser, option)


def _should_control(config: pytest.Config, options: argparse.Namespace) -> bool:
    if not getattr(options, "rig", False) or config.pluginmanager.has_plugin(CHILD):
        return False
    local = ("help", "version", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")
    return not _debugging(options) and not any(getattr(options, name, None) for name in local)


def _debugging(options: argparse.Namespace) -> bool:
    return bool(getattr(options, "usepdb", False) or getattr(options, "trace", False))


def _runs_in_process(config: pytest.Config) -> bool:
    return not config.option.rig or _debugging(config.option)


def _typed(config: pytest.Config, *without_workers: str) -> list[str]:
    """Name the options of these kinds that were typed, and not only configured."""
    inherited = os.environ.get("PYTEST_ADDOPTS", "").split()
    flags = typed_flags([*config.invocation_params.args, *inherited])
    return [
        option.name
        for kind in without_workers
        for option in registry.all_options()
        if option.without_workers == kind
        if option.flag in flags and getattr(config.option, option.key)
    ]


def _refuse_idle_flags(config: pytest.Config) -> None:
    """Refuse a typed flag that asks for a check or a report, where no worker would do the work."""
    if not _runs_in_process(config) or config.option.help or config.option.version:
        return
    if config.option.rig:
        names = _typed(config, "refused")
        if names:
            why = "needs workers, and --pdb and --trace use none; drop one"
            raise pytest.UsageError(f"--{names[0]} {why}")
    elif names := _typed(config, "refused", "idle"):
        raise pytest.UsageError(f"--rig-{names[0]} does nothing without --rig; add that")


def _controller_for(
    config: pytest.Config, options: argparse.Namespace, *, is_early: bool
) -> object:
    """It `is_early` if no conftest has been imported."""
    from torchrig._pytest.controller.settings import read_given

    watcher = config.pluginmanager.get_plugin(WATCHER)
    if watcher is not None:
        watcher.stand_by()
    given = read_given(config, options)
    may_be_warm = is_early and watcher is None and not config.pluginmanager.has_plugin(REPLAY)
    if may_be_warm and (given.get("warm") or current.runs):
        from torchrig._pytest import warm

        handed_over = warm.hand_over(config, given)
        if handed_over is not None:
            return handed_over
    if given.get("watch"):
        from torchrig._pytest.watch.watcher import WatchPlugin

        return WatchPlugin(given.get("seed"))
    from torchrig._pytest.controller.controller import Controller

    return Controller(config, options, given)


def _take_control(config: pytest.Config, options: argparse.Namespace, *, is_early: bool) -> None:
    if _should_control(config, options) and not config.pluginmanager.has_plugin(_CONTROLLER):
        controller = _controller_for(config, options, is_early=is_early)
        config.pluginmanager.register(controller, _CONTROLLER)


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
        from torchrig._pytest import warm
        from torchrig._pytest.debugging import SeededInProcess

        warm.leave_for_a_debugger(early_config)
        seed = options.rig_seed or CORE_OPTIONS["seed"].configured(early_config)
        early_config.pluginmanager.register(SeededInProcess(seed))
    # So early that the collector imports the conftests while this process does.
    _take_control(early_config, options, is_early=True)
    if getattr(early_config.pluginmanager.get_plugin(_CONTROLLER), "needs_no_conftest", False):
        from torchrig._pytest.compat.private import leave_conftests_out

        leave_conftests_out(early_config, parser, args)
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    _take_control(config, config.option, is_early=False)  # In case a conftest loaded this plugin.
    if config.option.rig:
        from torchrig._pytest.compat.xdist import switch_off_xdist

        switch_off_xdist(config)
    _refuse_idle_flags(config)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    names = list(_MARKER_ARGUMENTS)
    for feature in registry.features().values():
        names += feature.marker_arguments
    arguments = ", ".join(f"{name}=" for name in names)
    config.addinivalue_line("markers", f"rig({arguments}): how torchrig runs this test")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    """Show what did run beside a failed assertion on `torchrig.count()`."""
    report = yield
    read = getattr(sys.modules.get("torchrig._probes.profiling.counting"), "latest_read", None)
    if read:
        counts = read.pop()
        has_failed = call.excinfo is not None and call.excinfo.errisinstance(AssertionError)
        if has_failed and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("torchrig.count()", repr(counts))
    return report


def pytest_report_collectionfinish(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    if not _runs_in_process(config):
        return []
    notes = []
    if config.option.rig:
        notes.append("--pdb and --trace run tests in-process, with no isolation or limits")
        notes += [f"--{name} has no effect" for name in _typed(config, "idle")]
    for feature in registry.features().values():
        notes += feature.notes_without_workers(config, items)
    return [f"torchrig: {note}" for note in notes]


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    only = set(config.option.rig_only or ())
    if only:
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
