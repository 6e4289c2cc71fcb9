"""Keeping the promises that pytest-xdist makes to projects and plugins, with or without it."""

import argparse
import copy
import os
import sys
import uuid
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pytest

from torchrig._pytest.compat import peers, plugins, private
from torchrig._pytest.messages import WORKER_VARIABLE
from torchrig._schedule.bundles import Bond

_DIST = pytest.StashKey[str]()
_ASKED = pytest.StashKey[object]()
_IGNORED_HOOKS = ("pytest_xdist_make_scheduler", "pytest_handlecrashitem")
_DIST_MODES = ("load", "loadscope", "loadfile", "loadgroup", "worksteal", "no")


@pytest.fixture(scope="session")
def worker_id(request: pytest.FixtureRequest) -> str:
    """The name of this worker's lane: gw0, gw1 and so on."""
    return str(getattr(request.config, "workerinput", {}).get("workerid", "master"))


@pytest.fixture(scope="session")
def testrun_uid(request: pytest.FixtureRequest) -> str:
    """A name for this run, the same in every worker."""
    return str(getattr(request.config, "workerinput", {}).get("testrunuid", uuid.uuid4().hex))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "xdist_group(name): run these tests in one worker")


def stand_in_for_xdist(config: pytest.Config, parser: pytest.Parser) -> None:
    def count(text: str) -> str | int:
        return text if text in ("auto", "logical") else int(text)

    hidden: dict[str, Any] = {"help": argparse.SUPPRESS}
    private.add_short_option(parser, "-n", "--numprocesses", type=count, **hidden)
    parser.addoption("--maxprocesses", type=int, **hidden)
    parser.addoption("--max-worker-restart", **hidden)
    parser.addoption("--dist", choices=_DIST_MODES, default="no", **hidden)
    config.pluginmanager.register(sys.modules[__name__], "torchrig-xdist")  # For its fixtures.


def jobs_asked_of_xdist(options: argparse.Namespace, *, otherwise: int) -> int:
    """Return `-n` as a number of jobs, with 0 for `auto`."""
    asked = getattr(options, "numprocesses", None)
    if asked is None:
        return otherwise
    if not isinstance(asked, int):
        asked = os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", "")
        if not asked.isdecimal():
            return 0
    return max(1, min(int(asked), getattr(options, "maxprocesses", None) or int(asked)))


def switch_off_xdist(config: pytest.Config) -> None:
    mode = config.stash[_DIST] = getattr(config.option, "dist", "no")
    if mode not in _DIST_MODES:
        raise pytest.UsageError(f"--dist {mode}: torchrig runs each test once; drop it or --rig")
    if getattr(config.option, "looponfail", False):
        raise pytest.UsageError("--looponfail: use torchrig's --watch instead")
    config.stash[_ASKED] = getattr(config.option, "numprocesses", None)
    vars(config.option).update(numprocesses=None, dist="no", distload=False, tx=[])


def jobs_asked_of_hooks(config: pytest.Config) -> int | None:
    """Return what the project makes of `-n auto`, which is known once its conftests have loaded."""
    hook = "pytest_xdist_auto_num_workers"
    asked = config.stash.get(_ASKED, None)
    if not isinstance(asked, str) or config.option.rig_jobs is not None:
        return None
    config.option.numprocesses = asked
    only = [plugin.value for plugin, _ in plugins.implementations(config, hook)]
    answer = plugins.call(config, hook, only, config=config)
    config.option.numprocesses = None
    jobs = next(iter(answer), None) if isinstance(answer, list) else answer  # A list without xdist.
    return None if jobs is None else max(1, min(jobs, config.option.maxprocesses or jobs))


def show_jobs(config: pytest.Config, jobs: int) -> None:
    """Once xdist has decided to stay out, let conftests read `-n` again."""
    if config.stash.get(_ASKED, None):
        config.option.numprocesses = jobs


def show_distribution(config: pytest.Config) -> None:
    """`xdist.is_xdist_controller` goes by this. Any sooner, pytest-benchmark would warn."""
    mode = config.stash.get(_DIST, "no")
    config.option.dist = "load" if mode == "no" else mode


def ignored_hooks(config: pytest.Config) -> Iterator[str]:
    for hook in _IGNORED_HOOKS:
        for plugin, _ in plugins.implementations(config, hook):
            if plugin.is_projects:
                remedy = (
                    "keep tests together with xdist_group"
                    if hook == _IGNORED_HOOKS[0]
                    else "use --retries"
                )
                yield f"warning: {hook} in {plugin.label} is not called; {remedy}."


def bonds(item: pytest.Item, file: str, scope: str) -> list[Bond]:
    """Name what xdist would keep in one worker with this test."""
    names = [
        Bond("group", str(mark.args[0] if mark.args else mark.kwargs.get("name", "default")))
        for mark in item.iter_markers("xdist_group")
    ]
    kept = {"loadfile": file, "loadscope": scope}.get(item.config.stash.get(_DIST, "no"))
    return names if kept is None else [*names, Bond("scope", kept)]


class Nodes:
    """Stand-ins for xdist's nodes, one a lane, for the hooks that prepare and follow workers."""

    def __init__(self, config: pytest.Config, count: int) -> None:
        self._config = config
        peers.hear_workers_without_xdist(config)
        uid = getattr(config.option, "testrunuid", None) or uuid.uuid4().hex
        self._shared = {"workercount": count, "testrunuid": uid, "mainargv": sys.argv}
        self._shared["randomly_seed"] = getattr(config.option, "randomly_seed", None)
        self._nodes: list[SimpleNamespace] = []
        specs = [SimpleNamespace(id=f"gw{lane}", popen=True, env={}) for lane in range(count)]
        self._call_projects("pytest_xdist_setupnodes", config=config, specs=specs)
        for node in map(self._node, range(count)):
            self._call_projects("pytest_testnodeready", node=node)
        self._count = count

    def _node(self, number: int) -> SimpleNamespace:
        """Those beyond the lanes are for workers that repeat a test beside a live one."""
        while number >= len(self._nodes):
            name = f"gw{len(self._nodes)}"
            node = SimpleNamespace(config=self._config, gateway=SimpleNamespace(id=name))
            node.workerinput = {"workerid": name, **self._shared}
            self._call("pytest_configure_node", node=node)
            self._nodes.append(node)
        return self._nodes[number]

    @property
    def has_spare_ids(self) -> bool:
        """A project that prepares each node may have nothing for one more."""
        hooked = plugins.implementations(self._config, "pytest_configure_node")
        return not any(plugin.is_projects for plugin, _ in hooked)

    @property
    def are_prepared(self) -> bool:
        hooks = ("pytest_xdist_setupnodes", "pytest_configure_node", "pytest_testnodeready")
        hooked = (each for hook in hooks for each, _ in plugins.implementations(self._config, hook))
        return any(plugin.is_projects for plugin in hooked)

    def for_another_run(self) -> "Nodes":
        """Return copies with an id of their own, since suites share files and databases by that."""
        other = copy.copy(self)
        other.rename_run(uuid.uuid4().hex)
        return other

    def rename_run(self, uid: str) -> None:
        self._shared = self._shared | {"testrunuid": uid}
        self._nodes = list(map(copy.copy, self._nodes))
        for node in self._nodes:
            node.workerinput = node.workerinput | {"testrunuid": uid}
            node.workeroutput = {}  # No hook awaits their ends.

    def grow(self, count: int) -> None:
        self._count = self._shared["workercount"] = count
        for node in map(self._node, range(count)):
            node.workerinput["workercount"] = count

    def collected(self, ids: list[str]) -> None:
        for node in self._nodes:
            self._call_projects("pytest_xdist_node_collection_finished", node=node, ids=ids)

    def _call_projects(self, hook: str, **arguments: object) -> None:
        only = [p.value for p, _ in plugins.implementations(self._config, hook) if p.is_projects]
        plugins.call(self._config, hook, only, **arguments)

    def workerinput(self, lane: int) -> dict[str, Any]:
        return dict(self._node(lane).workerinput)

    def environment(self, lane: int) -> dict[str, str]:
        given = self._node(lane).workerinput
        return {
            WORKER_VARIABLE: given["workerid"],
            "PYTEST_XDIST_WORKER_COUNT": str(given["workercount"]),
            "PYTEST_XDIST_TESTRUNUID": given["testrunuid"],
        }

    def varying(self) -> frozenset[str]:
        first, *others = (node.workerinput for node in map(self._node, range(self._count)))
        return frozenset(key for key in first for other in others if other.get(key) != first[key])

    def is_awaited(self, lane: int) -> bool:
        """Say whether a conftest has yet to hear of any worker's end in this lane."""
        is_down = hasattr(self._nodes[lane], "workeroutput")
        hooked = plugins.implementations(self._config, "pytest_testnodedown")
        return not is_down and any(plugin.is_projects for plugin, _ in hooked)

    def down(self, lane: int, workeroutput: dict[str, Any]) -> None:
        self._nodes[lane].workeroutput = workeroutput
        peers.take_flakys_report(self._config, workeroutput)
        self._call("pytest_testnodedown", node=self._nodes[lane], error=None)

    def lose(self, lane: int, error: str) -> None:
        """Tell plugins of a worker that has died. As under xdist, its node has no output."""
        peers.after_lost_worker(self._config)
        node = SimpleNamespace(**vars(self._node(lane)))
        vars(node).pop("workeroutput", None)
        self._call("pytest_testnodedown", node=node, error=error)

    def _call(self, hook: str, **arguments: object) -> None:
        manager = self._config.pluginmanager
        if hasattr(manager.hook, hook):
            # pytest-cov has these hooks, but they work only in the engine that it uses for -n.
            left_out = [plugin] if (plugin := manager.get_plugin("_cov")) else []
            manager.subset_hook_caller(hook, left_out)(**arguments)
