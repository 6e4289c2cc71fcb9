"""The statistics, on seeded simulations. Nothing here is timed."""

import math
import random
from collections import Counter

import pytest
from records import bench_record, result

from torchrig._bench.compare import saved
from torchrig._bench.stats import looks

MARGIN = 0.02
PAIR_SECONDS = 0.1
NOISES = {
    "normal": lambda draw: draw.gauss(0, 0.015),
    "wide": lambda draw: draw.gauss(0, 0.08),
    "outliers": lambda draw: draw.gauss(0, 0.3 if draw.random() < 0.1 else 0.015),
    "two modes": lambda draw: (
        draw.gauss(0, 0.01) + 0.15 * ((draw.random() < 0.2) - (draw.random() < 0.2))
    ),
}


def suite(draw, changes, noise, counted=True):
    """Take each case through its looks as a run does, and return the verdicts and the time."""
    budget, judgements, total = looks.Budget(2.5), [], 0
    for number, change in enumerate(changes):
        figures, share = [], looks.share_of_case(number, len(changes) * counted)
        for pairs in looks.LOOKS:
            figures += [math.log1p(change) + noise(draw) for _ in range(pairs - len(figures))]
            judgement = looks.judge(figures, share, MARGIN)
            if not budget.buys_another_look([judgement], pairs, pairs * PAIR_SECONDS):
                break
        budget.pay(pairs * PAIR_SECONDS)
        judgements.append(judgement)
        total += pairs * PAIR_SECONDS
    return judgements, total


def tally(judgements):
    return Counter(each.verdict for each in judgements)


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("noise", NOISES)
def test_few_unchanged_suites_have_any_false_alarm(noise, counted):
    draw = random.Random(1)
    tallies = [tally(suite(draw, [0] * 8, NOISES[noise], counted)[0]) for _ in range(200)]
    assert sum(bool(each["slower"] or each["faster"]) for each in tallies) <= 14  # 5%, and chance.


@pytest.mark.parametrize("noise", ["normal", "outliers"])
def test_real_changes_are_found_within_the_budget(noise):
    changes = [0.05, 0, 0.2, -0.05] * 50
    judgements, seconds = suite(random.Random(2), changes, NOISES[noise])
    assert tally(judgements[0::4])["slower"] >= 47
    assert tally(judgements[1::4])["same"] >= 40
    assert tally(judgements[2::4])["slower"] == 50
    assert tally(judgements[3::4])["faster"] >= 47
    assert seconds / len(changes) < 2.5


@pytest.mark.parametrize("change", [0, 0.03, 0.5])
def test_the_interval_at_the_last_look_taken_covers_the_truth(change):
    judgements, _ = suite(random.Random(3), [change] * 300, NOISES["normal"])
    assert sum(each.ratio.low <= 1 + change <= each.ratio.high for each in judgements) >= 285


def test_time_goes_to_undecided_cases_and_the_average_keeps_to_the_budget():
    budget, unclear = looks.Budget(2.5), looks.judge([0.1, -0.1] * 12, 1, MARGIN)
    assert not budget.buys_another_look([looks.judge([0.2, 0.201] * 2, 1, MARGIN)], 4, 0.4)
    assert not budget.buys_another_look([unclear], 24, 2.4)
    budget.pay(0.4)
    assert budget.buys_another_look([unclear], 24, 2.4)
    _, seconds = suite(random.Random(4), [0] * 100, NOISES["wide"])
    assert seconds <= 100 * 2.5 + 3 * 2.5


def test_a_large_change_outlasts_wild_pairs_by_borrowing_time():
    wild = lambda draw: draw.gauss(0, 0.5 if draw.random() < 0.25 else 0.05)  # noqa: E731
    judgements, _ = suite(random.Random(9), [0, 0, 0, 0.2] * 50, wild)
    assert tally(judgements[3::4])["slower"] >= 45


def test_pairs_from_the_same_ancestors_count_as_one():
    draw, alarms = random.Random(5), Counter()
    for _ in range(200):
        biases = [draw.gauss(0, 0.04) for _ in range(8)]
        figures = [biases[pair % 8] + draw.gauss(0, 0.005) for pair in range(64)]
        for families in (8, None):
            alarms[families] += looks.judge(figures, 1, MARGIN, families).verdict in (
                "slower",
                "faster",
            )
    assert alarms[8] <= 4 < 20 <= alarms[None]


def test_a_pairs_figure_ignores_drift_and_stalls_and_is_symmetric():
    draw = random.Random(6)
    drift = [draw.uniform(1, 2) for _ in range(12)]
    old, new = list(drift), [1.05 * each for each in drift]
    for stalled in range(7):
        (old if stalled % 3 else new)[stalled] *= 100
    assert looks.log_ratio(new, old) == pytest.approx(math.log(1.05))
    assert looks.log_ratio(old, new) == -looks.log_ratio(new, old)


def test_the_shares_of_an_uncounted_file_never_pass_the_whole():
    assert 0.99 < sum(looks.share_of_case(number, None) for number in range(100_000)) < 1


def saved_run(draw, changes, machine=1.0):
    """Each case drifts from run to run by more than its processes differ."""
    levels = [machine * (1 + change) * draw.lognormvariate(0, 0.05) for change in changes]
    times = [[level * draw.lognormvariate(0, 0.01) for _ in range(4)] for level in levels]
    return bench_record(
        [result(f"case{n}", each, yardstick=machine) for n, each in enumerate(times)]
    )


def test_saved_runs_allow_for_drift_yet_find_a_large_change():
    draw, alarms, caught = random.Random(7), 0, 0
    for _ in range(60):
        old = saved_run(draw, [0] * 30)
        new = saved_run(draw, [1.0] + [0] * 29, machine=draw.uniform(0.8, 1.3))
        first, *rest = saved.compare(old, new, "old", MARGIN).results
        caught += first.verdict == "slower"
        alarms += any(each.verdict in ("slower", "faster") for each in rest)
    assert (caught, alarms <= 5) == (60, True)


def test_saved_runs_do_not_take_a_change_in_every_case_for_drift():
    draw = random.Random(8)
    compared = saved.compare(saved_run(draw, [0] * 30), saved_run(draw, [0.8] * 30), "old", MARGIN)
    assert {each.verdict for each in compared.results} == {"slower"}


def test_a_verdict_that_waiting_for_a_core_accounts_for_is_refused():
    def judged(ratio, new, old):
        figures = [math.log(ratio) + each for each in (0, 0.001, -0.001, 0.002) * 4]
        return looks.judge(figures, 1, MARGIN).unless_held_up(new, old)

    assert judged(0.032, 0.0, 0.97).verdict == judged(1.5, 0.4, 0.0).verdict == "inconclusive"
    assert judged(1.0, 0.9, 0.9).verdict == "inconclusive"
    assert (judged(1.5, 0.4, 0.4).verdict, judged(9, 0.3, 0).verdict) == ("slower", "slower")
    assert not looks.Budget(2.5).buys_another_look([judged(0.032, 0.0, 0.97)], 4, 0.1)


def test_an_early_case_borrows_what_later_ones_are_likely_to_save():
    budget, unclear = looks.Budget(2.5), looks.judge([0.1, -0.1] * 12, 1, MARGIN)
    budget.cases_to_come = 5
    assert budget.buys_another_look([unclear], 24, 2.4)
    budget.pay(9)
    assert budget.buys_another_look([unclear], 4, 0.4)
    assert not budget.buys_another_look([unclear], 4, 1.2)
