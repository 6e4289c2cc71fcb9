"""One file's cases, each timed on two sides in pairs of fresh processes."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic

from torchrig._bench import cases, host, looks, provenance, turns
from torchrig._bench.ancestry import Ancestry
from torchrig._bench.changes import beside
from torchrig._bench.hosting import Host
from torchrig._bench.looks import Judgement, Purse
from torchrig._bench.plan import BadInputError, RefusedError
from torchrig._bench.provenance import Proof
from torchrig._bench.results import Gathered
from torchrig._bench.sides import Side
from torchrig._probes import machine
from torchrig._process.hub import Hub
from torchrig._records.bench import BenchRecord, CaseInfo, Result
from torchrig._records.files import printable

_HOSTS_OF_ONE_ANCESTOR = 4
_FAMILIES = 8
_BYTES_FOR_A_FAMILY = 1 << 30
OURS, THEIRS = 0, 1


@dataclass(frozen=True)
class Contest:
    """What the files of one comparison have in common."""

    hub: Hub
    ancestry: Ancestry
    sides: tuple[Side, Side]
    against_itself: bool


class PairedSweep:
    def __init__(self, contest: Contest, source: host.Source, record: BenchRecord) -> None:
        self._contest = contest
        self._sources = [replace(source, origin=side.origin) for side in contest.sides]
        self._method = method = source.method
        if method.traces is not None:
            apart = replace(method, traces=os.path.join(method.traces, "baseline"))
            self._sources[THEIRS] = replace(self._sources[THEIRS], method=apart)
        self._record = record
        self._hosts: dict[tuple[int, int], Host] = {}
        """By slot and side. Pairs go round the slots."""
        self._at: dict[tuple[int, int], cases.Key] = {}
        self._present = [OURS, THEIRS]
        self._working = [OURS, THEIRS]

    def close(self) -> None:
        for each in self._hosts.values():
            each.close()

    def open(self) -> int | None:
        contest = self._contest
        self._needs = list(map(contest.ancestry.needs, contest.sides, self._sources))
        self._is_one_family = self._needs[OURS] == self._needs[THEIRS]
        fitting = max(looks.LOOKS[0], machine.usable_memory() // _BYTES_FOR_A_FAMILY)
        self._slots = _HOSTS_OF_ONE_ANCESTOR if self._is_one_family else min(_FAMILIES, fitting)
        self._start_hosts(0)
        try:
            opened = self._hosts[0, OURS].open(to_run=True)
        except BadInputError as error:
            provenance.refuse_unbuilt(error, *contest.sides)
            raise
        provenance.refuse_extensions(self._hosts[0, OURS].loaded(), contest.sides[THEIRS])
        try:
            self._hosts[0, THEIRS].open(to_run=True)
        except BadInputError as error:
            self._do_without_baseline(error)
        return opened

    def _do_without_baseline(self, error: BadInputError) -> None:
        baseline, why = self._contest.sides[THEIRS], str(error).strip()
        why = " ... ".join(dict.fromkeys([why.partition("\n")[0], why.rpartition("\n")[2]]))
        provenance.refuse_unbuilt(error, baseline, baseline)
        self._working = self._present = [OURS]
        if baseline.python is not None and not self._record.results:
            raise RefusedError(f"--against-python: {baseline.label} cannot run the cases: {why}")
        self._record.notes.append(printable(f"warning: {baseline.label} cannot load {why}"))

    def _start_hosts(self, slot: int) -> None:
        contest, family = self._contest, 0 if self._is_one_family else slot
        sides = [side for side in self._present if (slot, side) not in self._hosts]
        wanted = [(contest.sides[side], self._needs[side], family) for side in sides]
        for side, ancestor in zip(sides, contest.ancestry.ancestors(wanted), strict=True):
            self._hosts[slot, side] = Host(
                contest.hub, self._sources[side], contest.sides[side], not slot, ancestor
            )

    def cases(self) -> Iterator[CaseInfo]:
        while infos := self._hosts[0, OURS].advance(1):
            self._key, self._present = cases.key(infos[0]), [OURS]
            try:
                if THEIRS in self._working and self._hosts[0, THEIRS].seek(self._key):
                    self._present = [OURS, THEIRS]
            except BadInputError as error:
                self._do_without_baseline(error)
            yield infos[0]
        try:
            while THEIRS in self._working and (infos := self._hosts[0, THEIRS].advance(1)):
                self._key, self._present = cases.key(infos[0]), [THEIRS]
                yield infos[0]
        except BadInputError as error:
            self._do_without_baseline(error)

    def _hosts_for(self, pair: int) -> list[Host]:
        """Return a host for each side that has the case, standing at it."""
        slot = pair % self._slots if len(self._present) == 2 else 0
        new = [side for side in self._present if (slot, side) not in self._hosts]
        self._start_hosts(slot)
        for side in self._present:
            if self._at.get((slot, side)) != self._key:
                if slot:
                    self._follow_lead(slot, side, is_new=side in new)
                self._hosts[slot, side].look_for_hazard()
                self._at[slot, side] = self._key
        return [self._hosts[slot, side] for side in self._present]

    def _follow_lead(self, slot: int, side: int, *, is_new: bool) -> None:
        if is_new:
            self._hosts[slot, side].open(to_run=True)
        if self._hosts[slot, side].seek(self._key, keeping=False):
            return
        if is_new:
            where = os.path.relpath(self._sources[side].path)
            raise BadInputError(f"{where}: each import makes other cases; one lacks {self._key[0]}")
        self._hosts.pop((slot, side)).close()  # It has gone past the case.
        self._start_hosts(slot)
        self._follow_lead(slot, side, is_new=True)

    def measure(self, info: CaseInfo, share: float, purse: Purse) -> Iterator[Result]:
        modes = [info.mode]
        for mode in modes:
            gathered = {side: Gathered(info, self._method) for side in self._present}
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
        hosts = dict(zip(self._present, self._hosts_for(number), strict=True))
        hosts = {side: each for side, each in hosts.items() if gathered[side].running}
        orders = {side: gathered[side].order(mode, paced=True) for side in hosts}
        for each in hosts.values():
            each.preload()
        started = monotonic()
        trials = turns.run_pair([partial(hosts[n].start, self._key, orders[n]) for n in hosts])
        spent = monotonic() - started
        is_whole = all(isinstance(trial.outcome, host.Tried) for trial in trials)
        for side, trial in zip(hosts, trials, strict=True):
            if (tried := gathered[side].take(trial, mode, timings=is_whole)) is not None:
                for (_, kind), each in self._hosts.items():
                    each.note_imports(tried.imported if kind == side else [])
                self._note_build(side, tried)
        return spent

    def _note_build(self, side: int, tried: host.Tried) -> None:
        record = self._record
        assert record.comparison is not None
        if side == THEIRS:
            record.comparison.torch = record.comparison.torch or tried.torch
            return
        record.machine.torch = record.machine.torch or tried.torch
        record.machine.devices |= tried.devices
        if tried.loaded is not None:
            provenance.refuse_extensions(tried.loaded, self._contest.sides[THEIRS])

    def _judge(self, gathered: dict[int, Gathered], share: float) -> dict[str, Judgement]:
        if len(gathered) < 2:
            return {}
        ours, theirs = gathered[OURS], gathered[THEIRS]
        names = [name for name in ours.running if name in theirs.running]
        families = None if self._is_one_family else self._slots
        return {
            name: looks.judge(
                list(map(looks.log_ratio, ours.times(name), theirs.times(name))),
                share / len(names),
                self._method.margin,
                families,
            )
            for name in names
        }

    def _proof(self, gathered: dict[int, Gathered]) -> Proof | None:
        loaded = [each.loaded for each in gathered.values() if each.loaded is not None]
        if len(loaded) < 2 or self._contest.against_itself:
            return None
        file = Path(self._sources[THEIRS].path)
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
                result.ratio, result.ratio_low, result.ratio_high = judgement.ratio
                result.verdict, result.detectable = judgement.verdict, judgement.detectable
                if proof is not None:
                    result.warnings += map(printable, proof.warnings())
                    if proof.compares_nothing or (
                        result.verdict == "same" and proof.hides_a_change
                    ):
                        result.verdict = "inconclusive"
            yield result
