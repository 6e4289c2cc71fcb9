"""From the reasons that tests have of their own to the list that a run begins with."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from torchrig._pytest.features.changed.controller import selecting
from torchrig._pytest.features.changed.controller.differences import in_words
from torchrig._pytest.features.changed.controller.judging import Judgement
from torchrig._pytest.features.changed.controller.neighbours import Neighbours
from torchrig._pytest.features.changed.controller.selecting import Reason, Urgency
from torchrig._records.inputs import Slot
from torchrig._records.units import counted
from torchrig._schedule.bundles import Bond, Placement
from torchrig._schedule.events import Test

_MOST_REASONS = 8


def needed_for(slot: Slot) -> Reason:
    """Return the reason of a test that runs only because another could see what it leaves."""
    return Reason(Urgency.OTHER, f"it changes {in_words(slot)} for a test that runs")


def with_those_needed(
    placements: Sequence[Placement], neighbours: Neighbours, chosen: dict[int, Reason]
) -> dict[int, Reason]:
    """Add the tests that the chosen ones need before them or with them, and that those need."""
    count = 0
    while len(chosen) > count:
        count = len(chosen)
        chosen = selecting.with_their_groups(placements, chosen)
        for index, slot in neighbours.needed_by(chosen).items():
            chosen.setdefault(index, needed_for(slot))
    return chosen


def choose(tests: Sequence[Test], judgement: Judgement) -> dict[int, Reason]:
    """Return the tests that a run begins with, in their order."""
    own = {index: reason for index, reason in enumerate(judgement.reasons) if reason}
    placements = [test.placement for test in tests]
    chosen = with_those_needed(placements, judgement.neighbours, own)
    changed = [index for index, reason in own.items() if reason.urgency is not Urgency.FAILED]
    related = judgement.neighbours.related(chosen, changed)
    related.update(index for index in chosen if related and placements[index].bonds)
    related.update(_new_before_a_failure(tests, chosen))
    return selecting.in_order(chosen, related)


def _new_before_a_failure(tests: Sequence[Test], chosen: dict[int, Reason]) -> set[int]:
    """Return the new tests that may prepare the way for a failed one of their file, with those."""
    found: set[int] = set()
    new_in_file: dict[str, list[int]] = defaultdict(list)
    for index in sorted(chosen):
        new = new_in_file[tests[index].address.file]
        if chosen[index].urgency is Urgency.NEW:
            new.append(index)
        elif chosen[index].urgency is Urgency.FAILED and new:
            found.update(new)
            found.add(index)
    return found


def kept_together(tests: Sequence[Test], judgement: Judgement, chosen: Sequence[int]) -> list[Test]:
    """Tie related tests, since a few are more likely to be parted than a whole file is."""
    neighbours = judgement.neighbours
    is_chosen = set(chosen)
    partial = {test.address.file for index, test in enumerate(tests) if index not in is_chosen}
    partial.update(tests[i].address.file for i in chosen if judgement.keys[i] in judgement.failed)
    slots: dict[int, set[Slot]] = defaultdict(set)
    for index in (each for each in chosen if tests[each].address.file in partial):
        for slot in neighbours.seen_by(index):
            nearest = neighbours.before(index, slot)[-1]
            if tests[nearest].address.file == tests[index].address.file:
                slots[index].add(slot)
                slots[nearest].add(slot)

    def tied(index: int) -> Test:
        test = tests[index]
        bonds = (Bond("scope", f"{test.address.file} {slot}") for slot in sorted(slots[index]))
        return test._replace(
            placement=test.placement._replace(bonds=(*test.placement.bonds, *bonds))
        )

    return [tied(index) if index in slots else tests[index] for index in chosen]


def tally(reasons: Sequence[Reason]) -> Iterator[str]:
    """Yield the summary's lines on why tests ran."""
    counts = Counter(each.text for each in reasons).most_common()
    yield "Why --changed ran tests:"
    for text, count in counts[:_MOST_REASONS]:
        yield f"{count:6}  {text}"
    rest = counts[_MOST_REASONS:]
    if rest:
        yield f"{sum(count for _, count in rest):6}  for {counted(len(rest), 'other reason')}"
