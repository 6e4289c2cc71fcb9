"""Passing what was collected through the controller's own hooks, and into the run's record."""

import contextlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import pytest

from torchrig._pytest import wire
from torchrig._pytest.compat import private
from torchrig._pytest.controller.command import Command
from torchrig._pytest.controller.replay import failure_of
from torchrig._pytest.messages import Collected
from torchrig._records.ending import Ending
from torchrig._records.files import printable
from torchrig._records.run import CollectionError, RunRecord


def replay(
    session: pytest.Session, collected: Collected, record: RunRecord, faults: Mapping[str, Ending]
) -> int:
    """Return the number of errors that stop the run, as a crash in one file does not."""
    config, blocking = session.config, 0
    record.torch, record.leak_caveat = collected.torch, collected.leak_caveat
    record.imports_s = {printable(k): v for k, v in collected.import_seconds.items()}
    if record.shard is not None:
        record.shard.elsewhere = list(map(printable, collected.elsewhere))
    session.testscollected = len(collected.tests)
    for data in collected.reports:
        report = wire.unpack_report(config, data)
        if report.failed:
            _record_error(config, report, record, faults.get(report.nodeid))
            blocking += not hasattr(report, "rig_fault")
        config.hook.pytest_collectreport(report=report)
    for warned in collected.warnings:
        wire.replay_warning(config, warned)
    _remember_ids(config, collected)
    if (reporter := config.pluginmanager.get_plugin("terminalreporter")) is not None:
        _show(session, collected, reporter)
    return blocking


def _record_error(
    config: pytest.Config, report: pytest.CollectReport, record: RunRecord, ending: Ending | None
) -> None:
    if ending is not None:
        command = Command(config, record.seed).for_file(str(config.rootpath / report.fspath))
        report.longrepr = f"{report.longrepr}\n\nreproduce: {command}"
    failure = failure_of(report)
    if ending is not None:
        failure.outcome = ending.outcome
        failure.message = ending.headline("collection")
    record.collection_errors.append(CollectionError(id=printable(report.nodeid), failure=failure))


def _remember_ids(config: pytest.Config, collected: Collected) -> None:
    """Do what `--nf` does in a hook that only the collector runs."""
    if config.pluginmanager.has_plugin("nfplugin") and not config.option.collectonly:
        config.pluginmanager.unregister(name="nfplugin")
        known = set(config.cache.get("cache/nodeids", []))
        seen = {*(test.id for test in collected.tests), *collected.deselected}
        if not seen <= known:
            with contextlib.suppress(OSError):
                config.cache.set("cache/nodeids", sorted(known | seen))


def _show(session: pytest.Session, collected: Collected, reporter: Any) -> None:
    deselected = [SimpleNamespace(nodeid=nodeid) for nodeid in collected.deselected]
    private.announce_collection(reporter, len(collected.tests), deselected)
    for line in collected.lines:
        reporter.write_line(line)
    if collected.listing:
        reporter.write(("\n" if reporter.verbosity >= 0 else "") + collected.listing)
    if session.config.getini("console_output_style") == "times":
        stand_ins: list[Any] = [
            SimpleNamespace(nodeid=each.id, location=each.location) for each in collected.tests
        ]
        session.items = stand_ins
