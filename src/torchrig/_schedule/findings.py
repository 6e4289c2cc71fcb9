"""What a feature attaches to a test, and what it learns of an attempt. The core only carries it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, TypeVar

if TYPE_CHECKING:
    from typing_extensions import Self

_Kind = TypeVar("_Kind")


class Check:
    """Asks a worker to look at a test more closely. A feature's subclass says at what.

    A checked test is never sent early, and its shared fixtures stay up until it has been judged.
    A test that is rerun on a baseline keeps its checks only if one of them has failed it.
    """

    marker_argument: ClassVar[str] = ""
    """The argument of `pytest.mark.rig` that asks for it, if one does."""
    is_made_under_each_seed: ClassVar[bool] = True

    @property
    def needs_device_sizes(self) -> bool:
        """Say whether the collector must measure each GPU, for the workers' sake."""
        return False


class Finding(ABC):
    """What a feature learnt of one attempt. It travels with the attempt's result."""

    bears_on_a_failure: ClassVar[bool] = False
    """If its test has failed, that must be looked into, as a suspicion is after a pass."""

    @classmethod
    @abstractmethod
    def across_ranks(cls, by_rank: Mapping[int, "Self"], shown_rank: int) -> "Self | None":
        """Make one finding of the ranks' own. The test's report is that of `shown_rank`."""

    @property
    def is_suspicion(self) -> bool:
        """Say whether it must be confirmed in another worker, by `LanePart.rig_confirm`."""
        return False

    @property
    def spoils_worker(self) -> bool:
        """Say whether no other test may follow in this worker."""
        return False


def all_of(kind: type[_Kind], things: Iterable[object]) -> list[_Kind]:
    return [each for each in things if isinstance(each, kind)]


def first_of(kind: type[_Kind], things: Iterable[object]) -> _Kind | None:
    for each in things:
        if isinstance(each, kind):
            return each
    return None


def merge_ranks(of_each_rank: Iterable[Iterable[Finding]], shown_rank: int) -> list[Finding]:
    """Return one finding of each kind. If a rank has several of a kind, its last one counts."""
    by_kind: dict[type[Finding], dict[int, Finding]] = {}
    for rank, findings in enumerate(of_each_rank):
        for finding in findings:
            by_kind.setdefault(type(finding), {})[rank] = finding
    merged = [kind.across_ranks(by_rank, shown_rank) for kind, by_rank in by_kind.items()]
    return [finding for finding in merged if finding is not None]
