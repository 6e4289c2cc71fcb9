"""The tests that turn out to be needed only once the chosen ones have run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.controller.results import Result
from torchrig._pytest.features.changed.controller.choosing import needed_for, with_those_needed
from torchrig._pytest.features.changed.controller.differences import in_words
from torchrig._pytest.features.changed.controller.judging import Judgement
from torchrig._pytest.features.changed.controller.learning import Tried, has_failed, key
from torchrig._pytest.features.changed.controller.selecting import Reason, Urgency
from torchrig._pytest.features.changed.controller.selection import Selection
from torchrig._pytest.features.changed.findings import observed_in
from torchrig._pytest.features.seeds import SEEDS
from torchrig._records.files import printable
from torchrig._records.inputs import Observed, Slot
from torchrig._schedule.events import Circumstances, Test
from torchrig._schedule.reruns.rerun import Rerun

_MOST_ROUNDS = 4


class FollowUp:
    """Each round runs some tests in one worker, in order. A failure there is the test's own."""

    def __init__(self, run: LiveRun, selection: Selection, inputs: Mapping[int, Observed]) -> None:
        """`inputs` is filled as the chosen tests run, by their places in the run's record."""
        self._run = run
        self._selection = selection
        self._inputs = inputs
        self._record = run.record
        self._tests = selection.tests
        self._indices = {key(test.address): index for index, test in enumerate(self._tests)}
        chosen = [self._indices[key(test.address)] for test in run.tests]
        self._chosen = chosen
        self._places = {index: place for place, index in enumerate(chosen)}
        """Where each test that has been reported is in the run's record."""
        self._first_failures = selection.earlier_failures()
        self._workers: dict[int, list[int]] = {}
        """For each test that has run, the tests of its last worker."""
        self._unconfirmed: set[int] = set()
        self._has_learnt = self._has_probed = False
        self._held: dict[int, Result] = {}
        """Failures that are not yet reported, since the choice or the order may be at fault."""

    def hold_doubtful_failures(self) -> None:
        """Call this before the chosen tests run."""
        could_miss = self._selection.looking_for_absent_neighbours(self._chosen)

        def is_doubtful(index: int, observed: Observed | None) -> bool:
            if could_miss is not None and could_miss(index, observed):
                return True
            if self._selection.could_be_mended_by(index, self._overtaken_by(index)):
                return True
            slots = self._left_by_later_tests(index)
            return bool(slots) and self._selection.could_see(index, observed, slots)

        def hear(place: int, result: Result) -> None:
            index = self._chosen[place]
            if has_failed(result.record) and is_doubtful(index, self._inputs.get(place)):
                self._held[index] = result
            else:
                result.release(place)

        if could_miss is not None or self._chosen != sorted(self._chosen):
            self._run.hold_results(hear)

    def _overtaken_by(self, index: int) -> Iterator[int]:
        """Yield the tests that come before it in the suite, and after it in this run."""
        return (each for each in self._chosen[self._places[index] :] if each < index)

    def _left_by_later_tests(self, index: int) -> set[Slot]:
        """Return what has been left by the tests that come after it in the suite, and have run."""
        later = (each for place, each in self._inputs.items() if self._chosen[place] > index)
        return {slot for observed in later for slot in observed.left if not slot.is_cache}

    def release_held(self) -> None:
        while self._held:
            index, result = self._held.popitem()
            result.release(self._places[index])

    def learn_of_the_chosen(self) -> None:
        """A run that is interrupted comes here too."""
        if self._has_learnt:
            return
        self._has_learnt = True
        sequences = self._record.sequences
        tried = [
            Tried(test, self._record.tests[place], self._inputs.get(place))
            for place, test in enumerate(self._run.tests)
        ]
        self._selection.learn(tried, sequences, self._in_the_suites_order(sequences))
        for sequence in sequences:
            indices = [self._chosen[place] for place in sequence]
            self._workers.update(dict.fromkeys(indices, indices))
        self._unconfirmed = set(filter(self._lacked_its_company, self._workers))

    def _in_the_suites_order(self, sequences: list[list[int]]) -> list[list[int]]:
        """A failure must not be held to an order that only `--changed` has brought about."""
        if self._chosen == sorted(self._chosen):
            return sequences
        return [sorted(sequence, key=self._chosen.__getitem__) for sequence in sequences]

    def forget_the_unconfirmed(self) -> None:
        for index in self._unconfirmed:
            self._selection.forget(key(self._tests[index].address))

    def _has_failed(self, index: int) -> bool:
        is_reported = index in self._places and index not in self._held
        return is_reported and has_failed(self._record.tests[self._places[index]])

    def _before(self, index: int) -> list[int]:
        worker = self._workers.get(index, [index])
        return worker[: worker.index(index)]

    def _company(self, index: int) -> tuple[str, ...]:
        """Return the tests that came before it when it last failed."""
        name = key(self._tests[index].address)
        sequence = self._first_failures.get(name, ())
        return sequence[: sequence.index(name)] if name in sequence else ()

    def _lacked_its_company(self, index: int) -> bool:
        if self._has_failed(index) or index in self._held or not (company := self._company(index)):
            return False
        needed = {self._indices[name] for name in company if name in self._indices}
        return self._lacks_a_test(index) or not needed.issubset(self._before(index))

    def _lacks_a_test(self, index: int) -> bool:
        absent = (name for name in self._company(index) if name not in self._indices)
        return any(map(self._selection.is_only_unselected, absent))

    def run(self) -> None:
        self.learn_of_the_chosen()
        self._confirm_passes()
        for number in range(1, _MOST_ROUNDS + 1):
            if self._run.is_stopping():
                return
            needed = self._needed(self._selection.judge())
            if not needed:
                return
            if number == _MOST_ROUNDS:
                reason = next(iter(needed.values()))
                needed = dict.fromkeys(range(len(self._tests)), reason) | needed
            self._run_round({index: needed[index] for index in sorted(needed)})

    def _confirm_passes(self) -> None:
        """Run each test that has stopped failing after the tests that it failed after."""
        waiting: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index in sorted(self._unconfirmed):
            if not self._lacks_a_test(index):
                waiting[self._first_failures[key(self._tests[index].address)]].append(index)
        reason = Reason(Urgency.OTHER, "it came before a test that failed last time")
        for sequence, indices in waiting.items():
            if self._run.is_stopping():
                return
            present = [self._indices[name] for name in sequence if name in self._indices]
            last = max(map(present.index, indices))
            self._run_round(self._with_neighbours(dict.fromkeys(present[: last + 1], reason)))
            self._unconfirmed.difference_update(indices)

    def _with_neighbours(self, reasons: dict[int, Reason]) -> dict[int, Reason]:
        """Add, each in its place, the tests that have come to leave something for these."""
        order = list(reasons)
        added = {}
        for index, slot in sorted(self._selection.judge().neighbours.needed_by(order).items()):
            if index not in reasons:
                place = next((n for n, other in enumerate(order) if other > index), len(order))
                order.insert(place, index)
                added[index] = needed_for(slot)
        every = reasons | added
        return {index: every[index] for index in order}

    def _unmet(self, judgement: Judgement) -> Iterator[tuple[int, Reason]]:
        """Yield the tests that have not run after the neighbours that they now have."""
        for index, reason in enumerate(judgement.reasons):
            if reason is not None and (index not in self._places or index in self._held):
                yield index, reason
            elif index in self._workers and not self._has_failed(index):
                latest = judgement.latest[index]
                if reason is not None and latest and any(judgement.neighbours.unmet(index, latest)):
                    yield index, reason

    def _doubtful(self, judgement: Judgement, waiting: Sequence[int]) -> dict[int, Reason]:
        """Return the tests that may have filled a slot only since its first filler was absent."""
        neighbours = judgement.neighbours
        found = {}
        for index in waiting:
            latest = judgement.latest[index]
            for leaver, slot in neighbours.unmet(index, latest) if latest else ():
                if leaver < index and leaver in self._workers and leaver not in found:
                    earlier = neighbours.before(leaver, slot)
                    if not set(earlier).issubset(self._before(leaver)):
                        reason = Reason(
                            Urgency.OTHER, f"it changes {in_words(slot)} for a later test"
                        )
                        found.update(dict.fromkeys([*earlier, leaver], reason))
        return found

    def _needed(self, judgement: Judgement) -> dict[int, Reason]:
        needed = dict(self._unmet(judgement))
        if not self._has_probed and (doubtful := self._doubtful(judgement, list(needed))):
            self._has_probed = True
            needed = doubtful
        placements = [test.placement for test in self._tests]
        return with_those_needed(placements, judgement.neighbours, needed)

    def _rerun(self, index: int, after: Sequence[Test]) -> Rerun:
        test = self._tests[index]
        if index in self._places and index not in self._held:  # It has been judged.
            test = test.unchecked()
        placed = test._replace(placement=test.placement._replace(file="", bonds=()))
        return Rerun(placed, Circumstances(self._run.settings.seed), after)

    def _run_round(self, reasons: dict[int, Reason]) -> None:
        indices = list(reasons)
        reruns: list[Rerun] = []
        for index in indices:
            reruns.append(self._rerun(index, [each.test for each in reruns[-1:]]))

        observed: dict[int, Observed | None] = {}

        def hear(position: int, result: Result) -> None:
            index = indices[position]
            observed[index] = observed_in(result.findings)
            self._report(index, result, reasons[index])

        record = self._run.rerun(reruns, hear)
        for fault in record.faults:
            self._run.note(fault, is_fault=True)
        tried = []
        for index, test_record in zip(indices, record.tests, strict=True):
            inputs = self._observed(index, observed.get(index))
            tried.append(Tried(self._tests[index], test_record, inputs))
        self._learn_of_round(indices, tried, record.sequences)

    def _observed(self, index: int, now: Observed | None) -> Observed | None:
        """Under `--seeds`, its first run has the inputs of the other seeds."""
        first = self._inputs.get(self._places.get(index, -1))
        if now is None or first is None:
            return now
        return now.joined(first._replace(left=frozenset()))

    def _learn_of_round(
        self, indices: list[int], tried: list[Tried], sequences: list[list[int]]
    ) -> None:
        for position, index in enumerate(indices):
            if self._has_failed(index):  # A pass here does not take that back.
                reported = self._record.tests[self._places[index]]
                tried[position] = tried[position]._replace(record=reported)
            elif SEEDS.is_set(self._run.settings) and index not in self._chosen:
                self._unconfirmed.add(index)
        self._selection.learn(tried, sequences, sequences)
        for sequence in sequences:
            worker = [indices[position] for position in sequence]
            self._workers.update(dict.fromkeys(worker, worker))
            if any(has_failed(tried[position].record) for position in sequence):
                # First, since a replay takes the first sequence that has a test.
                self._record.sequences.insert(0, [self._places[index] for index in worker])

    def _report(self, index: int, result: Result, reason: Reason) -> None:
        record = self._record
        test = self._tests[index]
        if has_failed(result.record):
            result.record.reproduce = self._run.command.for_sequence([*result.earlier, test])
        if index not in self._places:
            self._places[index] = len(record.tests)
            record.tests.append(result.record)
            record.unchanged.remove(printable(test.id))
            self._selection.reasons.append(reason)
            self._run.count_another_test()
        elif self._held.pop(index, None) is not None:
            record.tests[self._places[index]] = result.record
        elif has_failed(result.record) and not self._has_failed(index):
            record.tests[self._places[index]] = result.record
            self._run.note(
                f"{test.id} passed by itself, and then failed after the tests that come before it."
            )
        else:
            return
        result.release(self._places[index])
