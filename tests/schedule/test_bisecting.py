import math
from random import Random

from torchrig._schedule.reruns.bisecting import Bisection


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
        rounds = 0
        while commits := search.next(draw.randint(1, 3)):
            rounds += 1
            search.is_bad |= {c: None if int(c) in skipped else int(c) >= culprit for c in commits}
        assert str(culprit) in search.suspects
        assert set(map(int, search.suspects[:-1])) <= set(skipped)
        assert skipped or rounds <= math.ceil(math.log2(size))
