"""Saving pytest-cov's data as a worker goes, so that a crash costs little of it."""

import contextlib
import tempfile
from pathlib import Path
from time import monotonic
from typing import Any

import pytest

from torchrig import _patches
from torchrig._process.link import Link
from torchrig._pytest.messages import Shipment

SECONDS_BETWEEN_SAVES = 2.0


def engine(config: pytest.Config) -> Any:
    """Return pytest-cov's, or None if nothing is being measured."""
    return getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)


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
        self._has_contexts = config.pluginmanager.has_plugin("_cov_contexts")
        self._link = link
        self._ships = ships
        self._saved_at = monotonic()

    def save(self) -> None:
        self._saved_at = monotonic()
        if self._engine is None:
            return
        # Not Coverage.save(): that also searches the source tree, and renames the file by a
        # hash that some versions do not update, so that combining takes it for a duplicate.
        coverage = self._engine.cov
        if (coverage._collector.flush_data() or self._has_contexts) and self._ships:
            self._link.post(Shipment("coverage", "", coverage._data.dumps()))

    def save_if_due(self, is_leaving_file: bool) -> bool:
        """Say whether all that has run is now saved."""
        is_due = monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES
        if is_due := is_due or is_leaving_file or (self._has_contexts and not self._ships):
            self.save()
        return is_due

    def leave_context(self) -> None:
        """What an import runs belongs to no test."""
        if self._has_contexts and self._engine is not None:
            self._engine.cov.switch_context("")

    def switch_off(self) -> None:
        """A repeat can take lines that plain pytest never would."""
        if self._engine is not None:
            self._engine.pause()
            self._engine = None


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
