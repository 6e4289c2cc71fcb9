"""Saving coverage as a worker goes, so that a crash costs no finished test's."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest

from torchrig import _patches
from torchrig._process.link import Link
from torchrig._pytest.messages import Shipment


def engine(config: pytest.Config) -> Any:
    """Return pytest-cov's, or None if nothing is being measured."""
    return getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)


def _started_by_itself(config: pytest.Config) -> Any:
    """Return the Coverage that `coverage run` has started in this process, if it has."""
    module = sys.modules.get("coverage")
    return None if module is None or engine(config) else module.Coverage.current()


def is_measured(config: pytest.Config) -> bool:
    return bool(engine(config) or _started_by_itself(config))


def warning(config: pytest.Config) -> str | None:
    if _started_by_itself(config) and not any(
        name.startswith("COVERAGE_PROCESS_") for name in os.environ
    ):
        return (
            "warning: coverage.py does not follow subprocesses, so it measured no test. Set "
            "`patch = subprocess` under [run] and then run `coverage combine`, or use --cov."
        )
    return None


def before_collection(config: pytest.Config) -> None:
    if (found := engine(config)) is not None:
        _patches.COVERAGE.put(found.cov, _warn_no_data=False, _warn_unimported_source=False)


def before_session(config: pytest.Config) -> None:
    """In a worker pytest-cov starts a second engine, and would wake the first for `no_cover`."""
    if (found := engine(config)) is not None:
        found.pause()


class Saver:
    """Writes one process's coverage out at the moments that matter."""

    def __init__(self, config: pytest.Config, link: Link, *, ships: bool) -> None:
        """One that `ships` sends the data to a controller on another machine."""
        self._engine = engine(config)
        self._coverage = self._engine.cov if self._engine else _started_by_itself(config)
        self._has_contexts = config.pluginmanager.has_plugin("_cov_contexts")
        self._link = link
        self._ships = ships and self._engine is not None
        self._saved: dict[str, set[object]] = {}
        self._files = 0

    def save(self) -> None:
        if self._coverage is None:
            return
        # Not Coverage.save(): that also searches the source tree, and renames the file by a
        # hash that some versions do not update, so that combining takes it for a duplicate.
        collector = self._coverage._collector
        if not (self._has_contexts or self._coverage.config.dynamic_context):
            for file, lines in collector.data.copy().items():  # A write is slow, and few are new.
                lines -= (saved := self._saved.setdefault(file, set())) & lines
                saved |= lines
            if not any(collector.data.copy().values()) and len(self._saved) == self._files:
                return
            self._files = len(self._saved)
        if (collector.flush_data() or self._has_contexts) and self._ships:
            self._link.post(Shipment("coverage", "", self._coverage._data.dumps()))

    def leave_context(self) -> None:
        """What an import runs belongs to no test."""
        if self._has_contexts and self._engine is not None:
            self._engine.cov.switch_context("")

    def switch_off(self) -> None:
        """A repeat can take lines that plain pytest never would."""
        if self._engine is not None:
            self._engine.pause()
        self._engine = self._coverage = None


def add_remote(config: pytest.Config, shipment: Shipment, their_root: str, our_root: str) -> None:
    """Add data from another machine to the controller's own: a dump or, if named, a whole file."""
    import coverage

    def mapped(path: str) -> str:
        return our_root + path.removeprefix(their_root) if path.startswith(their_root) else path

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.suppress(coverage.exceptions.DataError),
    ):
        theirs = coverage.CoverageData(str(Path(folder, "data")))
        if shipment.name:  # It may be half written, by a process that was killed.
            Path(folder, "data").write_bytes(shipment.data)
            theirs.read()
        else:
            theirs.loads(shipment.data)
        engine(config).cov._data.update(theirs, map_path=mapped)
