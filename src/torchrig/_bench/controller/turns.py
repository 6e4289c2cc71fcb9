"""Timing two processes in short alternating blocks, so that drift falls on both alike."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from torchrig._bench.controller.handles import Running
from torchrig._bench.messages import Ready, Turn

_ROUNDS = 12
_FEWEST_ROUNDS = 4
_SECONDS_FOR_ROUNDS = 0.04
_ALIKE = 2
_shuffle = random.SystemRandom().shuffle


def _take(running: Running, order: Turn | None) -> Any:
    """Let it run for one order. Then it stops, or its threads would spin in wait for more."""
    running.process.send(order)
    running.process.resume()
    if (answer := running.hear()) is not None:
        running.process.await_pause()
    return answer


def run_pair(starters: Sequence[Callable[[], Running]]) -> list[Running]:
    """Start each side, alternate their blocks, and see them to their ends. Only one ever runs."""
    order = list(range(len(starters)))
    _shuffle(order)
    sides: dict[int, Running] = {}
    ready: dict[int, Ready] = {}
    for number in order:
        side = sides[number] = starters[number]()
        if (answer := side.hear()) is not None:
            side.process.await_pause()
            ready[number] = answer
    for variant in dict.fromkeys(name for each in ready.values() for name in each.blocks):
        having = [number for number in ready if sides[number].outcome is None]
        _alternate(variant, [(sides[n], ready[n]) for n in having if variant in ready[n].blocks])
    for number in order:
        if sides[number].outcome is None:
            _take(sides[number], None)
    return [sides[number] for number in sorted(sides)]


def _alternate(variant: str, sides: list[tuple[Running, Ready]]) -> None:
    if not sides:
        return
    blocks = [ready.blocks[variant] for _, ready in sides]
    lengths = [length for length, _ in blocks]
    if max(lengths) <= _ALIKE * min(lengths):  # So that a block's fixed cost weighs the same.
        lengths = [min(lengths)] * len(sides)
    longest = max(length * seconds for length, (_, seconds) in zip(lengths, blocks, strict=True))
    rounds = min(_ROUNDS, max(_FEWEST_ROUNDS, round(_SECONDS_FOR_ROUNDS / max(longest, 1e-9))))
    # A long call spans many time slices, and has no clear spell to find.
    if crowded := longest < _SECONDS_FOR_ROUNDS / 2 and any(ready.crowded for _, ready in sides):
        rounds = _FEWEST_ROUNDS
    directions = [1, -1] * (rounds // 2)
    _shuffle(directions)
    core = sides[-1][1].core
    for direction in directions:
        for (running, _), length in list(zip(sides, lengths, strict=True))[::direction]:
            if running.outcome is None:
                core = _take(running, Turn(variant, length, core, crowded)) or core
