"""The children's part in `--sanitize`. It loads the guards only once some test needs them."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

from torchrig._probes.native.building import UnavailableError
from torchrig._pytest import marker
from torchrig._pytest.features.sanitize import MARKER_ARGUMENT, SANITIZE, Fault
from torchrig._pytest.hooks import Around, ChildContext, ChildPart
from torchrig._pytest.messages import Confirm, News
from torchrig._schedule.events import Run
from torchrig._schedule.findings import Finding

if TYPE_CHECKING:
    from torchrig._pytest.child.device_watch import DeviceWatch
    from torchrig._pytest.child.ranks.rank import Rank
    from torchrig._pytest.features.sanitize.child.watch import GuardWatch


class Sanitizer(ChildPart):
    """Decides for each test whether it is sanitized."""

    def __init__(self, context: ChildContext) -> None:
        super().__init__(context)
        self._is_on = context.settings[SANITIZE]
        self._is_wanted = False
        """By the latest test."""
        self._is_a_rank = False
        self._watch: GuardWatch | None = None
        if self._is_on and (watch := self._started_watch) is not None:
            watch.begin_importing()

    @functools.cached_property
    def _started_watch(self) -> "GuardWatch | None":
        from torchrig._pytest.features.sanitize.child.watch import GuardWatch

        try:
            self._watch = GuardWatch(self.context)
        except UnavailableError as error:
            self.context.link.post(News(Fault(f"Tests ran unsanitized, though asked: {error}.")))
        return self._watch

    def rig_end_collection(self) -> None:
        if self._watch is not None:  # Later, the controller hears only workers.
            self._watch.end_importing()
            self._watch.begin_importing()

    def rig_before_tests(self) -> None:
        if self._watch is not None:
            self._watch.end_importing()

    def rig_begin_work(self, devices: "DeviceWatch | None", rank: "Rank | None") -> None:
        self._is_a_rank = rank is not None

    def rig_around_import(self) -> Around:
        if self._watch is None or not self._is_on:
            return super().rig_around_import()
        return self._watch.importing()

    def rig_before_test(self, item: pytest.Item, order: Run | Confirm) -> None:
        self._is_wanted = marker.arguments(item).get(MARKER_ARGUMENT, self._is_on)

    def rig_around_test(self, item: pytest.Item, order: Run) -> Around:
        watch = self._started_watch if self._is_wanted else self._watch
        if watch is None:
            return super().rig_around_test(item, order)
        if not self._is_wanted:
            return watch.excusing()
        return watch.testing(order.checks, is_a_rank=self._is_a_rank)

    def rig_around_late_teardown(self, item: pytest.Item) -> Around:
        if self._watch is None:
            return super().rig_around_late_teardown(item)
        return self._watch.tearing_down(item.nodeid) if self._is_wanted else self._watch.excusing()

    def rig_findings(self, item: pytest.Item, *, has_raised: bool) -> Iterable[Finding]:
        return () if self._watch is None else self._watch.take_findings()
