"""The leak checks that work anywhere, with no pytest and no worker."""

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from torchrig._probes.allocator import UnprovedError
from torchrig._probes.leaks import census, growth, holders
from torchrig._probes.leaks.census import Census
from torchrig._records.leaks import EVERYWHERE, by_device, explanation, total_by_device


class LeakError(AssertionError):
    """Tensor memory was kept. The message says how much, of what shape, and what holds it."""

    __module__ = "torchrig"


@contextlib.contextmanager
def _counting() -> Iterator[None]:
    import torch  # noqa: F401

    try:
        yield
    except UnprovedError as error:
        raise RuntimeError(f"tensor memory could not be counted: {error}") from None
    finally:
        census.pause()
    caveat = census.caveat()
    if caveat is not None:
        warnings.warn(f"torchrig's leak check is less exact than usual: {caveat}", stacklevel=2)


def _survey() -> tuple[Callable[[], Census], dict[int, int]]:
    """Return a way to take a census that knows of frozen tensors, and containers' lengths by id."""
    objects = holders.all_objects(sys._getframe())
    known = census.scan(objects, EVERYWHERE)
    lengths = {
        id(each): size for each in objects if (size := holders.container_length(each)) is not None
    }
    objects.clear()
    return partial(Census, EVERYWHERE, known), lengths


@contextlib.contextmanager
def no_leaks() -> Iterator[None]:
    """Raise LeakError if the block keeps any tensor memory, on the CPU or an accelerator.

    A tensor that takes the place of one of the same size, as a fresh gradient does, is not
    kept. A cache that the block fills is, so warm up first or use `check_leaks`.
    """
    __tracebackhide__ = True
    with _counting():
        take_census, lengths = _survey()
        before = take_census()
        yield
        after = take_census()
    blocks = after.newer_than(before)
    found = holders.find(blocks, {}, frame=sys._getframe())
    alive = after.survivors(before.blocks)
    freed = Counter(
        (address[0], block.size) for address, block in before.blocks.items() if address not in alive
    )
    for address, block in list(blocks.items()):
        holder = found.get(address, holders.Holder(holders.UNSEEN))
        appended = any(length > lengths.get(identity, length) for identity, length in holder.sizes)
        if holder.kept_by != "code":
            del blocks[address]
        elif freed[address[0], block.size] and not appended:
            freed[address[0], block.size] -= 1
            del blocks[address]
    kept = growth.group(blocks, found, {}) + growth.unlisted(before, after)
    if kept:
        raise LeakError(f"the block kept {by_device(total_by_device(kept))}\n{explanation(kept)}")


def check_leaks(step: Callable[[], object]) -> None:
    """Call `step` again and again, and raise LeakError if it keeps ever more tensor memory."""
    __tracebackhide__ = True
    repeats = growth.Repeats(step)
    with _counting():
        take_census, _ = _survey()
        check = growth.repeat(repeats, take_census)
        if check.verdict == "leaked":
            check = growth.explain(
                check, repeats, take_census, named=lambda: {"the step": step}, frame=sys._getframe()
            )
    if check.verdict == "leaked":
        calls = "each call" if repeats.period == 1 else f"every {repeats.period} calls"
        raise LeakError(f"{calls} kept {by_device(check.bytes)} more\n{explanation(check.kept)}")
    if check.verdict == "not-confirmed":
        warnings.warn(f"the step may leak: {check.reason}", stacklevel=2)
