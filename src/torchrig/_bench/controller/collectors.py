"""The collectors of one file, in one version or two, and the fork servers that they come from.

Where a process's libraries happen to lie changes the speed of small operators by up to 5%, and
every fork inherits that luck. So both versions fork from one process with torch, where they can.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchrig._baseline import proof
from torchrig._baseline.imports import CHILDRENS_VARIABLE
from torchrig._baseline.limits import Witness
from torchrig._baseline.loaded import Loaded, loaded
from torchrig._baseline.versions import RefusedError, Version
from torchrig._bench import cases
from torchrig._bench.controller.handles import CollectorHandle, in_collector, limit_loading
from torchrig._bench.messages import BenchFile
from torchrig._bench.plan import BadInputError
from torchrig._probes import devices, machine
from torchrig._process import tasks
from torchrig._process.fork.fork_server import ForkServer
from torchrig._process.fork.preload import TorchImport
from torchrig._process.fork.starter import Job, Starter
from torchrig._process.hub import Hub
from torchrig._records.bench import BenchRecord, CaseInfo
from torchrig._records.files import printable
from torchrig._records.paths import relative
from torchrig._records.status import StartMethod

_SLOTS_OF_ONE_FAMILY = _FEWEST_FAMILIES = 4
_MOST_FAMILIES = 8
_BYTES_FOR_A_FAMILY = 1 << 30
_LISTED_AT_ONCE = 2_000
_OF_PYTEST = ("conftest.py", "pytest.ini", "pytest.toml", "pyproject.toml", "setup.cfg", "tox.ini")
CURRENT = 0
BASELINE = 1


class WarmStarts:
    """A starter for each interpreter, way of importing torch, and family of processes."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self._starters: dict[object, Starter] = {}

    async def torch_import(self, version: Version, file: BenchFile) -> TorchImport | None:
        """A file may set variables before it imports torch; a fork server must not defeat that."""
        if not self.hub.can_fork:
            return None
        job = Job([in_collector("report_torch_import", file)], role="throwaway")
        process = (await self.starter(version, None).start(lambda _: job)).process
        limit_loading(process, file.method)
        found = await tasks.receive(process)
        if not isinstance(found, TorchImport):
            return None  # If it has a fault, a collector will meet that and tell of it.
        code = version.code
        for name in (*code.caches, *code.variables, CHILDRENS_VARIABLE, "PYTHONPATH"):
            found.env.pop(name, None)  # Each version has its own.
            if name in version.env:
                found.env[name] = version.env[name]
        return found._replace(path=None)  # Or one version's folders would serve both.

    def starter(self, version: Version, importing: TorchImport | None, family: int = 0) -> Starter:
        async def with_torch() -> ForkServer:
            return ForkServer.spawn(site, importing)

        site = version.site(self.hub)
        how = importing and (importing.file, *sorted(importing.env.items()))
        key = (version.python, how, family)
        if key not in self._starters:
            self._starters[key] = Starter(site, {StartMethod.AFTER_TORCH: with_torch})
        return self._starters[key]


class Collectors:
    """A comparison has a collector for each version in each slot, and its pairs go round those."""

    def __init__(self, warm: WarmStarts, versions: Sequence[Version], file: BenchFile) -> None:
        self._warm = warm
        self.versions = versions
        self._files = [file._replace(code=version.code) for version in versions]
        if len(versions) > 1 and (traces := file.method.traces) is not None:
            apart = replace(file.method, traces=os.path.join(traces, "baseline"))
            self._files[BASELINE] = self._files[BASELINE]._replace(method=apart)
        self._importing: dict[int, TorchImport | None] = {}
        self._handles: dict[tuple[int, int], CollectorHandle] = {}
        self.present = self._working = list(range(len(versions)))
        """The versions that have the case in hand."""
        self.families: int | None = None
        """How many pairs of fork servers the versions have; None if they share one."""
        self._witnesses = [Witness(()) for _ in versions]

    def close(self) -> None:
        for handle in self._handles.values():
            handle.close()
        for witness in self._witnesses:
            witness.close()

    def _listen(self, which: int) -> None:
        """Begin once today's version has loaded, and so has written any bytecode."""
        version = self.versions[which]
        if version.limits is not None:
            shared = version.code.shared(Path(self._files[which].path))
            self._witnesses[which] = Witness(
                path
                for path in version.limits.paths()
                if not (path.is_relative_to(shared) or path.name in _OF_PYTEST)
            )

    def why_unproven(self, which: int, loaded: Loaded | None) -> str:
        """Say why another commit may have run the case in hand on today's version, if it may."""
        version = self.versions[which]
        witness = self._witnesses[which]
        if version.limits is None:
            return ""
        files = loaded.files if loaded else set()
        proof.refuse_todays_build(witness.heard | files, version)
        return version.limits.breach(witness.heard | (files & witness.paths)) or witness.why_deaf

    async def _starter(self, which: int, slot: int) -> Starter:
        version = self.versions[which]
        if which not in self._importing:
            self._importing[which] = await self._warm.torch_import(version, self._files[which])
        return self._warm.starter(version, self._importing[which], slot if self.families else 0)

    async def _after_torch(self, which: int, slot: int) -> ForkServer | str:
        starter = await self._starter(which, slot)
        return await starter.fork_server() or starter.choice.reason

    async def _start(self, which: int, slot: int, *, is_first: bool = False) -> None:
        site = self.versions[which].site(self._warm.hub)
        if len(self.versions) == 1:
            process = site.spawn("collector")
        else:
            starter = await self._starter(which, slot)
            process = (await starter.start(lambda _: Job([], role="collector"))).process
        warm_up = partial(self._after_torch, which, slot)
        self._handles[which, slot] = CollectorHandle(
            site, process, self._files[which], warm_up, self._witnesses[which], is_first=is_first
        )

    def listing(self) -> Iterator[list[CaseInfo]]:
        tasks.run(self._warm.hub, self._start(CURRENT, 0))
        self._handles[CURRENT, 0].open()
        count = 1  # The first at once, however slowly the file makes them.
        while infos := self._handles[CURRENT, 0].advance(count):
            yield infos
            count = min(4 * count, _LISTED_AT_ONCE)
        self.close()

    def open(self, record: BenchRecord) -> int | None:
        """Import the file, and return the number of its cases if that is known."""
        hub, self._record, compares = self._warm.hub, record, len(self.versions) > 1
        if compares and len({tasks.run(hub, self._starter(n, 0)) for n in self.present}) > 1:
            fitting = machine.usable_memory() // _BYTES_FOR_A_FAMILY
            self.families = min(_MOST_FAMILIES, max(_FEWEST_FAMILIES, fitting))
        self._listen(CURRENT)  # In a bisection, that is another commit too.
        tasks.run(hub, self._start(CURRENT, 0, is_first=True))
        current = self._handles[CURRENT, 0]
        baseline = self.versions[-1]
        try:
            count = current.open()
        except BadInputError as error:
            proof.refuse_unbuilt(str(error), error.importers, self.versions[CURRENT], baseline)
            raise
        if compares:
            self._listen(BASELINE)
            tasks.run(hub, self._start(BASELINE, 0, is_first=True))
            with self._doing_without_baseline():
                self._handles[BASELINE, 0].open()
                theirs = self._handles[BASELINE, 0].perform(loaded, "listing its modules")
                proof.refuse_todays_build(self._witnesses[BASELINE].heard | theirs.files, baseline)
        return count

    @contextlib.contextmanager
    def _doing_without_baseline(self) -> Iterator[None]:
        try:
            yield
        except BadInputError as error:
            baseline = self.versions[BASELINE]
            why = str(error).strip()
            why = " ... ".join(dict.fromkeys([why.partition("\n")[0], why.rpartition("\n")[2]]))
            proof.refuse_todays_build(self._witnesses[BASELINE].heard, baseline)
            proof.refuse_unbuilt(str(error), error.importers, baseline, baseline)
            self._working = self.present = [CURRENT]
            if baseline.python is not None and not self._record.results:
                refusal = f"--against-python: {baseline.label} cannot run the cases: {why}"
                raise RefusedError(refusal) from None
            self._record.notes.append(printable(f"warning: {baseline.label} cannot load {why}"))

    def cases(self) -> Iterator[CaseInfo]:
        while infos := self._handles[CURRENT, 0].advance(1):
            self._key = cases.key(infos[0])
            self.present = [CURRENT]
            for witness in self._witnesses:
                witness.forget()
            with self._doing_without_baseline():
                if BASELINE in self._working and self._handles[BASELINE, 0].seek(self._key):
                    self.present = [CURRENT, BASELINE]
            yield infos[0]
        with self._doing_without_baseline():
            while BASELINE in self._working and (infos := self._handles[BASELINE, 0].advance(1)):
                self._key = cases.key(infos[0])
                self.present = [BASELINE]
                yield infos[0]

    def hold_a_device(self) -> bool:
        return any(each.perform(devices.in_use) for each in self._handles.values())

    def ready_for(self, pair: int, *, saves_memory: bool) -> dict[int, CollectorHandle]:
        """Return a collector for each version that has the case, standing at it."""
        slots = self.families or (1 if saves_memory else _SLOTS_OF_ONE_FAMILY)
        slot = pair % slots if len(self.present) == 2 else 0
        for key in [key for key in self._handles if saves_memory and key[1] not in (0, slot)]:
            self._handles.pop(key).close()  # It may have a context.
        new = [which for which in self.present if (which, slot) not in self._handles]
        if new:
            tasks.run(self._warm.hub, *(self._start(which, slot) for which in new))
        for which in self.present:
            if slot and self._handles[which, slot].at != self._key:
                self._catch_up(which, slot, is_new=which in new)
            self._handles[which, slot].get_ready(self._key)
        return {which: self._handles[which, slot] for which in self.present}

    def _catch_up(self, which: int, slot: int, *, is_new: bool) -> None:
        if is_new:
            self._handles[which, slot].open()
        if self._handles[which, slot].seek(self._key, keeping=False):
            return
        if is_new:
            where = relative(self._files[which].path)
            raise BadInputError(f"{where}: each import makes other cases; one lacks {self._key[0]}")
        self._handles[which, slot].close()  # It has gone past the case.
        tasks.run(self._warm.hub, self._start(which, slot))
        self._catch_up(which, slot, is_new=True)

    def note_imports(self, which: int, names: list[str]) -> None:
        for (version, _), each in self._handles.items():
            if version == which:
                each.note_imports(names)
