"""Going through a trace's threads, to learn which module and operator each event belongs to."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

from torchrig._records.traces.trace_file import (
    CHILDREN,
    KINDS,
    LINE,
    MEMORY,
    MODULE,
    NO_LINES,
    NO_MEMORY,
    SIGNAL,
    THREADS,
    Event,
)

_OPERATOR_KINDS = frozenset({"cpu_op", "Operator", "cpu_instant_event", ""})
_BACKWARD = "autograd::engine::evaluate_function: "
_PYTORCHS_MODULE = "nn.Module: "
_OPTIMIZER = "Optimizer.step#"
_NAMED_SPANS = (_PYTORCHS_MODULE, _OPTIMIZER)
_INSTANTS = frozenset({MEMORY, CHILDREN, KINDS, NO_LINES, THREADS, NO_MEMORY, SIGNAL})
Phase = Literal["forward", "backward", "optimizer"]
Thread = tuple[int | str, int | str]


@dataclass
class Module:
    """What a module and those inside it did. Times are the CPU's."""

    calls: int = 0
    forward_s: float = 0.0
    backward_s: float = 0.0
    allocated_bytes: int = 0
    """All that it allocated, forward and backward, on any device, whether freed or not."""


@dataclass
class Operator:
    calls: int = 0
    seconds: float = 0.0
    allocated_bytes: int = 0


class Scope(NamedTuple):
    name: str
    within: frozenset[str]
    """Itself, the modules that called it, and the containers that its path goes through."""


class Context(NamedTuple):
    scope: Scope | None = None
    operator: str | None = None
    """The outermost since the module began, unless a backend names its own."""
    backward: bool = False
    phase: Phase | None = None
    line: Event | None = None
    """In backward work, the mark of the forward line that caused it."""


class Interval(NamedTuple):
    """One forward pass, backward pass or step of an optimizer."""

    start: float
    end: float
    phase: Phase


class _Piece(NamedTuple):
    """A part of a phase, such as one call of an outermost module."""

    interval: Interval
    module: str | None = None


class _Forward(NamedTuple):
    """The operator that made one node of autograd's graph."""

    scope: Scope | None = None
    event: Event | None = None


def _by_thread(events: Iterable[Event], lines: list[Event]) -> dict[Thread, list[Event]]:
    threads: dict[Thread, list[Event]] = defaultdict(list)
    begun: dict[Thread, list[Event]] = defaultdict(list)
    for event in events:
        phase = event.ph
        if phase == "B":
            begun[event.pid, event.tid].append(event)
        elif phase == "E" and (stack := begun[event.pid, event.tid]):
            end = event.ts
            event = stack.pop()
            phase = "X"
            event.dur = end - event.ts
        if phase == "X":
            kind = event.cat
            if event.dur < 0:  # A clock that was set back.
                event.dur = 0.0
            is_named = event.name.startswith(_NAMED_SPANS) and not kind.startswith("gpu_")
            if kind in _OPERATOR_KINDS or kind == MODULE or is_named:
                threads[event.pid, event.tid].append(event)
        elif event.name == LINE:
            lines.append(event)
        elif event.name in _INSTANTS and event.args is not None:
            event.dur = -1.0  # So that it sorts after a span that begins with it.
            threads[event.pid, event.tid].append(event)
    for each in threads.values():
        each.sort(key=attrgetter("dur"), reverse=True)
        each.sort(key=attrgetter("ts"))
    return threads


def _joined(pieces: list[_Piece]) -> list[Interval]:
    """What lies inside a piece, as an optimizer's closure does, is a part of it.

    A forward pass ends where one of its outermost modules is called again.
    """
    whole: list[Interval] = []
    called: set[str] = set()
    for piece, module in sorted(pieces, key=attrgetter("interval")):
        if whole and piece.end <= whole[-1].end:
            continue
        if whole and piece.phase == whole[-1].phase != "optimizer" and module not in called:
            whole[-1] = whole[-1]._replace(end=piece.end)
        else:
            whole.append(piece)
            called.clear()
        if module is not None:
            called.add(module)
    return whole


class Spans:
    """A trace's modules and operators, and the owner of each memory event."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.modules: dict[str, Module] = defaultdict(Module)
        self.operators: dict[str, Operator] = defaultdict(Operator)
        self.memory: list[tuple[Event, Context]] = []
        self.lent: list[tuple[Event, str, bool]] = []
        """Work outside its module's span: the event, the module, and whether it is backward."""
        self.root: str | None = None
        self.children_s = 0.0
        """The processor time of child processes, which are not traced."""
        self.other_threads: list[str] = []
        """The other Python threads that ran, and are not traced either."""
        self.mishaps: list[tuple[Event, Context]] = []
        """Failed allocations, and the signal that ended the run."""
        self.start = math.inf
        self.end = -math.inf
        self._scopes: dict[tuple[Scope | None, str], Scope] = {}
        self._in_forward: dict[str, Scope] = {}
        self._forward: dict[tuple[int | str, int], _Forward] = {}
        self._running: dict[int | str, tuple[list[float], list[Scope | None]]] = {}
        self.lacks_lines = False
        self.used_lines: dict[float, Event] = {}
        """The marks that some allocation has needed."""
        self._pieces: dict[int | str, list[_Piece]] = defaultdict(list)
        self._lines: list[Event] = []
        threads = _by_thread(events, self._lines)
        self._lines.sort(key=lambda each: each.ts)
        self._line_times = [each.ts for each in self._lines]
        modules = {
            thread: len([each for each in spans if each.cat in (MODULE, "python_function")])
            for thread, spans in threads.items()
        }
        # Other threads work for the modules of the first, and look them up in what it leaves.
        for thread in sorted(threads, key=lambda each: (-modules[each], threads[each][0].ts)):
            self._walk(thread[0], threads[thread])
        self.phases = {process: _joined(each) for process, each in self._pieces.items()}

    def _line_at(self, time: float) -> Event | None:
        at = bisect.bisect(self._line_times, time)
        return self._lines[at - 1] if at else None

    def line_of(self, time: float, context: Context) -> str | None:
        mark = context.line or self._line_at(time)
        if mark is None or mark.args is None:
            return None
        self.used_lines[mark.ts] = mark
        return mark.args.line

    def phase_at(self, process: int | str, time: float) -> Interval | None:
        phases = self.phases.get(process, [])
        at = bisect.bisect(phases, (time, math.inf))
        return phases[at - 1] if at and time <= phases[at - 1].end else None

    def _scope(self, outer: Scope | None, event: Event) -> Scope:
        scope = self._scopes.get((outer, event.name))
        if scope is None:
            name = event.name
            within = set(outer.within if outer else ())
            if event.cat != MODULE:  # PyTorch names a class and a number, not a path.
                name = name.removeprefix(_PYTORCHS_MODULE)
                name = name if outer is None else f"{outer.name}.{name}"
            elif event.args is not None and event.args.root is not None:
                self.root = event.args.root
                within.add(self.root)
            parts = name.split(".")
            within.update(".".join(parts[: length + 1]) for length in range(len(parts)))
            scope = self._scopes[outer, event.name] = Scope(name, frozenset(within))
        return scope

    def _enter_module(self, event: Event, outer: Context) -> Context:
        scope = self._scope(outer.scope, event)
        if not outer.backward:
            self._in_forward[scope.name] = scope
        elif (
            event.cat == MODULE
        ):  # A checkpoint's second forward, in whichever step needs it first.
            scope = self._in_forward.get(scope.name, scope)
            for name in outer.scope.within - scope.within if outer.scope else ():
                self.modules[name].backward_s -= event.dur * 1e-6
        new = scope.within - outer.scope.within if outer.scope else scope.within
        self.modules[scope.name].calls += scope.name in new
        for name in new:
            if outer.backward:
                self.modules[name].backward_s += event.dur * 1e-6
            else:
                self.modules[name].forward_s += event.dur * 1e-6
        return Context(
            scope, None, outer.backward, "backward" if outer.backward else "forward", outer.line
        )

    def _enter_backward(self, event: Event, outer: Context, forward: _Forward) -> Context:
        scope, cause = forward
        line = outer.line or (cause and self._line_at(cause.ts + cause.dur / 2))
        if cause is not None and not outer.backward and (scope is None or not scope.within):
            self._pieces[event.pid].append(
                _Piece(Interval(cause.ts, cause.ts + cause.dur, "forward"))
            )
        if scope is not None:
            self.lent.append((event, scope.name, True))
            counted = outer.scope.within if outer.backward and outer.scope else frozenset()
            for name in scope.within - counted:
                self.modules[name].backward_s += event.dur * 1e-6
        return Context(scope, event.name.removeprefix(_BACKWARD), True, "backward", line)

    def _running_at(self, process: int | str, time: float) -> Scope | None:
        times, scopes = self._running[process]
        return scopes[bisect.bisect(times, time) - 1]

    def _walk(self, process: int | str, events: list[Event]) -> None:
        is_first = process not in self._running
        times, scopes = self._running.setdefault(process, ([-math.inf], [None]))
        forward = self._forward
        memory = self.memory
        operators = self.operators
        stack: list[tuple[float, Context]] = []
        end = math.inf
        context = Context()
        latest_backward = _Forward()
        for event in [*events, Event(ts=math.inf)]:
            time = event.ts
            args = event.args
            while stack and (time > end or (time == end and event.dur > 0)):
                ended = end
                inner = context
                end, context = stack.pop()
                if is_first and inner.scope is not context.scope:
                    times.append(ended)
                    scopes.append(context.scope)
            if event.dur < 0:
                if event.name == CHILDREN and args is not None:
                    self.children_s += args.children_ms / 1000
                elif event.name == THREADS and args is not None:
                    self.other_threads += args.threads
                elif event.name in (NO_MEMORY, SIGNAL):
                    self.mishaps.append((event, context))
                elif event.name == NO_LINES:
                    self.lacks_lines = True
                elif not is_first and not stack:
                    memory.append((event, Context(self._running_at(process, time))))
                else:
                    memory.append((event, context))
                continue
            name = event.name
            sequence = -1 if args is None else args.sequence
            if name.startswith(_OPTIMIZER):  # It owns what it allocates, but is no module.
                entered = Context(
                    Scope(name.removeprefix(_OPTIMIZER), frozenset()), phase="optimizer"
                )
            elif event.cat not in _OPERATOR_KINDS:
                entered = self._enter_module(event, context)
            elif name.startswith(_BACKWARD):
                # AccumulateGrad has no number, and runs straight after the node that feeds it.
                if sequence >= 0:
                    latest_backward = forward.get((process, sequence), _Forward())
                entered = self._enter_backward(event, context, latest_backward)
            else:
                is_forward = sequence >= 0 and not (context.backward and name == context.operator)
                if is_forward and (is_first or (process, sequence) not in forward):
                    forward[process, sequence] = _Forward(context.scope, event)
                backend = args and args.backend
                if (context.operator is not None and not backend) or not name:
                    continue
                scope = context.scope
                if backend and not is_first and not stack:
                    scope = self._running_at(process, time)
                    self.lent += [(event, scope.name, False)] if scope else []
                entered = Context(scope, f"{backend}::{name}" if backend else name, *context[2:])
            if entered.phase is not None and context.phase is None:
                interval = Interval(time, time + event.dur, entered.phase)
                module = name if entered.phase == "forward" else None
                self._pieces[process].append(_Piece(interval, module))
            if entered.operator is not None:
                totals = operators[entered.operator]
                totals.calls += 1
                totals.seconds += event.dur * 1e-6
            if is_first and entered.scope is not context.scope:
                times.append(time)
                scopes.append(entered.scope)
            stack.append((end, context))
            end = time + event.dur
            context = entered
            self.end = max(self.end, end)
        self.start, self.end = min(self.start, events[0].ts), max(self.end, events[-1].ts)
