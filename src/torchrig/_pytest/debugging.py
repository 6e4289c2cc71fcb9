"""`--pdb` and `--trace`, under which tests run in pytest's own process, with a worker's seeds."""

import random
from collections.abc import Generator
from functools import partial
from typing import Any

import pytest

from torchrig._probes.seeds import Seeds
from torchrig._pytest.compat import peers, private
from torchrig._pytest.option_parsers import whole_number
from torchrig._records.paths import relative


def _file_of(node: pytest.Item | pytest.Collector) -> str:
    return relative(node.path, node.config.rootpath)


class SeededInProcess:
    """Seeds each import, fixture and test as a worker would. Make it before any conftest loads."""

    def __init__(self, given: object) -> None:
        """`given` is the seed as it was typed or configured, if it was."""
        if given in (None, ""):
            given = random.SystemRandom().randrange(10**6)
        try:
            self._seeds = Seeds(whole_number(0)(given))
        except ValueError as error:
            raise pytest.UsageError(f"--seed: {error}") from None

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        peers.share_seed(config, self._seeds.seed)
        return (yield)

    def pytest_report_header(self) -> str:
        return f"torchrig: seed {self._seeds.seed}"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        if not isinstance(collector, pytest.File):
            return (yield)
        with self._seeds.importing(_file_of(collector)):
            return (yield)

    def pytest_collection_finish(self) -> None:
        self._seeds.finish_collection()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._seeds.start_test(item.nodeid, _file_of(item))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        request.addfinalizer(partial(self._seeds.torn_down, fixturedef))
        with self._seeds.setting_up(fixturedef, private.fixture_instance_name(fixturedef, request)):
            return (yield)
