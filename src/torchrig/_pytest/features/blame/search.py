"""Finding which earlier tests make a test fail, by as few runs as bisection allows."""

from collections.abc import Awaitable, Callable, Sequence

from torchrig._records.run import BlameVerdict

_REPEATS = 3
_MOST_CULPRITS = 4


async def find_culprits(
    earlier: Sequence[int], fails_after: Callable[[list[int]], Awaitable[bool]]
) -> tuple[BlameVerdict, list[int]]:
    """`fails_after` runs the given tests and then the victim, in a fresh process."""

    async def failures(tests: list[int]) -> int:
        return sum([await fails_after(tests) for _ in range(_REPEATS)])

    alone = await failures([])
    if alone:
        return ("fails-alone" if alone == _REPEATS else "sometimes"), []
    candidates = list(earlier)
    culprits: list[int] = []
    if not candidates or not await fails_after(candidates):
        return "sometimes", []
    while candidates and len(culprits) < _MOST_CULPRITS:
        # The shortest prefix that still breaks the victim ends in a test that is needed.
        passes = 0
        fails = len(candidates)
        while fails - passes > 1:
            middle = (passes + fails) // 2
            if await fails_after(candidates[:middle] + culprits):
                fails = middle
            else:
                passes = middle
        culprits.insert(0, candidates[fails - 1])
        del candidates[fails - 1 :]
        if await fails_after(culprits):
            candidates = []
    culprits[:0] = candidates
    # Chance can steer a bisection, so believe it only if both ends hold again.
    if await failures(culprits) < _REPEATS or await failures([]):
        return "sometimes", []
    return "order", culprits
