"""Choosing the next commit to try, in a history that may have merges."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

_Subject = TypeVar("_Subject")


@dataclass
class Bisection:
    """One search. The last commit is taken to be bad, and those outside `parents` to be good."""

    parents: Mapping[str, Sequence[str]]
    """Each commit comes after its parents."""
    is_bad: dict[str, bool | None] = field(default_factory=dict)
    """None for a commit that could not be tried."""

    def _reached_from(self, commits: Iterable[str]) -> set[str]:
        found = set()
        pending = list(commits)
        while pending:
            commit = pending.pop()
            if commit in self.parents and commit not in found:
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


def narrow_down(
    searches: Mapping[_Subject, Bisection],
    are_bad: Callable[[list[tuple[str, _Subject]]], Sequence[bool | None]],
    *,
    commits_at_once: int = 1,
    most_passed_over: int | None = None,
) -> None:
    """Try commits until no search can learn more. A commit that one wants is tried for all.

    `are_bad` gets a round of commits, each with a test or a case, and answers for each.
    """
    while True:
        wanted: set[str] = set()
        for search in searches.values():
            passed_over = list(search.is_bad.values()).count(None)
            if most_passed_over is None or passed_over < most_passed_over:
                wanted |= search.next(commits_at_once)
        if not wanted:
            return
        questions = [
            (commit, subject)
            for subject, search in searches.items()
            for commit in search.suspects[:-1]
            if commit in wanted and commit not in search.is_bad
        ]
        for (commit, subject), is_bad in zip(questions, are_bad(questions), strict=True):
            searches[subject].is_bad[commit] = is_bad
