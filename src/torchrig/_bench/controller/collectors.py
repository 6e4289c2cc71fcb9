"""The hosts of one file on both sides of a comparison, kept standing at the same case."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchrig._baseline import proof
from torchrig._baseline.versions import Side
from torchrig._bench import cases
from torchrig._bench.child import collector
from torchrig._bench.controller.ancestry import Ancestry
from torchrig._bench.controller.handles import Host
from torchrig._bench.plan import BadInputError, RefusedError
from torchrig._bench.stats import looks
from torchrig._probes import machine
from torchrig._process.hub import Hub
from torchrig._records.bench import BenchRecord, CaseInfo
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


class HostPool:
    def __init__(self, contest: Contest, source: collector.Source, record: BenchRecord) -> None:
        self._contest = contest
        self._sources = [replace(source, origin=side.origin) for side in contest.sides]
        method = source.method
        if method.traces is not None:
            apart = replace(method, traces=os.path.join(method.traces, "baseline"))
            self._sources[THEIRS] = replace(self._sources[THEIRS], method=apart)
        self._record = record
        self._hosts: dict[tuple[int, int], Host] = {}
        """By slot and side. Pairs go round the slots."""
        self._at: dict[tuple[int, int], cases.Key] = {}
        self.present = [OURS, THEIRS]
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
            proof.refuse_unbuilt(error, *contest.sides)
            raise
        proof.refuse_extensions(self._hosts[0, OURS].loaded(), contest.sides[THEIRS])
        try:
            self._hosts[0, THEIRS].open(to_run=True)
        except BadInputError as error:
            self._do_without_baseline(error)
        return opened

    def _do_without_baseline(self, error: BadInputError) -> None:
        baseline, why = self._contest.sides[THEIRS], str(error).strip()
        why = " ... ".join(dict.fromkeys([why.partition("\n")[0], why.rpartition("\n")[2]]))
        proof.refuse_unbuilt(error, baseline, baseline)
        self._working = self.present = [OURS]
        if baseline.python is not None and not self._record.results:
            raise RefusedError(f"--against-python: {baseline.label} cannot run the cases: {why}")
        self._record.notes.append(printable(f"warning: {baseline.label} cannot load {why}"))

    def _start_hosts(self, slot: int) -> None:
        contest, family = self._contest, 0 if self._is_one_family else slot
        sides = [side for side in self.present if (slot, side) not in self._hosts]
        wanted = [(contest.sides[side], self._needs[side], family) for side in sides]
        for side, ancestor in zip(sides, contest.ancestry.ancestors(wanted), strict=True):
            self._hosts[slot, side] = Host(
                contest.hub, self._sources[side], contest.sides[side], not slot, ancestor
            )

    def cases(self) -> Iterator[CaseInfo]:
        while infos := self._hosts[0, OURS].advance(1):
            self.key, self.present = cases.key(infos[0]), [OURS]
            try:
                if THEIRS in self._working and self._hosts[0, THEIRS].seek(self.key):
                    self.present = [OURS, THEIRS]
            except BadInputError as error:
                self._do_without_baseline(error)
            yield infos[0]
        try:
            while THEIRS in self._working and (infos := self._hosts[0, THEIRS].advance(1)):
                self.key, self.present = cases.key(infos[0]), [THEIRS]
                yield infos[0]
        except BadInputError as error:
            self._do_without_baseline(error)

    def hosts_for(self, pair: int) -> list[Host]:
        """Return a host for each side that has the case, standing at it."""
        slot = pair % self._slots if len(self.present) == 2 else 0
        new = [side for side in self.present if (slot, side) not in self._hosts]
        self._start_hosts(slot)
        for side in self.present:
            if self._at.get((slot, side)) != self.key:
                if slot:
                    self._follow_lead(slot, side, is_new=side in new)
                self._hosts[slot, side].look_for_hazard()
                self._at[slot, side] = self.key
        return [self._hosts[slot, side] for side in self.present]

    def _follow_lead(self, slot: int, side: int, *, is_new: bool) -> None:
        if is_new:
            self._hosts[slot, side].open(to_run=True)
        if self._hosts[slot, side].seek(self.key, keeping=False):
            return
        if is_new:
            where = os.path.relpath(self._sources[side].path)
            raise BadInputError(f"{where}: each import makes other cases; one lacks {self.key[0]}")
        self._hosts.pop((slot, side)).close()  # It has gone past the case.
        self._start_hosts(slot)
        self._follow_lead(slot, side, is_new=True)

    @property
    def families(self) -> int | None:
        """How many pairs of ancestors the sides have; None if they share one."""
        return None if self._is_one_family else self._slots

    def note_imports(self, side: int, names: list[str]) -> None:
        for (_, kind), each in self._hosts.items():
            if kind == side:
                each.note_imports(names)
