"""The results that a worker's hooks find in pytest's terminal reporter."""

from collections import UserList
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import pytest

from torchrig._process.link import Link
from torchrig._pytest import wire
from torchrig._pytest.messages import AskResults


class _Fetched(UserList[Any]):
    """A list of known length, whose entries are fetched when one is first needed."""

    def __init__(self, length: int, fetch: Callable[[], list[Any]]) -> None:
        self._length = length
        self._fetch = fetch

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self._fetch()

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self._length

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __add__(self, other: Iterable[Any]) -> Any:
        return [*self.data, *other]

    def __radd__(self, other: Iterable[Any]) -> Any:
        return [*other, *self.data]

    def copy(self) -> Any:
        return self.data.copy()


def of_the_run(config: pytest.Config, link: Link) -> dict[str, Any]:
    """Ask the controller for the results of all the workers, in the shape of a reporter's stats."""

    def fetch(category: str) -> list[Any]:
        link.send(AskResults(category))
        return [wire.unpack_result(config, each) for each in link.receive()]

    link.send(AskResults(None))
    counts: dict[str, int] = link.receive()
    return {name: _Fetched(count, partial(fetch, name)) for name, count in counts.items()}


class MuteReporter:
    """pytest's terminal reporter without its hooks: it writes only what others ask it to."""

    def __init__(self, reporter: object) -> None:
        vars(self).update(_reporter=reporter, _get_stats=None)

    def get_stats_from(self, get_stats: Callable[[], dict[str, Any]]) -> None:
        """Have the first use of the reporter replace its results."""
        vars(self)["_get_stats"] = get_stats

    def __getattr__(self, name: str) -> Any:
        if self._get_stats is not None and name in ("stats", "getreports"):
            self._reporter.stats = self._get_stats()
            vars(self)["_get_stats"] = None
        return getattr(self._reporter, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._reporter, name, value)
