"""The children's part in `--seeds`: saying what each test has drawn."""

import contextlib
from collections.abc import Iterator

import pytest

from torchrig._pytest.compat import peers, private
from torchrig._pytest.features.seeds import RESEED
from torchrig._pytest.features.seeds.draws import DrawWatch
from torchrig._pytest.features.seeds.findings import Drawn, LookForDraws
from torchrig._pytest.features.seeds.reseeding import Reseeding
from torchrig._pytest.hooks import ChildContext, ChildPart
from torchrig._pytest.messages import Confirm
from torchrig._records.status import Draws
from torchrig._schedule.events import Run
from torchrig._schedule.findings import first_of


class DrawReporter(ChildPart):
    """Watches the generators from before the first conftest, and reports on each test."""

    def __init__(self, context: ChildContext) -> None:
        super().__init__(context)
        reseeding = Reseeding(context.seeds) if context.settings[RESEED] else None
        self._watch = DrawWatch(reseeds=reseeding is not None)
        if reseeding is not None:
            reseeding.on_numpy_generator = self._watch.vary
        context.seeds.watch_draws(self._watch)
        self._fixture_names: set[str] = set()
        self._is_rerun = False
        self._stops_at_a_draw = False
        self._has_drawn = False

    def rig_before_tests(self) -> None:
        self.context.config.pluginmanager.register(self)
        self._watch.is_importing = False

    @contextlib.contextmanager
    def rig_around_import(self) -> Iterator[None]:
        self._watch.is_importing = True
        yield
        self._watch.is_importing = False

    def rig_before_test(self, item: pytest.Item, order: Run | Confirm) -> None:
        self._is_rerun = order.unseen
        self._stops_at_a_draw = first_of(LookForDraws, order.checks) is not None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> None:
        self._fixture_names = private.fixture_names(item)

    def _drawn_unseen(self, item: pytest.Item) -> Draws:
        """Say what was drawn for a test, though not from a generator that was watched as it ran."""
        if self._is_rerun:  # This worker may have imported the file, and the collector not.
            file = self.context.catalogue.addresses[item].file
            return self.context.seeds.drawn_at_import(file)
        return Draws.FIXED if peers.is_generated_by_hypothesis(item) else Draws.NOTHING

    def rig_findings(self, item: pytest.Item, *, has_raised: bool) -> list[Drawn]:
        seen = self.context.seeds.drawn_by_test(lambda each: each.argname in self._fixture_names)
        draws = max(seen, self._drawn_unseen(item))
        varies = draws is Draws.VARYING
        finding = Drawn(
            draws=draws,
            follows_a_draw=self._has_drawn,
            must_be_last=varies and self._stops_at_a_draw,
        )
        self._has_drawn |= varies
        return [finding]
