import math
from random import Random

from torchrig._schedule.reruns.bisecting import Bisection, narrow_down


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


def test_searches_share_their_commits_and_one_can_give_up():
    parents = {str(n): [str(n - 1)] for n in range(1, 65)}
    first_bad = {"early": 9, "late": 50}
    rounds = []

    def are_bad(questions):
        rounds.append(questions)
        return [int(commit) >= first_bad[subject] for commit, subject in questions]

    searches = {subject: Bisection(parents) for subject in first_bad}
    narrow_down(searches, are_bad)
    assert [search.suspects for search in searches.values()] == [["9"], ["50"]]
    assert rounds[0] == [("32", "early"), ("32", "late")]
    assert len(rounds) == 6

    broken = Bisection(parents)
    narrow_down({"case": broken}, lambda questions: [None] * len(questions), most_passed_over=3)
    assert len(broken.is_bad) == 3
