"""What is timed, and what is said about it. No test here judges a real duration."""

import math
import random
import statistics

import pytest
from projects import ROOT

from torchrig._bench.child import timing
from torchrig._bench.child.workloads import Prepared
from torchrig._bench.plan import Method
from torchrig._bench.stats.estimates import Estimate, estimate, verdict


def test_the_interval_covers_the_truth_as_often_as_it_claims():
    draw = random.Random(0)
    for processes in (3, 10):
        estimates = [
            estimate([draw.lognormvariate(0, 0.1) for _ in range(processes)]) for _ in range(2000)
        ]
        assert 0.88 <= statistics.mean(each.low <= 1 <= each.high for each in estimates) <= 0.99


@pytest.mark.parametrize(
    ("ratio", "word"),
    [
        ((1.1, 1.01, 1.2), "slower"),
        ((0.9, 0.8, 0.99), "faster"),
        ((1.01, 1.005, 1.015), "same"),
        ((1.1, 0.99, 1.2), "inconclusive"),
    ],
)
def test_verdicts(ratio, word):
    assert verdict(Estimate(*ratio), 0.02) == word


def test_warm_up_outlasts_a_slow_start_and_fits_the_block(monkeypatch):
    clock = {"now": 0.0, "cost": 5e-3}

    def call():
        clock["now"] += clock["cost"]
        clock["cost"] = max(1e-5, clock["cost"] * 0.9)

    monkeypatch.setattr(timing, "perf_counter", lambda: clock["now"])
    watch = timing.Stopwatch(Prepared(call), "cpu", Method())
    watch.warm_up(5e-3)
    assert (watch.block(), watch.length) == (pytest.approx(1e-5), 100)


@pytest.mark.parametrize(
    ("cost", "has_settled", "settling_s"),
    [
        (lambda now: 2e-3, True, 0),
        (lambda now: 2e-3 + 2e-3 * max(0, 1 - now / 3), True, 3.2),
        (lambda now: 2e-3 + 2e-3 * math.exp(-now), True, 4.5),
        (lambda now: 4e-3 - 1e-4 * now, False, 12),
    ],
)
def test_a_call_is_watched_until_it_settles(monkeypatch, cost, has_settled, settling_s):
    clock = [0.0]

    def call():
        clock[0] += cost(clock[0])

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    watch = timing.Stopwatch(Prepared(call), "cpu", Method())
    assert watch.warm_up(cost(0), None) == pytest.approx(settling_s, rel=0.3)
    assert watch.has_settled == has_settled
    assert not has_settled or watch.block() == pytest.approx(2e-3, rel=0.01)


def test_a_block_that_waited_for_a_core_is_taken_again(monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", lambda: 0.0)

    class Waits:
        readings = iter([0, 5, 5, 9, 9, 9])

        def seconds(self):
            return next(self.readings)

        def ask_for_slices(self, seconds): ...

    calls = []
    watch = timing.Stopwatch(Prepared(lambda: calls.append(1)), "cpu", Method())
    assert (watch.clear_block(Waits())[1], len(calls)) == (0, 3)


def test_modes_variants_and_memory(project):
    project.benchmarks("""
        import torch
        class Counted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                note(os.getpid())
                return x * 2
            @staticmethod
            def backward(ctx, grad): return grad * 2
        class WrongGradient(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * 3)
        @benchmark(modes=["backward"])
        def gradient():
            x = torch.ones(1000, requires_grad=True)
            return {"right": lambda: Counted.apply(x), "wrong": lambda: WrongGradient.apply(x)}
        @benchmark(rtol=0, atol=0.01)
        def rivals():
            x, out = torch.ones(1000), torch.empty(1000)
            return {
                "plain": lambda: torch.mul(x, 2, out=out),
                "same buffer, wrong": lambda: torch.mul(x, 3, out=out),
                "crashes": segfault,
                "close": lambda: (x + x).add(0.001),
            }
        @benchmark()
        def unchecked(): return {"raises": lambda: 1 / 0, "other": lambda: 1}
        @benchmark()
        def mixed(): return {"a": lambda: (torch.ones(1), 1), "b": lambda: (torch.ones(1), 2)}
        @benchmark()
        def silent(): return {"a": lambda: None, "b": lambda: None}
        @benchmark()
        def threads(): return lambda: 1 / (torch.get_num_threads() == 1)
        class Net(torch.nn.Linear):
            def forward(self, x, scale):
                assert self.training == torch.is_grad_enabled()
                if self.training and self.weight.item() != 1 and first_time("stepped"): pass
                return super().forward(x) * scale
        @benchmark()
        def model():
            net = Net(1, 1)
            torch.nn.init.ones_(net.weight)
            return Model(net, {"x": torch.ones(1), "scale": 2}, loss=torch.sum)
    """)
    run = project.bench(".", "--threads=1")
    assert run.statuses == {
        "gradient right backward": "ok",
        "gradient wrong backward": "failed",
        "rivals plain": "ok",
        "rivals same buffer, wrong": "failed",
        "rivals crashes": "crashed",
        "rivals close": "ok",
        "unchecked raises": "failed",
        "unchecked other": "skipped",
        "mixed a": "ok",
        "mixed b": "failed",
        "silent a": "ok",
        "silent b": "ok",
        "threads": "ok",
        "model eval": "ok",
        "model train": "ok",
    }
    assert "not checked against 'a'" in run.results["silent b"]["warnings"][0]
    forwards = project.notes()
    assert len(forwards) == len(set(forwards)) == 4  # Once in each fresh process.
    assert (project.path / "stepped.flag").exists()
    wrong, close = run.results["rivals same buffer, wrong"], run.results["rivals close"]
    assert (wrong["ratio"], wrong["median_s"]) == (None, None)
    assert "disagrees with 'plain'" in wrong["message"]
    assert close["ratio_low"] <= close["ratio"] <= close["ratio_high"]
    assert close["peak_bytes"] == pytest.approx(8000, abs=16)
    assert run.record["machine"]["torch"]["threads"] == 1


def test_compile_time_is_apart_and_recompiles_and_fallbacks_are_flagged(project):
    project.benchmarks("""
        import itertools, torch
        x = torch.ones(8, requires_grad=True)
        @benchmark(compilers=["eager", "aot_eager"], modes=["forward", "backward"])
        def steady(): return lambda: x.sin().cos()
        @benchmark(compilers=["aot_eager"])
        def never_compiled():
            hidden = torch.compiler.disable(lambda: x.sin())
            return lambda: hidden()
        def changing(limit):
            torch._dynamo.config.recompile_limit = limit
            step, names = torch.compile(lambda name: x + len(name), backend="eager"), itertools.count()
            return lambda: step(str(next(names)))
        @benchmark()
        def past_the_limit(): return changing(2)
        @benchmark()
        def recompiling(): return changing(1000)
    """)
    results = project.bench(".").results
    said = {
        label: " ".join(w for w in each["warnings"] if "noisy" not in w)
        for label, each in results.items()
    }
    assert [label for label in results if "steady" in label and said[label]] == []
    assert [results[label]["compile_s"] is None for label in results if "steady" in label] == [
        True,
        False,
    ] * 2
    assert "no compiled code ran" in said["never_compiled aot_eager"]
    assert "after too many recompiles" in said["past_the_limit"]
    assert "recompiled while being timed" in said["recompiling"]


def test_check(project):
    project.benchmarks("""
        import torch
        KEPT = []
        @benchmark()
        def runs_once():
            x = torch.ones(3)
            return lambda: note("called") or {"out": [x + 1]}
        @benchmark()
        def not_finite(): return lambda: (torch.ones(2), torch.ones(3) / 0)
        @benchmark()
        def misplaced(): return lambda: torch.ones(2, device="meta")
        @benchmark(modes=["train"])
        def stays():
            KEPT.append(torch.nn.Linear(10, 10))
            return Model(KEPT[0], torch.ones(10))
        @benchmark(modes=["train"], compilers=["aot_eager"])
        def compiled(): return Model(torch.nn.Linear(10, 10), torch.ones(10))
    """)
    run = project.bench(".", "--check", f"--junitxml={project.scratch / 'junit.xml'}")
    assert [verdict for *_, verdict in run.verdicts] == [
        "passed",
        "failed",
        "failed",
        "passed",
        "failed",
    ]
    assert (run.status, project.notes()) == (1, ["called"])
    for text in (
        "of shape [3] is not finite",
        "is on meta, not cpu",
        "440 B on cpu remained",
        "KEPT -> list[0]",
    ):
        assert text in run.output


def test_the_examples_pass_their_check(project):
    run = project.bench(
        ROOT / "examples" / "benchmarks", "--check", "--device=cpu", "-k", "not language"
    )
    assert (run.status, list(run.statuses.values())) == (0, ["ok"] * 14)
