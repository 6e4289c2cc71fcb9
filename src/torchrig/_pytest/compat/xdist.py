"""Keeping the promises that pytest-xdist makes to projects and plugins, with or without it."""

import argparse
import os
import sys
import uuid
from types import SimpleNamespace
from typing import Any

import pytest

from torchrig._pytest.compat import private
from torchrig._pytest.messages import WORKER_VARIABLE
from torchrig._schedule.bundles import Bond

_DIST = pytest.StashKey[str]()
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
    vars(config.option).update(numprocesses=None, dist="no", distload=False, tx=[])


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
        uid = getattr(config.option, "testrunuid", None) or uuid.uuid4().hex
        shared = {"workercount": count, "testrunuid": uid, "mainargv": sys.argv}
        shared["randomly_seed"] = getattr(config.option, "randomly_seed", None)
        self._nodes = []
        for name in (f"gw{lane}" for lane in range(count)):
            node = SimpleNamespace(config=config, gateway=SimpleNamespace(id=name))
            node.workerinput = {"workerid": name, **shared}
            self._call("pytest_configure_node", node=node)
            self._nodes.append(node)

    def workerinput(self, lane: int) -> dict[str, Any]:
        return dict(self._nodes[lane].workerinput)

    def environment(self, lane: int) -> dict[str, str]:
        given = self._nodes[lane].workerinput
        return {
            WORKER_VARIABLE: given["workerid"],
            "PYTEST_XDIST_WORKER_COUNT": str(given["workercount"]),
            "PYTEST_XDIST_TESTRUNUID": given["testrunuid"],
        }

    def varying(self) -> frozenset[str]:
        first, *others = (node.workerinput for node in self._nodes)
        return frozenset(key for key in first for other in others if other.get(key) != first[key])

    def is_awaited(self, lane: int) -> bool:
        """Say whether a conftest has yet to hear of any worker's end in this lane."""
        is_down = hasattr(self._nodes[lane], "workeroutput")
        return not is_down and conftest_follows_workers(self._config)

    def down(self, lane: int, workeroutput: dict[str, Any]) -> None:
        self._nodes[lane].workeroutput = workeroutput
        self._call("pytest_testnodedown", node=self._nodes[lane], error=None)

    def _call(self, hook: str, **arguments: object) -> None:
        manager = self._config.pluginmanager
        if hasattr(manager.hook, hook):
            # pytest-cov has these hooks, but they work only in the engine that it uses for -n.
            left_out = [plugin] if (plugin := manager.get_plugin("_cov")) else []
            manager.subset_hook_caller(hook, left_out)(**arguments)


def conftest_follows_workers(config: pytest.Config) -> bool:
    hook = getattr(config.hook, "pytest_testnodedown", None)
    implementations = hook.get_hookimpls() if hook else ()
    return any(each.plugin_name.endswith("conftest.py") for each in implementations)
