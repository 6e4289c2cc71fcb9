"""Choosing the next commit to try, in a history that may have merges."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass
class Bisection:
    """One search. The last commit is taken to be bad, and those outside `parents` to be good."""

    parents: Mapping[str, Sequence[str]]
    """Each commit comes after its parents."""
    is_bad: dict[str, bool | None] = field(default_factory=dict)
    """None for a commit that could not be tried."""

    def _reached_from(self, commits: Iterable[str]) -> set[str]:
        found, pending = set(), list(commits)
        while pending:
            if (commit := pending.pop()) in self.parents and commit not in found:
                found.add(commit)
                pending += self.parents[commit]
        return found

    @property
    def suspects(self) -> list[str]:
        """Those that may be the first bad one. The last of them is bad."""
        first = next((each for each in self.parents if self.is_bad.get(each)), [*self.parents][-1])
        good = self._reached_from(each for each, is_bad in self.is_bad.items() if is_bad is False)
        left = self._reached_from([first]) - good
        return [each for each in self.parents if each in left]

    @property
    def last_good(self) -> list[str]:
        suspects = self.suspects
        return sorted({parent for each in suspects for parent in self.parents[each]} - {*suspects})

    def next(self, count: int = 1) -> set[str]:
        """Pick up to `count` that cut the suspects into equal parts."""
        suspects = self.suspects[:-1]
        untried = [n for n, each in enumerate(suspects) if each not in self.is_bad]
        cuts = [(len(suspects) + 1) * part / (count + 1) - 1 for part in range(1, count + 1)]
        return {suspects[min(untried, key=lambda n: abs(n - cut))] for cut in cuts if untried}
