"""What each well-known plugin needs, to work as it does without torchrig."""

import os
import socket
import sys
import traceback
from collections.abc import Generator
from typing import Any

import pytest

from torchrig import _patches
from torchrig._probes import locks
from torchrig._process.link import Link
from torchrig._pytest.messages import Deadline
from torchrig._pytest.settings import Settings
from torchrig._records.units import parse_duration

_TIME_TO_FAIL = 2.0
_FLAKY = "flaky.flaky_pytest_plugin"


def share_seed(config: pytest.Config, seed: int) -> None:
    """One `--seed` should repeat pytest-randomly's order too."""
    if getattr(config.option, "randomly_seed", None) == "default":
        config.option.randomly_seed = seed


def change_seed(config: pytest.Config, of_run: int, seed: int) -> None:
    if getattr(config.option, "randomly_seed", None) == of_run:
        config.option.randomly_seed = seed


def seeds_each_test(config: pytest.Config) -> bool:
    return bool(getattr(config.option, "randomly_reset_seed", False))


def before_conftests(config: pytest.Config, *, plans: bool, is_child: bool = True) -> None:
    if is_child:  # Or each process that starts would erase the others' coverage.
        config.known_args_namespace.cov_append = True
    if plans:
        config.known_args_namespace.cov_source = []


def before_configure(config: pytest.Config) -> None:
    # Wherever this is, pytest-cov is to leave its data where it lies.
    here = {"cov_master_host": socket.gethostname(), "cov_master_topdir": os.getcwd()}
    config.workerinput.update(here)  # type: ignore[attr-defined]
    if getattr(config.option, "clean_alluredir", False):  # The controller has emptied it.
        config.option.clean_alluredir = False
    plugin = sys.modules.get("pytest_rerunfailures")
    if plugin:
        _patches.RERUNFAILURES.put(plugin, works_with_current_xdist=lambda: True)


def after_fork(config: pytest.Config) -> None:
    shared = getattr(config, "failures_db", None)
    if hasattr(shared, "sock"):
        given = config.workerinput  # type: ignore[attr-defined]
        address = [given[key] for key in ("sock_port", "statusdb_token") if key in given]
        counts_across_workers = getattr(config.option, "max_suite_reruns", None) is not None
        module = sys.modules["pytest_rerunfailures"]
        own = type(shared)(*address) if counts_across_workers else module.StatusDB()
        shared.sock.close()  # type: ignore[union-attr]
        _patches.RERUN_COUNTS.put(config, failures_db=own)


def own_descriptors(config: pytest.Config) -> list[int]:
    """List the sockets that `after_fork` replaces."""
    sock = getattr(getattr(config, "failures_db", None), "sock", None)
    return [] if sock is None else [sock.fileno()]


def check_benchmark_options(config: pytest.Config) -> str | None:
    """pytest-benchmark times nothing in a worker. Refuse its gate, and say so of its reports."""
    given = vars(config.option)
    if given.get("benchmark_skip") or given.get("benchmark_disable"):
        return None
    remedy = "pytest-benchmark times nothing in a worker; run benchmarks with pytest --no-rig"
    if given.get("benchmark_compare_fail"):
        raise pytest.UsageError(f"--benchmark-compare-fail could never fail: {remedy}")
    if given.get("benchmark_only"):
        raise pytest.UsageError(f"--benchmark-only: {remedy}")
    asks = ("save", "autosave", "json", "compare", "histogram")
    return f"warning: {remedy}." if any(given.get(f"benchmark_{each}") for each in asks) else None


def is_forked(item: pytest.Item) -> bool:
    if not item.config.pluginmanager.has_plugin("pytest_forked"):
        return False
    return bool(item.config.getoption("forked") or item.get_closest_marker("forked"))


def before_tests(config: pytest.Config) -> None:
    """pytest-forked's forks could not report. Its tests get a worker each instead."""
    if config.pluginmanager.has_plugin("pytest_forked"):
        config.pluginmanager.unregister(name="pytest_forked")


def judges_at_the_end(config: pytest.Config) -> bool:
    """Say whether a known plugin's last hook goes by what only the workers know."""
    return bool(getattr(config.option, "fail_on_flaky", False))


def before_finish(config: pytest.Config) -> None:
    """Hand flaky's report over. It does so itself only with xdist, and as a session ends."""
    output = config.workeroutput  # type: ignore[attr-defined]
    if "flaky_report" in output:
        output["flaky_report"] = sys.modules[_FLAKY].PLUGIN.stream.getvalue()


def hear_workers_without_xdist(config: pytest.Config) -> None:
    """Have syrupy take its workers' reports, which it does by itself only if it finds xdist."""
    manager = config.pluginmanager
    syrupy: Any = sys.modules.get("syrupy")
    is_active = manager.is_registered(syrupy) and hasattr(syrupy, "DeferXDist")
    if is_active and not (manager.has_plugin("xdist") or manager.has_plugin("xdist.plugin")):
        manager.register(syrupy.DeferXDist())


def after_lost_worker(config: pytest.Config) -> None:
    """Keep syrupy from taking the snapshots that a lost worker used for unused ones."""
    if hasattr(config, "_syrupy"):
        config.option.disable_unused_snapshots = True
        config.option.no_cleanup = True


def take_flakys_report(config: pytest.Config, workeroutput: dict[str, Any]) -> None:
    manager = config.pluginmanager
    if "flaky_report" in workeroutput and not manager.has_plugin("flaky.xdist"):
        sys.modules[_FLAKY].PLUGIN.stream.write(workeroutput["flaky_report"])


def is_generated_by_hypothesis(item: pytest.Item) -> bool:
    return bool(getattr(getattr(item, "obj", None), "is_hypothesis_test", False))


def allow_repeats(item: pytest.Item) -> None:
    """Hypothesis refuses to run a method on a second instance, as a repeat needs."""
    function = getattr(item, "function", None)
    if function and (own := getattr(function, "_hypothesis_internal_use_settings", None)):
        excused = {sys.modules["hypothesis"].HealthCheck.differing_executors}
        lenient = type(own)(own, suppress_health_check=excused | set(own.suppress_health_check))
        _patches.HYPOTHESIS.put(function, _hypothesis_internal_use_settings=lenient)


def times_only_the_call(item: pytest.Item) -> bool:
    mark = item.get_closest_marker("timeout")
    said = mark.kwargs.get("func_only") if mark else None
    return bool(item.config.getini("timeout_func_only") if said is None else said)


def marked_timeout(item: pytest.Item) -> float | None:
    mark = item.get_closest_marker("timeout")
    value = mark and (mark.args[0] if mark.args else mark.kwargs.get("timeout"))
    try:
        return None if value is None else parse_duration(value)
    except ValueError as error:
        raise pytest.UsageError(f"{item.nodeid}: timeout(): {error}") from None


def has_timed_out(report: pytest.TestReport) -> bool:
    crash = getattr(report.longrepr, "reprcrash", None) if report.failed else None
    return "from pytest-timeout" in getattr(crash, "message", "")


class TimeoutBridge:
    """Lets pytest-timeout's limit rule where it comes first, and keeps it from outside too."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._settings = settings
        self._running = False

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        if any(mark.kwargs.get("timeout") is not None for mark in item.iter_markers("rig")):
            return True
        if self._settings.timeout_is_ours and marked_timeout(item) is None:
            return True
        # Its signal fails the test and runs the teardown, so that gets the first chance. Its
        # thread would call os._exit, which reads as a crash.
        by_signal = settings.method == "signal"
        self._running = True
        self._link.send(Deadline(settings.timeout, _TIME_TO_FAIL if by_signal else 0))
        return None if by_signal else True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._running:
            self._running = False
            self._link.send(Deadline(None))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo is not None and has_timed_out(report):
            frames = (frame for frame, _ in traceback.walk_tb(call.excinfo.tb))
            for sentence in locks.awaited(frames):
                report.longrepr.addsection("torchrig", sentence)
        return report
