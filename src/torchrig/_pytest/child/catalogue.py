"""The collected items of one process, under addresses that hold in every other."""

import functools
import os
from collections import Counter
from collections.abc import Generator, Iterable
from pathlib import Path
from time import perf_counter

import pytest

from torchrig._probes.seeds import Seeds
from torchrig._process.link import Link
from torchrig._pytest.messages import Collecting, Launch, Role
from torchrig._records.shards import steady
from torchrig._schedule.events import Address


class NotCollectedError(Exception):
    """This process has no such test, for the reason given if that is known."""


def _verdict_marks(item: pytest.Item) -> tuple[str, ...]:
    names = (mark.name for mark in item.iter_markers())
    return tuple(sorted(name for name in names if name in ("skip", "skipif", "xfail")))


@functools.cache
def _relative(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


def _file_of(node: pytest.Item | pytest.Collector) -> str:
    """Give its path from the root folder, which is the same on every machine."""
    file = node.getparent(pytest.File)  # type: ignore[type-abstract]
    return _relative(node.path if file is None else file.path, node.config.rootpath)


class Catalogue:
    """A plugin. When lazy, it imports a file only once one of its tests is wanted."""

    def __init__(self, link: Link, launch: Launch, seeds: Seeds) -> None:
        self._link = link
        self._launch = launch
        self._seeds = seeds
        self._lazy = launch.role is Role.LAZY_WORKER
        self._put_off: dict[str, list[pytest.File]] = {}
        self._open: list[str] = []
        self._arrivals: list[pytest.Item] = []
        self._items: dict[tuple[str, str, int], pytest.Item] = {}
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
                with self._seeds.importing(_file_of(collector)):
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
        if self._launch.role is Role.COLLECTOR:
            self._link.send(Collecting(nodeids[-1] if nodeids else None))

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if (evidence := self._launch.broken.get(collector.nodeid)) is not None:
            return pytest.CollectReport(collector.nodeid, "failed", evidence, None, rig_fault=True)
        if self._lazy and isinstance(collector, pytest.File):
            self._put_off.setdefault(_file_of(collector), []).append(collector)
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._arrivals.append(item)

    def _index(self, selected: Iterable[pytest.Item]) -> None:
        """Address items in the order that they arrived, which no plugin has shuffled."""
        seen: Counter[tuple[str, str]] = Counter()
        for item in dict.fromkeys([*self._arrivals, *selected]):
            file, name = key = _file_of(item), steady(item.nodeid)
            self.addresses[item] = Address(item.nodeid, seen[key], file, _verdict_marks(item))
            self._items[file, name, seen[key]] = item
            seen[key] += 1
        self._arrivals.clear()

    def must_import(self, address: Address) -> bool:
        return address.file in self._put_off

    def import_file(self, address: Address) -> None:
        session, self._lazy = self._session, False
        items = [
            item for file in self._put_off.pop(address.file) for item in session.genitems(file)
        ]
        # For the markers that hooks add. What runs, and in which order, is already decided.
        session.config.hook.pytest_collection_modifyitems(
            session=session, config=session.config, items=items
        )
        session.items += items
        self._index(items)

    def find(self, address: Address) -> pytest.Item:
        item = self._items.get((address.file, steady(address.id), address.occurrence))
        if item is None:
            raise NotCollectedError(self._errors.get(address.file, ""))
        is_lazy = self._launch.role is Role.LAZY_WORKER
        if is_lazy and self.addresses[item].verdict_marks != address.verdict_marks:
            raise NotCollectedError("its markers depend on the other files")
        return item
