"""One file's cases, each timed on two sides in pairs of fresh processes."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import monotonic

from torchrig._baseline import proof
from torchrig._baseline.proof import Proof
from torchrig._bench.child import collector
from torchrig._bench.compare.changes import beside
from torchrig._bench.controller import turns
from torchrig._bench.controller.collectors import OURS, THEIRS, Contest, HostPool
from torchrig._bench.stats import looks
from torchrig._bench.stats.gathered import Gathered
from torchrig._bench.stats.looks import Judgement, Purse
from torchrig._records.bench import BenchRecord, CaseInfo, Result
from torchrig._records.files import printable


class PairedSweep:
    def __init__(self, contest: Contest, source: collector.Source, record: BenchRecord) -> None:
        self._contest = contest
        self._file = Path(source.path)
        self._method = source.method
        self._record = record
        self._pool = pool = HostPool(contest, source, record)
        self.open, self.cases, self.close = pool.open, pool.cases, pool.close

    def measure(self, info: CaseInfo, share: float, purse: Purse) -> Iterator[Result]:
        modes = [info.mode]
        for mode in modes:
            gathered = {side: Gathered(info, self._method) for side in self._pool.present}
            judgements: dict[str, Judgement] = {}
            spent = 0.0
            for number in itertools.count():
                spent += self._run_pair(number, mode, gathered)
                if any(each.also_trains for each in gathered.values()) and "train" not in modes:
                    modes.append("train")
                counts = [each.processes for each in gathered.values() if each.running]
                if not counts:
                    judgements = {}
                    break
                if (pairs := min(counts)) in looks.LOOKS:
                    judgements = self._judge(gathered, share / len(modes))
                    if not purse.buys_another_look(list(judgements.values()), pairs, spent):
                        break
            purse.pay(spent)
            yield from self._results(gathered, judgements)

    def _run_pair(self, number: int, mode: str, gathered: dict[int, Gathered]) -> float:
        """Return the seconds that it took, less any imports."""
        hosts = dict(zip(self._pool.present, self._pool.hosts_for(number), strict=True))
        hosts = {side: each for side, each in hosts.items() if gathered[side].running}
        orders = {side: gathered[side].order(mode, paced=True) for side in hosts}
        for each in hosts.values():
            each.preload()
        started = monotonic()
        trials = turns.run_pair([partial(hosts[n].start, self._pool.key, orders[n]) for n in hosts])
        spent = monotonic() - started
        is_whole = all(isinstance(trial.outcome, collector.Tried) for trial in trials)
        for side, trial in zip(hosts, trials, strict=True):
            if (tried := gathered[side].take(trial, mode, timings=is_whole)) is not None:
                self._pool.note_imports(side, tried.imported)
                self._note_build(side, tried)
        return spent

    def _note_build(self, side: int, tried: collector.Tried) -> None:
        record = self._record
        assert record.comparison is not None
        if side == THEIRS:
            record.comparison.torch = record.comparison.torch or tried.torch
            return
        record.machine.torch = record.machine.torch or tried.torch
        record.machine.devices |= tried.devices
        if tried.loaded is not None:
            proof.refuse_extensions(tried.loaded, self._contest.sides[THEIRS])

    def _judge(self, gathered: dict[int, Gathered], share: float) -> dict[str, Judgement]:
        if len(gathered) < 2:
            return {}
        ours, theirs = gathered[OURS], gathered[THEIRS]
        names = [name for name in ours.running if name in theirs.running]
        return {
            name: looks.judge(
                list(map(looks.log_ratio, ours.times(name), theirs.times(name))),
                share / len(names),
                self._method.margin,
                self._pool.families,
            )
            for name in names
        }

    def _proof(self, gathered: dict[int, Gathered]) -> Proof | None:
        loaded = [each.loaded for each in gathered.values() if each.loaded is not None]
        if len(loaded) < 2 or self._contest.against_itself:
            return None
        file = self._file
        proof = Proof(loaded[OURS], loaded[THEIRS], self._contest.sides[THEIRS], file)
        assert self._record.comparison is not None
        for name, files in proof.imports().items():
            self._record.comparison.imports[name] = (printable(files[0]), printable(files[1]))
        return proof

    def _results(
        self, gathered: dict[int, Gathered], judgements: dict[str, Judgement]
    ) -> Iterator[Result]:
        proof = self._proof(gathered)
        names = dict.fromkeys(name for each in gathered.values() for name in each.variants)
        for name in names or [""]:
            ours, theirs = (
                gathered[side].result(name) if side in gathered else None for side in (OURS, THEIRS)
            )
            result = beside(ours, theirs, self._method.margin)
            if (judgement := judgements.get(name)) is not None:
                judgement.enter_in(result)
                if proof is not None:
                    result.warnings += map(printable, proof.warnings())
                    if proof.compares_nothing or (
                        result.verdict == "same" and proof.hides_a_change
                    ):
                        result.verdict = "inconclusive"
            yield result
