"""`--seeds N`."""

import shlex
import shutil
from collections import Counter

import pytest


def seeds(run):
    return {name: test["seeds"] for name, test in run.tests.items()}


@pytest.mark.parametrize("flags", [[], ["-p", "randomly"]], ids=["plain", "randomly"])
def test_runs_are_spent_only_where_they_can_differ(project, flags):
    project.tests("""
        import random, numpy, torch
        @pytest.fixture(autouse=True)
        def counted(request): note(request.node.name)
        @pytest.fixture(scope="module")
        def drawn(): return torch.rand(1)
        @pytest.fixture(scope="module")
        def plain(): return torch.ones(1)
        def test_nothing(plain, tmp_path): torch.manual_seed(1); torch.ones(2).sum()
        def test_torch(): torch.nn.Linear(2, 2)
        def test_numpy(): numpy.random.rand()
        def test_random(): random.random()
        def test_unseeded_generator(): numpy.random.default_rng().random()
        def test_fixture(drawn): pass
        def test_fixture_again(request): request.getfixturevalue("drawn")
        def test_restores_torch():
            with torch.random.fork_rng(): torch.rand(1)
        def test_restores_directly():
            state = torch.default_generator.get_state()
            torch.rand(1)
            torch.default_generator.set_state(state)
        def test_restores_numpy():
            state = numpy.random.get_state()
            numpy.random.rand()
            numpy.random.set_state(state)
        def test_restores_random():
            state = random.getstate()
            random.random()
            random.setstate(state)
        def test_seeds_too_late():
            torch.rand(1)
            torch.manual_seed(0)
        def test_draws_after_a_fixed_part():
            with torch.random.fork_rng():
                torch.manual_seed(0)
                torch.rand(1)
            torch.rand(1)
        def test_fixed():
            torch.manual_seed(0), numpy.random.seed(0), random.seed(0)
            torch.rand(1), numpy.random.rand(), random.random()
        def test_nothing_own_generator(): torch.rand(1, generator=torch.Generator().manual_seed(0))
    """)
    run = project.rig("--seeds=3", "-j2", *flags)
    run.assert_passed(15)
    once = {
        "test_nothing": "nothing",
        "test_fixed": "fixed",
        "test_nothing_own_generator": "nothing",
    }
    assert {name: each["draws"] for name, each in seeds(run).items() if "draws" in each} == once
    counts = {name: 1 if name in once else 3 for name in run.tests}
    assert {name: each["run"] for name, each in seeds(run).items()} == counts
    for name, count in Counter(project.notes()).items():
        assert count in ((1, 2) if name in once else (3,))  # A second run looks for cached draws.
    assert "1 test set a fixed seed: test_it.py::test_fixed" in run.output
    assert len(run.verdicts) == 15


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("def value(): return torch.rand(1)", []),
        ("def value(): return torch.rand(1)", ["--start=spawn", "--seeds=4"]),
        ("def value(x=torch.rand(1)): return x", []),
        ("from drawing import value", []),
    ],
    ids=["in the test", "spawn", "at import", "in a helper's import"],
)
def test_each_failing_seed_repeats_its_failure(project, source, flags):
    project.write("drawing.py", "import torch\ndef value(x=torch.rand(1)): return x")
    project.tests(f"""
        import torch
        {source}
        def test_it():
            note(x := value().item())
            assert x > 0.3
            assert x < 0.7
    """)
    run = project.rig("--seeds=8", "--seed=1", "-j2", *flags)
    tried, values = run.tests["test_it"]["seeds"], set(project.notes())
    assert (
        len(values) == tried["run"] > len(tried["failed"]) == sum(not 0.3 < x < 0.7 for x in values)
    )
    details = run.failure("test_it")["details"]
    assert details.startswith(f"failed under {len(tried['failed'])} of {tried['run']} seeds")
    assert ("The seed decides it" in details, run.last_line, run.status) == (True, "1 failed", 1)
    assert details.count("AssertionError: --seed") == len(
        {x < 0.5 for x in values if not 0.3 < x < 0.7}
    )
    assert project.run(*shlex.split(run.tests["test_it"]["reproduce"])).status == 1
    assert project.rig(f"--seed={tried['failed'][-1]}").status == 1
    assert {*project.notes()} <= values


def test_a_failure_by_something_else_and_a_crash(project):
    project.tests("""
        import random, torch
        def test_once():
            random.random()
            assert not first_time()
        def test_crashes():
            if random.random() < 0.5: segfault()
        @pytest.mark.rig(ranks=2, backend="gloo")
        def test_ranks():
            assert random.random() < 0.7
    """)
    run = project.rig("--seeds=8", "--seed=0", "-j2")
    assert list(run.outcomes.values()) == ["failed", "crashed", "failed"]
    assert seeds(run)["test_once"] == {"run": 8, "failed": [0], "repeats": False}
    assert "Something other than the seed decides it" in run.failure("test_once")["details"]
    assert "test_it.py:10 crashed: --seed" in run.failure("test_crashes")["details"]
    assert (seeds(run)["test_ranks"]["repeats"], "rank" in run.failure("test_ranks")) == (
        True,
        True,
    )
    assert (
        project.run(
            "torchrig", "replay", shutil.copy(project.scratch / "record.json", project.path)
        ).status
        == 1
    )


@pytest.mark.parametrize("filled_by", ["a test", "an import"])
def test_a_draw_that_is_found_in_a_cache_counts(project, filled_by):
    project.write("data.py", "import functools, random\nsample = functools.cache(random.random)")
    first = (
        "def test_first(): sample()"
        if filled_by == "a test"
        else "sample()\ndef test_first(): pass"
    )
    project.tests(f"from data import sample\n{first}", "test_a.py")
    project.tests(
        """
        from data import sample
        def test_small(): assert sample() < 0.7
        def test_also(): assert sample() < 1
        def test_nothing(): pass
        """,
        "test_b.py",
    )
    run = project.rig("-j1", "--seed=0", "--seeds=20")
    seeds = {name: test["seeds"] for name, test in run.tests.items()}
    assert (run.outcomes["test_small"], seeds["test_also"]["run"]) == ("failed", 20), run.output
    assert seeds["test_nothing"]["draws"] == "nothing"
    assert project.repeat(run.tests["test_small"]["reproduce"]).status == 1


def test_the_seed_decides_hypothesis_examples(project):
    project.tests("""
        from hypothesis import given, settings, strategies
        @settings(max_examples=5, database=None)
        @given(strategies.integers())
        def test_varies(n): note(n)
        @settings(max_examples=5, derandomize=True)
        @given(strategies.integers())
        def test_fixed(n): pass
    """)
    examples = []
    for seed in (1, 1, 2):
        project.rig("-j1", f"--seed={seed}").assert_passed(2)
        examples.append(project.notes())
    assert examples[0] == examples[1] != examples[2]
    tests = project.rig("-j1", "--seeds=3").tests
    assert (tests["test_varies"]["seeds"]["run"], tests["test_fixed"]["seeds"]["draws"]) == (
        3,
        "fixed",
    )


def test_the_systems_numbers_and_a_librarys_own_generator_are_draws(project):
    project.tests("""
        import random, secrets, sympy, tempfile, uuid
        def test_nothing(): uuid.uuid4(), tempfile.TemporaryFile().close()
        def test_sympy(): sympy.randprime(2, 100)
        def test_system(): random.SystemRandom().random()
        def test_secrets(): secrets.token_hex()
        def test_urandom(): os.urandom(4)
    """)
    run = project.rig("--seeds=3")
    runs = {name: test["seeds"]["run"] for name, test in run.tests.items()}
    assert runs == dict.fromkeys(runs, 3) | {"test_nothing": 1}, run.output
