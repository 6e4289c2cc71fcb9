"""Which two failures are the same one."""

import pytest

from torchrig._schedule.reruns.alike import Likeness
from torchrig._schedule.reruns.rerun import Frame, RerunResult, Symptom

ROOTS = ["/today", "/cache/code/today"]
LIKENESS = Likeness(ROOTS, ROOTS, "/tmp")


def failed(message="", outcome="failed", **facts):
    return RerunResult([Symptom(outcome, "call", message, **facts)])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("assert 0.11 < 0.1", "assert -3e-07 < 12."),
        ("tensor([ 0.5000, -1.0000])", "tensor([10.5, 2.0])"),
        (
            "Run(['/today/a', 'long', 'words'], code=1)",
            "Run(['/cache/code/today/a', 'lo...ds'], code=1)",
        ),
        ("<Net at 0x7f12ab>", "<Net at 0x55aa00>"),
        ("no /today/data/a.json", "no /cache/code/today/data/a.json"),
        ("in /tmp/pytest-1/gw0-1/test_a0", "in /tmp/pytest-1/b0/gw1-0/test_a1"),
        ("/tmp/tmpa1b2_3c4.pt", "/tmp/tmpzzzz9999.pt"),
        ("job 123e4567-e89b-12d3-a456-426614174000", "job 00000000-aaaa-1111-bbbb-222222222222"),
        ("assert tensor([0.1, 0.2, 0.3...9, 0.8]) == a", "assert tensor([-0.15, -0....-0.8]) == a"),
    ],
)
def test_what_differs_by_chance_does_not_count(first, second):
    assert LIKENESS.change(failed(first), failed(second)) == "fails-alike"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("assert 0.11 < 0.1", "assert nan < 0.1"),
        ("assert inf < 0.1", "assert -inf < 0.1"),
        ("assert inf < 0.1", "assert nan < 0.1"),
        ("tensor([0.1, 0.2, 0.3...9, 0.8])", "tensor([0.1, nan, 0.3...9, 0.8])"),
        ("tensor([0.1, 0.2...9, 0.8])", "tensor([0.1, nan...9, 0.8])"),
        ("Errors:\nkey", "Errors:\nsize"),
        ("not for float16", "not for float32"),
        ("no /today/data/a.json", "no /today/other/a.json"),
        ("shape [2, 3]", "shape [2, 3, 4]"),
        ("deadlock: rank 0 waits", "deadlock: rank 1 waits"),
        ("Loading... key", "Parsing... key"),
    ],
)
def test_all_else_in_the_message_counts(first, second):
    assert LIKENESS.change(failed(first), failed(second)) == "fails-differently"


def test_each_failure_needs_one_of_its_own_on_the_baseline():
    one, two = failed(subtest="(n=1)"), failed(subtest="(n=2)")
    both = RerunResult([*one.symptoms, *two.symptoms])
    twice = RerunResult([*one.symptoms] * 2)
    assert LIKENESS.is_among(one, both)
    assert not any(LIKENESS.is_among(each, one) for each in (two, both, twice, RerunResult()))


def test_a_hang_is_known_by_the_tests_own_line():
    def at(root, inner, outcome):
        frames = [
            Frame(f"{root}/test_a.py", "test", "f()", 0),
            Frame(f"{root}/lib.py", "f", inner, 0),
        ]
        return failed(outcome=outcome, frames=frames)

    for outcome, is_alike in (("timeout", True), ("crashed", False)):
        pair = at("/today", "a", outcome), at("/cache/code/today", "b", outcome)
        assert LIKENESS.is_among(*pair) == is_alike


def test_a_temporary_folder_whose_own_name_is_random():
    likeness = Likeness(ROOTS, ROOTS, "/tmp/tmpa1b2c3d4")
    assert likeness.is_among(failed("/tmp/tmpa1b2c3d4/a/x1"), failed("/tmp/tmpa1b2c3d4/b/c/x2"))
