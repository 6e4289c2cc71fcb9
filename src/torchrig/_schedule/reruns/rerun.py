"""A run of a test that is not reported as the test's own, and its result."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchrig._records.run import Outcome
from torchrig._schedule.bundles import Bond
from torchrig._schedule.events import Circumstances, Test
from torchrig._schedule.findings import Finding

ABSENT = "it was not collected"


class Rerun(NamedTuple):
    """A question: how does this test go in these circumstances, after those tests?"""

    test: Test
    circumstances: Circumstances
    after: Sequence[Test] = ()
    is_isolated: bool = False
    """No other rerun shares its worker."""


class Frame(NamedTuple):
    file: str
    function: str
    text: str
    occurrence: int
    """How many earlier lines of its function are the same. A number would not survive edits."""


class Symptom(NamedTuple):
    """One failure: of a phase or a subtest, on one rank."""

    outcome: Outcome
    phase: str
    message: str
    """All of it, with the exceptions that it came from."""
    subtest: str = ""
    rank: int | None = None
    exception: str = ""
    frames: Sequence[Frame] = ()
    """Outermost first."""
    line: str = ""
    """The test's own, as `path:number`."""
    headline: str = ""
    output: str = ""


class RerunResult(NamedTuple):
    """Every failure of one run of a test. With none, it passed, unless it did not run."""

    symptoms: Sequence[Symptom] = ()
    why_not_run: str = ""
    findings: Sequence[Finding] = ()
    has_failed_a_check: bool = False
    """A feature has failed it, so it must be checked again if it is to fail again."""

    @property
    def has_passed(self) -> bool:
        return not (self.symptoms or self.why_not_run)


def _scheduled(test: Test, rerun: Rerun, name: str, *, is_in_a_chain: bool) -> Test:
    """The reruns of a file are scheduled as a file of their own, with the name given."""
    placement = test.placement
    bonds = [
        bond._replace(name=f"{bond.name} {name}") if bond.kind == "scope" else bond
        for bond in placement.bonds
    ]
    if is_in_a_chain:
        bonds.append(Bond("scope", name))
    return test._replace(
        rerun=rerun.circumstances,
        placement=placement._replace(file=name, bonds=tuple(bonds), slow=False),
        isolate="test" if rerun.is_isolated and not rerun.after else test.isolate,
    )


def as_tests(reruns: Iterable[Rerun]) -> tuple[list[Test], list[int]]:
    """Return the tests to run, and each rerun's position among them.

    Reruns that are placed in one file follow each other, and share the tests before them.
    """
    asked = list(reruns)
    names = [
        f"{each.test.placement.file} {each.circumstances} {number if each.is_isolated else ''}"
        for number, each in enumerate(asked)
    ]
    chains = {name for name, each in zip(names, asked, strict=True) if each.after}
    tests: list[Test] = []
    positions = []
    placed: dict[object, int] = {}
    for name, rerun in zip(names, asked, strict=True):
        for test in (*rerun.after, rerun.test):
            if (name, test.address) not in placed:
                placed[name, test.address] = len(tests)
                unchecked = test if test is rerun.test else test.unchecked()
                tests.append(_scheduled(unchecked, rerun, name, is_in_a_chain=name in chains))
        positions.append(placed[name, rerun.test.address])
    return tests, positions
