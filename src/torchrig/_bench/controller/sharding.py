"""Choosing one shard's benchmark cases."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torchrig._bench import cases
from torchrig._records.bench import CaseInfo
from torchrig._records.shards import Shard
from torchrig._schedule import shards
from torchrig._schedule.bundles import Costs, Placement
from torchrig._schedule.costs import expected_seconds


class Share:
    """The cases that are left after each split in turn."""

    def __init__(
        self,
        listed: Iterable[tuple[str, CaseInfo]],
        splits: Sequence[Shard],
        known: Mapping[str, float],
    ) -> None:
        self._files: dict[str, str] = {}
        self._taken: dict[str, dict[object, str]] = defaultdict(dict)
        for file, info in listed:
            self._files[info.shard_key] = file
            self._taken[file][cases.key(info)] = info.location
        names = sorted(self._files)
        for shard in splits:
            places = [Placement(name.partition("::")[0]) for name in names]
            costs = Costs(expected_seconds(names, known), {})
            chosen = shards.split(names, places, costs, shard.count)
            names = [name for name, n in zip(names, chosen, strict=True) if n == shard.index - 1]
        self._own = set(names)
        self._takes_unlisted = all(shard.index == 1 for shard in splits)
        self._own_files = {self._files[name] for name in names}

    @property
    def elsewhere(self) -> list[str]:
        return sorted(self._files.keys() - self._own)

    def has(self, info: CaseInfo) -> bool:
        """The first shard also takes the cases that only a baseline has."""
        key = info.shard_key
        return key in self._own or (self._takes_unlisted and key not in self._files)

    def taken_by(self, file: str) -> dict[object, str]:
        """Return the ids of a file that is passed over, since later files must not reuse them."""
        return self._taken[file]

    def needs(self, file: str) -> bool:
        """A file that listed nothing may have a fault, which every shard should report."""
        return self._takes_unlisted or file in self._own_files or file not in self._taken
