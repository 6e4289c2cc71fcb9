"""The collected items of one process, under addresses that hold in every other."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from time import perf_counter

import pytest

from torchrig._probes.imports import at_each_import
from torchrig._probes.seeds import Seeds
from torchrig._process.link import Link
from torchrig._pytest.child import parameters
from torchrig._pytest.messages import Collecting, Launch, Role
from torchrig._records.paths import relative
from torchrig._records.shards import steady
from torchrig._schedule.events import Address

_SECONDS_BETWEEN_NEWS = 0.5


class NotCollectedError(Exception):
    """This process has no such test, for the reason given if that is known."""


def _marks(item: pytest.Item) -> tuple[tuple[str, ...], int]:
    names = [mark.name for mark in item.iter_markers()]
    deciding = sorted(name for name in names if name in ("skip", "skipif", "xfail"))
    return tuple(deciding), names.count("rig")


def _key(address: Address) -> tuple[str, str, int]:
    """What a test is found by in every process."""
    return address.file, steady(address.id), address.occurrence


def _family(address: Address) -> tuple[str, str, str]:
    """What a test shares with one of the same values, whatever their numbers in its id."""
    return address.file, re.sub(r"(?<=[^\W\d])\d+(?=[-\]])", "", steady(address.id)), address.values


@functools.cache
def _relative(path: Path, root: Path) -> str:
    return relative(path, root)


def _file_of(node: pytest.Item | pytest.Collector) -> str:
    """Give its path from the root folder, which is the same on every machine."""
    file = node.getparent(pytest.File)  # type: ignore[type-abstract]
    return _relative(node.path if file is None else file.path, node.config.rootpath)


class Catalogue:
    """Finds items by address. When lazy, it imports a file only once a test of it is wanted."""

    def __init__(self, link: Link, launch: Launch, seeds: Seeds) -> None:
        self._link = link
        self._launch = launch
        self._seeds = seeds
        self._lazy = launch.role is Role.LAZY_WORKER
        self._put_off: dict[str, list[pytest.File]] = {}
        self._open: list[str] = []
        self._arrivals: list[pytest.Item] = []
        self._items: dict[tuple[str, str, int], pytest.Item] = {}
        self._by_values: dict[object, list[pytest.Item]] = {}
        self._announced_at = 0.0
        self._pid = os.getpid()
        self._announces = launch.role is Role.COLLECTOR
        self.left_out: frozenset[Address] = frozenset()
        self.choose_left_out: Callable[[list[pytest.Item]], frozenset[Address]] | None = None
        """The collector's. Other processes are told what it chose."""
        self._occurrences: Counter[tuple[str, str]] = Counter()
        self.files: dict[str, None] = {}
        self._errors: dict[str, str] = {}
        self.import_seconds: dict[str, float] = {}
        self.addresses: dict[pytest.Item, Address] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        self._session = session
        broken = {
            session.config.rootpath / nodeid.partition("::")[0] for nodeid in self._launch.broken
        }
        for position, argument in enumerate(session.config.args):
            path = argument.partition("::")[0]
            # pytest takes a test that it cannot find in a file for a wrong argument.
            if self._lazy or (session.startpath / path).resolve() in broken:
                session.config.args[position] = path
        with at_each_import(self._announce_progress):
            result = yield
        self._seeds.finish_collection()
        self._index(session.items)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_make_collect_report")
    def pytest_announce_collector(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        __tracebackhide__ = True
        self._announce([*self._open, collector.nodeid])
        try:
            if isinstance(collector, pytest.File):
                started = perf_counter()
                self.files[file := _file_of(collector)] = None
                with self._seeds.importing(file):
                    report = yield
                self.import_seconds[collector.nodeid] = round(perf_counter() - started, 6)
            else:
                report = yield
        except (SystemExit, KeyboardInterrupt):
            error = collector.repr_failure(pytest.ExceptionInfo.from_current())
            report = pytest.CollectReport(collector.nodeid, "failed", error, None, rig_fault=True)
        finally:
            self._announce(self._open[:-1])
        excinfo = getattr(getattr(report, "call", None), "excinfo", None)
        if excinfo is not None and excinfo.errisinstance(SystemExit):  # Early pytest 8 catches it.
            vars(report)["rig_fault"] = True
        if report.outcome != "passed":
            self._errors[_file_of(collector)] = report.longreprtext
        return report

    def _announce(self, nodeids: list[str]) -> None:
        self._open = nodeids
        self._announced_at = perf_counter()
        if self._announces:
            self._link.send(Collecting(nodeids[-1] if nodeids else None))

    def _announce_progress(self) -> None:
        if perf_counter() - self._announced_at > _SECONDS_BETWEEN_NEWS and os.getpid() == self._pid:
            self._announce(self._open)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        evidence = self._launch.broken.get(collector.nodeid)
        if evidence is not None:
            return pytest.CollectReport(collector.nodeid, "failed", evidence, None, rig_fault=True)
        if self._lazy and isinstance(collector, pytest.File):
            self._put_off.setdefault(_file_of(collector), []).append(collector)
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Deselect what torchrig leaves out, after every other choice and before the last word."""
        if self.choose_left_out is not None or self.left_out:
            self._index(session.items)
            if self.choose_left_out is not None:
                self.left_out = self.choose_left_out(session.items)
            self._deselect(session)
        return (yield)

    def _deselect(self, session: pytest.Session) -> None:
        keys = set(map(_key, self.left_out))
        kept: list[pytest.Item] = []
        deselected: list[pytest.Item] = []
        for item in session.items:
            group = deselected if _key(self.addresses[item]) in keys else kept
            group.append(item)
        if deselected:
            session.config.hook.pytest_deselected(items=deselected)
            session.items[:] = kept

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._arrivals.append(item)

    def _index(self, selected: Iterable[pytest.Item]) -> None:
        """Address items in the order that they arrived, which no plugin has shuffled."""
        for item in dict.fromkeys([*self._arrivals, *selected]):
            if item in self.addresses:
                continue
            file = _file_of(item)
            occurrence = self._occurrences[file, steady(item.nodeid)]
            self._occurrences[file, steady(item.nodeid)] += 1
            address = Address(item.nodeid, occurrence, file, *_marks(item), parameters.digest(item))
            self.addresses[item] = address
            if address.values:
                self._by_values.setdefault(_family(address), []).append(item)
            self._items[_key(address)] = item
        self._arrivals.clear()

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def must_import(self, file: str) -> bool:
        return file in self._put_off

    def import_file(self, file: str) -> None:
        session = self._session
        self._lazy = False
        self._announces = True
        with at_each_import(self._announce_progress):
            items = [item for each in self._put_off.pop(file) for item in session.genitems(each)]
        # For the markers that hooks add. What runs, and in which order, is already decided.
        session.config.hook.pytest_collection_modifyitems(
            session=session, config=session.config, items=items
        )
        session.items += items
        self._index(items)

    def find(self, address: Address) -> pytest.Item:
        item = self._items.get(_key(address))
        if item is None:
            raise NotCollectedError(self._errors.get(address.file, ""))
        # With none alike, its values are this process's own, as a temporary path is.
        if self.addresses[item].values != address.values and (
            alike := self._by_values.get(_family(address))
        ):
            if len(alike) > 1:
                raise NotCollectedError(
                    "its id stands for other parameters here; sort those that come from a set"
                )
            item = alike[0]
        is_lazy = self._launch.role is Role.LAZY_WORKER
        if is_lazy and self.addresses[item].verdict_marks != address.verdict_marks:
            raise NotCollectedError("its markers depend on the other files")
        return item
