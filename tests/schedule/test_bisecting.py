import math
from random import Random

from torchrig._schedule.bisecting import Bisection


def test_the_first_bad_commit_is_always_among_the_suspects_and_alone_without_skips():
    for seed in range(300):
        draw, is_linear = Random(seed), seed % 2
        size = draw.randint(1, 40)
        parents = {
            str(n): [str(n - 1), *([] if is_linear else [str(draw.randint(-1, n - 1))])]
            for n in range(size)
        }
        culprit, skipped = (
            draw.randrange(size),
            draw.sample(range(size), draw.choice([0, size // 3])),
        )
        search = Bisection(parents)
        while (commit := search.next()) is not None:
            search.is_bad[commit] = None if int(commit) in skipped else int(commit) >= culprit
        assert str(culprit) in search.suspects
        assert set(map(int, search.suspects[:-1])) <= set(skipped)
        assert skipped or len(search.is_bad) <= math.ceil(math.log2(size))
