"""Passing the collector's reports through the controller's own hooks, and into the record."""

import contextlib
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import msgspec
import pytest

from torchrig._pytest import wire
from torchrig._pytest.compat import private
from torchrig._pytest.controller.repeating.command import Command
from torchrig._pytest.controller.results import failure_of
from torchrig._pytest.messages import Collected
from torchrig._records.ending import Ending
from torchrig._records.files import printable
from torchrig._records.run import CollectionError, RunRecord


def report_collection(
    session: pytest.Session,
    collected: Collected,
    record: RunRecord,
    faults: Mapping[str, Ending],
    command: Command,
) -> int:
    """Return the number of errors that stop the run, as a crash in one file does not."""
    config = session.config
    blocking = 0
    record.torch = collected.torch
    record.imports_s = {printable(k): v for k, v in collected.import_seconds.items()}
    if record.shard is not None:
        record.shard.elsewhere = list(map(printable, collected.other_shards.tests))
        record.shard.parameters = collected.other_shards.parameters or msgspec.UNSET
    session.testscollected = len(collected.tests)
    for data in collected.reports.packed:
        report = wire.unpack_report(config, data)
        if report.failed:
            after_others = len(collected.files) > 1
            reproduce = command.for_file(report.fspath, after_others=after_others)
            _record_error(report, record, faults.get(report.nodeid), reproduce)
            if not hasattr(report, "rig_fault"):
                blocking += 1
        config.hook.pytest_collectreport(report=report)
    for warned in collected.reports.warnings:
        wire.report_warning(config, warned)
    _remember_ids(config, collected)
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is not None:
        _show_collection(session, collected, reporter)
    return blocking


def _record_error(
    report: pytest.CollectReport, record: RunRecord, ending: Ending | None, command: str
) -> None:
    if ending is not None:
        report.longrepr = f"{report.longrepr}\n\nreproduce: {command}"
    failure = failure_of(report)
    if ending is not None:
        failure.outcome = ending.outcome
        failure.message = ending.headline("collection")
    record.collection_errors.append(
        CollectionError(id=printable(report.nodeid), failure=failure, reproduce=command)
    )


def _remember_ids(config: pytest.Config, collected: Collected) -> None:
    """Do what `--nf` does in a hook that only the collector runs."""
    if config.pluginmanager.has_plugin("nfplugin") and not config.option.collectonly:
        config.pluginmanager.unregister(name="nfplugin")
        known = set(config.cache.get("cache/nodeids", []))
        seen = {*(test.id for test in collected.tests), *collected.reports.deselected}
        if not seen <= known:
            with contextlib.suppress(OSError):
                config.cache.set("cache/nodeids", sorted(known | seen))


def _show_collection(session: pytest.Session, collected: Collected, reporter: Any) -> None:
    deselected = [SimpleNamespace(nodeid=nodeid) for nodeid in collected.reports.deselected]
    private.announce_collection(reporter, len(collected.tests), deselected)
    for line in collected.reports.lines:
        reporter.write_line(line)
    if collected.reports.listing:
        if reporter.verbosity >= 0:
            reporter.write("\n")
        reporter.write(collected.reports.listing)
    if session.config.getini("console_output_style") == "times":
        stand_ins: list[Any] = [
            SimpleNamespace(nodeid=each.id, location=each.location) for each in collected.tests
        ]
        session.items = stand_ins
