from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from torchrig._records.ending import Ending
from torchrig._records.status import FORKS, StartMethod
from torchrig._schedule.starting import (
    Choice,
    Health,
    LoadFailed,
    Patience,
    Started,
    Unsafe,
    decide,
)

KILLED, HUNG = Ending("exit", -9), Ending("timeout")


def test_five_kills_or_two_hangs_end_it():
    kills, hangs = Patience(int), Patience(int)
    assert [kills.outlasts(KILLED) for _ in range(5)] == [True] * 4 + [False]
    assert [hangs.outlasts(HUNG) for _ in range(2)] == [True, False]


def test_progress_renews_it():
    done = []
    patience = Patience(done.__len__)
    for _ in range(10):
        assert patience.outlasts(HUNG)
        done.append(1)


ORDER = list(StartMethod)


class AnyNews(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.choice, self.unsafe = Choice(tuple(ORDER)), set()

    def hear(self, event):
        before, self.choice = self.choice, decide(self.choice, event)
        assert ORDER.index(self.choice.method) >= ORDER.index(before.method)
        assert self.choice.preloads <= before.preloads
        if self.choice.method is not before.method:
            assert self.choice.generation > before.generation
            assert self.choice.reason != Choice(()).reason
        return before

    @rule(methods=st.lists(st.sampled_from(ORDER), max_size=2).map(tuple))
    def a_hazard(self, methods):
        self.unsafe |= set(methods) & set(FORKS)
        self.hear(Unsafe(methods, "a hazard"))

    @rule(news=st.sampled_from(Health))
    def news_of_the_fork_server(self, news):
        before = self.hear(news)
        is_kept = self.choice.generation == before.generation
        assert before.method is StartMethod.SPAWN or is_kept == (news is Health.READY)

    @rule(method=st.sampled_from(ORDER), was_killed=st.booleans(), has_patience=st.booleans())
    def a_failed_load(self, method, was_killed, has_patience):
        if method in FORKS and not (was_killed and has_patience):
            self.unsafe.add(method)
        self.hear(LoadFailed(method, was_killed, has_patience))

    @rule(worked=st.booleans(), age=st.integers(0, 1))
    def a_start(self, worked, age):
        before = self.hear(Started(worked, self.choice.generation - age))
        if worked or age:
            assert (self.choice.method, self.choice.generation) == (
                before.method,
                before.generation,
            )

    @invariant()
    def no_unsafe_method_is_left_and_spawning_always_is(self):
        assert self.unsafe.isdisjoint(self.choice.methods)
        assert self.choice.methods[-1] is StartMethod.SPAWN

    @invariant()
    def endless_bad_news_ends_in_spawning(self):
        for news in (lambda _: Health.LOST, lambda now: Started(False, now.generation)):
            choice = self.choice
            for _ in range(6):
                choice = decide(choice, news(choice))
            assert choice.method is StartMethod.SPAWN


TestAnyNews = AnyNews.TestCase
TestAnyNews.settings = settings(derandomize=True, deadline=None, database=None, max_examples=100)
