"""Measuring one case in fresh workers: alone, or in pairs with a baseline's."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec import UNSET

from torchrig._baseline.proof import Proof
from torchrig._bench.compare import operators
from torchrig._bench.compare.changes import beside
from torchrig._bench.controller import turns
from torchrig._bench.controller.collectors import BASELINE, CURRENT, Collectors
from torchrig._bench.controller.handles import WorkerHandle
from torchrig._bench.messages import BenchFile, Profile, Tried
from torchrig._bench.stats import looks, work
from torchrig._bench.stats.gathered import Gathered
from torchrig._bench.stats.looks import Budget, Judgement
from torchrig._probes import devices
from torchrig._process import debug_log
from torchrig._records.bench import BenchRecord, CaseInfo, Result
from torchrig._records.files import printable
from torchrig._records.units import format_size

_NO_ROOM = "the two versions did not fit in memory together, so each ran to its end in turn"
_DISTURB = (
    "it fails beside the other version's process and passes alone, as when both use one file, "
    "so each ran to its end in turn"
)
_SHARE_OF_A_CONTEXT = 0.9
_FEWEST_CALLS_TO_WEIGH = 2
_MOST_CALLS_TO_WEIGH = 10
_SECONDS_TO_WEIGH = 0.25


def _failures(workers: list[WorkerHandle]) -> set[tuple[int, str]]:
    """By worker and variant. A process that has ended early has a failure of its own."""
    return {
        (number, name)
        for number, worker in enumerate(workers)
        for name in (
            [name for name, each in worker.outcome.samples.items() if each.status == "failed"]
            if isinstance(worker.outcome, Tried)
            else ["*"]
        )
    }


def _doubt(result: Result, why: str) -> None:
    """A slowdown stands, since today's code in the baseline could only have hidden some of it."""
    result.warnings.append(printable(f"the baseline is in doubt: {why}"))
    if result.verdict != "slower" and result.change is None:
        result.change = "unknown"
        result.verdict = result.verdict and "inconclusive"


def _change_in_seconds(result: Result) -> float:
    seconds = result.device_median_s if result.ratio_of == "device" else result.median_s
    return seconds * (1 - 1 / result.ratio) if result.has_moved and seconds and result.ratio else 0


class Sweep:
    """Measures the cases of one file, each as its collectors reach it."""

    def __init__(
        self, collectors: Collectors, file: BenchFile, record: BenchRecord, budget: Budget
    ) -> None:
        self._collectors = collectors
        self._record = record
        self._budget = budget
        self._file = Path(file.path)
        self._method = file.method
        self._gpus: set[str] = set()
        self._apart = ""
        """Why the two versions do not run together, if they do not."""

    def measure(self, info: CaseInfo, share: float) -> Iterator[Result]:
        """`share` is this case's part of the suite's error rate."""
        modes = [info.mode]
        is_paired = self._record.comparison is not None
        for mode in modes:
            gathered = {which: Gathered(info, self._method) for which in self._collectors.present}
            spent = 0.0
            self._apart = ""
            for number in itertools.count():
                wants_more = self._wants_more(gathered, spent, share / len(modes))
                debug_log.note("controller", "decision", info.label, f"{wants_more=}")
                if not wants_more:
                    break
                spent += self._run_workers(number, mode, gathered)
                if number == 0:
                    seconds = self._weigh(mode, gathered)
                    # The cost of a further look is reckoned from the pairs alone.
                    spent += 0 if is_paired or gathered[CURRENT].rivals else seconds
                if any(each.also_trains for each in gathered.values()) and "train" not in modes:
                    modes.append("train")
            if is_paired or gathered[CURRENT].rivals:
                self._budget.pay(spent)
            results = partial(self._compared, gathered) if is_paired else gathered[CURRENT].results
            found = list(results(share / len(modes)))
            if self._record.comparison is not None and self._record.comparison.kind != "noise":
                self._explain(found, mode, gathered)
            yield from found

    def _weigh(self, mode: str, gathered: dict[int, Gathered]) -> float:
        """Run an untimed process for each version in turn, and return the seconds taken."""
        comparison = self._record.comparison
        if self._method.check or (comparison is not None and comparison.kind == "noise"):
            return 0.0
        collectors = self._collectors.ready_for(0, saves_memory=self._apart == _NO_ROOM)
        slowest_s = max(each.slowest_call_s for each in gathered.values())
        fitting = int(_SECONDS_TO_WEIGH / max(slowest_s, 1e-9))
        calls = min(max(fitting, _FEWEST_CALLS_TO_WEIGH), _MOST_CALLS_TO_WEIGH)
        seconds = 0.0
        for which, each in gathered.items():
            if each.running:
                order = each.order(mode)._replace(
                    first=False, weighs=calls, profiles=len(gathered) == 2
                )
                started = monotonic()
                (worker,) = turns.run_apart([partial(collectors[which].start, order)])
                seconds += monotonic() - started - worker.seconds_on_contexts
                each.take_weights(worker.outcome)
        return seconds

    def _profile_a_pair(
        self, mode: str, gathered: dict[int, Gathered]
    ) -> list[dict[str, list[Profile]]]:
        """Return each variant's profiled blocks: ours, and then the baseline's."""
        collectors = self._collectors.ready_for(0, saves_memory=self._apart == _NO_ROOM)
        orders = {
            n: each.order(mode, paced=True)._replace(profiles=True) for n, each in gathered.items()
        }
        starts = [partial(collectors[which].start, orders[which]) for which in (CURRENT, BASELINE)]
        workers = (turns.run_apart if self._apart else turns.run_pair)(starts)
        samples = (w.outcome.samples if isinstance(w.outcome, Tried) else {} for w in workers)
        return [{name: sample.profiles for name, sample in each.items()} for each in samples]

    def _explain(self, results: list[Result], mode: str, gathered: dict[int, Gathered]) -> None:
        """One more pair runs under the profiler. Whatever befalls it, the verdicts stand."""
        if len(gathered) < 2:
            return
        ours = gathered[CURRENT]
        theirs = gathered[BASELINE]
        judged = {each.variant: each for each in results if each.verdict}
        changed = {
            name: result
            for name in ours.running
            if (result := judged.get(printable(name))) is not None
            if result.has_moved or work.change(ours.profiles(name), theirs.profiles(name))
        }
        if not changed:
            return
        our_blocks, their_blocks = self._profile_a_pair(mode, gathered)
        for name, result in changed.items():
            new = our_blocks.get(name, [])
            old = their_blocks.get(name, [])
            # The first calls and the warm ones must agree, or it is no lasting change.
            lasting = work.change(ours.profiles(name) + new, theirs.profiles(name) + old)
            result.work = lasting or UNSET
            if not (new and old):
                new = ours.profiles(name)
                old = theirs.profiles(name)
            if new and old and (lasting or result.has_moved):
                result.explanation = operators.explain(new, old, _change_in_seconds(result))

    def _wants_more(self, gathered: dict[int, Gathered], spent: float, share: float) -> bool:
        if self._record.comparison is None:
            return gathered[CURRENT].wants_more(spent, share, self._budget)
        pairs = min((each.processes for each in gathered.values() if each.running), default=None)
        if pairs is None or pairs not in looks.LOOKS:
            return pairs is not None
        judgements = list(self._judge(gathered, share).values())
        return self._budget.buys_another_look(judgements, pairs, spent)

    def _run_workers(self, number: int, mode: str, gathered: dict[int, Gathered]) -> float:
        """Run one for each version, and return the seconds taken, less imports and contexts."""
        paced = self._record.comparison is not None
        collectors = self._collectors.ready_for(number, saves_memory=self._apart == _NO_ROOM)
        starts = {
            which: partial(collector.start, gathered[which].order(mode, paced=paced))
            for which, collector in collectors.items()
            if gathered[which].running
        }
        started = monotonic()
        workers = (turns.run_apart if self._apart else turns.run_pair)(list(starts.values()))
        spent = monotonic() - started - sum(worker.seconds_on_contexts for worker in workers)
        tried = [worker.outcome for worker in workers if isinstance(worker.outcome, Tried)]
        if len(workers) > 1 and not self._apart:
            if any(each.ran_out_of_memory for each in tried):
                self._apart = _NO_ROOM
            elif len(tried) == len(workers) and (failed := _failures(workers)):
                # One that passes both times fails only now and then, and that failure stands.
                alone = _failures(turns.run_apart(list(starts.values())))
                if alone < failed and alone < _failures(turns.run_pair(list(starts.values()))):
                    self._apart = _DISTURB
            if self._apart:
                return self._run_workers(number, mode, gathered)
        for which, worker in zip(starts, workers, strict=True):
            gathered[which].take(worker.trying, worker.outcome, mode, len(tried) == len(workers))
            if isinstance(worker.outcome, Tried):
                self._note(which, worker.outcome)
        new = {name for each in tried for name in each.gpus} - self._gpus
        if new:
            self._gpus |= new
            if not self._collectors.hold_a_device():
                self.look_for_other_processes()
        return spent

    def look_for_other_processes(self) -> None:
        """Call this while no process of the run has a context."""
        rooms = {} if self._method.check else devices.current.rooms(sorted(self._gpus))
        for name, room in rooms.items():
            start = f"warning: another process is on GPU {name},"
            is_known = any(note.startswith(start) for note in self._record.notes)
            is_shared = room.others > _SHARE_OF_A_CONTEXT * room.context > 0
            if is_shared and not (is_known or room.is_unified):
                size = format_size(room.others)
                self._record.notes.append(f"{start} with {size}, and may disturb the timings")

    def _note(self, which: int, tried: Tried) -> None:
        machine = self._record.machine
        comparison = self._record.comparison
        self._collectors.note_imports(which, tried.imported)
        if which == BASELINE and comparison is not None:
            comparison.torch = comparison.torch or tried.torch
            return
        machine.torch = machine.torch or tried.torch
        machine.devices |= tried.devices

    def _judge(self, gathered: dict[int, Gathered], share: float) -> dict[str, Judgement]:
        if len(gathered) < 2:
            return {}
        ours = gathered[CURRENT]
        theirs = gathered[BASELINE]
        pairs = {name: name for name in ours.running if name in theirs.running}
        return ours.judge(theirs, pairs, share, self._collectors.families)

    def _proof(self, gathered: dict[int, Gathered]) -> Proof | None:
        loaded = [each.loaded for each in gathered.values() if each.loaded is not None]
        comparison = self._record.comparison
        if len(loaded) < 2 or comparison is None or comparison.kind == "noise":
            return None
        proof = Proof(loaded[CURRENT], loaded[BASELINE], self._collectors.versions[-1], self._file)
        for name, files in proof.imports().items():
            comparison.imports[name] = (printable(files[0]), printable(files[1]))
        return proof

    def _compared(self, gathered: dict[int, Gathered], share: float) -> Iterator[Result]:
        judgements = self._judge(gathered, share)
        proof = self._proof(gathered)
        doubts = [self._collectors.why_unproven(n, each.loaded) for n, each in gathered.items()]
        why_unproven = max(doubts) if len(gathered) == 2 else ""
        names = dict.fromkeys(name for each in gathered.values() for name in each.variants)
        for name in names or [""]:
            found = {which: each.result(name) for which, each in gathered.items()}
            result = beside(found.get(CURRENT), found.get(BASELINE), self._record)
            judgement = judgements.get(name)
            if judgement is not None:
                judgement.enter_in(result)
                result.warnings += filter(None, [self._apart])
                if proof is not None:
                    result.warnings += map(printable, proof.warnings())
                    if proof.compares_nothing:
                        result.verdict = "inconclusive"
            if why_unproven:
                _doubt(result, why_unproven)
            yield result
