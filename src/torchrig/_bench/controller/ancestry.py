"""The processes that a comparison's hosts fork from. `layout` says why they matter."""

from collections.abc import Sequence
from functools import partial

from torchrig._baseline.imports import EXTENSIONS_VARIABLE
from torchrig._baseline.versions import Side
from torchrig._bench.child import collector, layout
from torchrig._probes import forking
from torchrig._process import interpreter
from torchrig._process.hub import Hub
from torchrig._process.process import TIME_TO_IMPORT, Process
from torchrig._process.serving import Perform

Needs = tuple[str | None, frozenset[tuple[str, str]] | None]
"""An interpreter, and the variables under which a file imports torch, if it does."""


class Ancestry:
    """Ancestors serve file after file, so torch is imported once for each in a run."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._made: dict[tuple[Needs, int], Process | None] = {}

    def _spawn(self, side: Side) -> Process:
        return self._hub.spawn(
            interpreter.be_template, side.env, cwd=side.cwd, path=side.path, python=side.python
        )

    def needs(self, side: Side, source: collector.Source) -> Needs:
        """A file may set variables before it imports torch; an ancestor must not defeat that."""
        (bare,) = self.ancestors([(side, (side.python, None), 0)])
        if bare is None:
            return side.python, None
        scout = self._hub.fork(bare)
        scout.send(partial(layout.scout, partial(collector.load, source)))
        scout.limit_time(source.method.timeout and max(source.method.timeout, 10))
        scout.limit_memory(source.method.max_memory)
        variables = self._hub.receive(scout)
        if not isinstance(variables, dict):  # A host will meet the same fault, and tell of it.
            return side.python, None
        variables.pop(EXTENSIONS_VARIABLE, None)
        return side.python, frozenset(variables.items())

    def ancestors(self, wanted: Sequence[tuple[Side, Needs, int]]) -> list[Process | None]:
        """Return one for each side, needs and family number; None where forking is unsafe."""
        importing = {}
        for side, needs, family in wanted:
            known = self._made.get(key := (needs, family))
            if self._hub.can_fork and (key not in self._made or (known and known.ending)):
                process = self._made[key] = self._spawn(side)
                if needs[1] is not None:
                    importing[key] = process
                    process.send(Perform(partial(layout.import_torch, dict(needs[1]))))
                    process.limit_time(TIME_TO_IMPORT)
        for key, process in importing.items():
            self._hub.receive(process)
            process.send(Perform(forking.hazard))
            if self._hub.receive(process) is not None:
                process.end()
                self._made[key] = None
            process.lift_limits()
        return [self._made.get((needs, family)) for _, needs, family in wanted]
