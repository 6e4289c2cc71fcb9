"""Timing two processes in short alternating blocks, so that drift falls on both alike."""

import random
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from torchrig._bench.controller.handles import WorkerHandle
from torchrig._bench.messages import Ready, Turn

_ROUNDS = 12
_FEWEST_ROUNDS = 4
_SECONDS_FOR_ROUNDS = 0.04
_LONGEST_ALTERNATION = 0.1
_ALIKE = 2
_shuffle = random.SystemRandom().shuffle


def _take(worker: WorkerHandle, order: Turn | None) -> Any:
    """Let it run for one order. Then it stops, or its threads would spin in wait for more."""
    worker.resume(order)
    answer = worker.hear()
    if answer is not None:
        worker.process.await_pause()
    return answer


def run_pair(starters: Sequence[Callable[[], WorkerHandle]]) -> list[WorkerHandle]:
    """Start each worker, alternate their blocks, and see them to their ends. Only one ever runs."""
    order = list(range(len(starters)))
    _shuffle(order)
    workers: dict[int, WorkerHandle] = {}
    ready: dict[int, Ready] = {}
    for number in order:
        worker = workers[number] = starters[number]()
        answer = worker.hear()
        if answer is not None:
            worker.process.await_pause()
            ready[number] = answer
    for variant in dict.fromkeys(name for each in ready.values() for name in each.blocks):
        having = [number for number in ready if not workers[number].is_over]
        _alternate(variant, [(workers[n], ready[n]) for n in having if variant in ready[n].blocks])
    for number in order:
        if not workers[number].is_over:
            _take(workers[number], None)
    return [workers[number] for number in sorted(workers)]


def run_apart(starters: Sequence[Callable[[], WorkerHandle]]) -> list[WorkerHandle]:
    """See each worker to its end before the next starts, where they do not fit together."""
    order = list(range(len(starters)))
    _shuffle(order)
    workers: dict[int, WorkerHandle] = {}
    rounds: dict[str, int] = {}
    for number in order:
        worker = workers[number] = starters[number]()
        ready = worker.hear()
        if ready is None:
            continue
        worker.process.await_pause()
        for variant, (length, seconds) in ready.blocks.items():
            for _ in range(rounds.setdefault(variant, _rounds(length * seconds))):
                if not worker.is_over:
                    _take(worker, Turn(variant, length, ready.core))
        if not worker.is_over:
            _take(worker, None)
    return [workers[number] for number in sorted(workers)]


def _rounds(block_seconds: float) -> int:
    return min(_ROUNDS, max(_FEWEST_ROUNDS, round(_SECONDS_FOR_ROUNDS / max(block_seconds, 1e-9))))


def _alternate(variant: str, workers: list[tuple[WorkerHandle, Ready]]) -> None:
    if not workers:
        return
    blocks = [ready.blocks[variant] for _, ready in workers]
    lengths = [length for length, _ in blocks]
    if max(lengths) <= _ALIKE * min(lengths):  # So that a block's fixed cost weighs the same.
        lengths = [min(lengths)] * len(workers)
    longest = max(length * seconds for length, (_, seconds) in zip(lengths, blocks, strict=True))
    core = workers[-1][1].core
    end = monotonic() + _LONGEST_ALTERNATION
    for number in range(_rounds(longest) // 2 * 2):
        if number % 2 == 0:
            # On a busy machine each turn waits for a core, and more pairs tell more than rounds.
            if number >= _FEWEST_ROUNDS and monotonic() > end:
                break
            directions = [1, -1]
            _shuffle(directions)
        direction = directions[number % 2]
        for (worker, _), length in list(zip(workers, lengths, strict=True))[::direction]:
            if not worker.is_over:
                core = _take(worker, Turn(variant, length, core)) or core
