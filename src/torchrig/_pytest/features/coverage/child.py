"""Saving coverage as a worker goes, so that a crash costs no finished test's."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pytest

from torchrig._pytest.compat import covering
from torchrig._pytest.features.coverage import SHIPMENT
from torchrig._pytest.hooks import ChildContext, ChildPart
from torchrig._pytest.messages import Confirm, Shipment
from torchrig._schedule.events import Run


class CoverageSaver(ChildPart):
    """Writes one process's coverage out at the moments that matter."""

    def __init__(self, context: ChildContext) -> None:
        super().__init__(context)
        self._saved_lines: dict[str, set[object]] = {}
        self._saved_files = 0
        self._is_off = False

    @cached_property
    def _engine(self) -> Any:
        """pytest-cov's. It is first asked for after collection, when that plugin has started."""
        return covering.engine(self.context.config)

    @cached_property
    def _coverage(self) -> Any:
        if self._engine is not None:
            return self._engine.cov
        return covering.started_by_itself(self.context.config)

    @cached_property
    def _has_contexts(self) -> bool:
        return self.context.config.pluginmanager.has_plugin("_cov_contexts")

    def rig_save(self) -> None:
        if self._is_off or self._coverage is None:
            return
        # Not Coverage.save(): that also searches the source tree, and renames the file by a
        # hash that some versions do not update, so that combining takes it for a duplicate.
        collector = self._coverage._collector
        counts_repeats = self._has_contexts or self._coverage.config.dynamic_context
        if not counts_repeats and not self._keep_only_new_lines(collector.data):
            return
        has_written = collector.flush_data()
        is_remote = self.context.settings.ray is not None and self._engine is not None
        if is_remote and (has_written or self._has_contexts):
            self.context.link.post(Shipment(SHIPMENT, "", self._coverage._data.dumps()))

    def _keep_only_new_lines(self, lines_by_file: dict[str, set[object]]) -> bool:
        """Drop the lines that have been saved, and say whether any is left. Writes are slow."""
        for file, lines in lines_by_file.copy().items():
            saved = self._saved_lines.setdefault(file, set())
            lines -= saved & lines
            saved |= lines
        has_new_files = len(self._saved_lines) != self._saved_files
        self._saved_files = len(self._saved_lines)
        return has_new_files or any(lines_by_file.copy().values())

    @contextlib.contextmanager
    def rig_around_import(self) -> Iterator[None]:
        """Leave the last test's context, since what an import runs belongs to no test."""
        if self._has_contexts and self._engine is not None and not self._is_off:
            self._engine.cov.switch_context("")
        yield

    def rig_before_test(self, item: pytest.Item, order: Run | Confirm) -> None:
        """Stop measuring at the first rerun, which can take lines that plain pytest never would."""
        if order.unseen and not self._is_off:
            self._is_off = True
            if self._engine is not None:
                self._engine.pause()
