"""The children's part in `--changed`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pytest

from torchrig._pytest.features.changed import LOGS
from torchrig._pytest.features.changed.child.scopes import Scopes, shape_of
from torchrig._pytest.features.changed.findings import InputsSeen, Shape
from torchrig._pytest.features.changed.probes.reads import LOG_VARIABLE
from torchrig._pytest.hooks import Around, ChildContext, ChildPart
from torchrig._pytest.messages import News
from torchrig._records.inputs import Recorded
from torchrig._schedule.events import Run, Test

if TYPE_CHECKING:
    from torchrig._pytest.child.device_watch import DeviceWatch
    from torchrig._pytest.child.ranks.rank import Rank


class InputRecorder(ChildPart):
    """Tells the controller what each import, fixture, test and hook has depended on."""

    own_variables = (LOG_VARIABLE,)

    def __init__(self, context: ChildContext) -> None:
        super().__init__(context)
        logs = context.settings[LOGS]
        self._scopes = Scopes(context.config, logs, is_collector=context.is_collector)
        context.config.pluginmanager.register(self._scopes)

    def _post(self, recorded: Recorded | None) -> None:
        """Send the inputs that are no single test's."""
        if recorded is not None:
            self.context.link.post(News(recorded))

    def rig_describe(self, item: pytest.Item, marked: Mapping[str, Any], test: Test) -> Test:
        return test.with_detail(Shape(shape_of(item)))

    def rig_end_collection(self) -> None:
        self._post(self._scopes.end_collection())

    def rig_before_serving(self) -> None:
        self._scopes.recorder.stop_following_children()

    def rig_begin_work(self, devices: "DeviceWatch | None", rank: "Rank | None") -> None:
        self._scopes.begin_work()

    def rig_around_test(self, item: pytest.Item, order: Run) -> Around:
        return self._scopes.running(item)

    def rig_around_late_teardown(self, item: pytest.Item) -> Around:
        return self._scopes.running(item)

    def rig_findings(self, item: pytest.Item, *, has_raised: bool) -> list[InputsSeen]:
        self._post(self._scopes.recorder.take())
        observed = self._scopes.take()
        return [] if observed is None else [InputsSeen(observed)]

    def rig_end_work(self) -> None:
        self._scopes.end_work()

    def rig_end_session(self) -> None:
        self._post(self._scopes.end_session())
