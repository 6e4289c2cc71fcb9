"""`--seed` repeats a test wherever it runs, and the suite's own seeds come first."""

import random
import shlex

import pytest

DRAW = """
    import random, numpy, torch
    def draw(): return [random.random(), numpy.random.rand(), torch.rand(1).item()]
    def seed(n): random.seed(n); numpy.random.seed(n); torch.manual_seed(n)
"""


def test_a_test_draws_the_same_alone_as_in_the_suite(project):
    project.write("drawing.py", DRAW)
    project.tests("from drawing import *\nDATA = draw()\ndef test_other(): draw()", "test_a.py")
    project.tests("""
        from drawing import *
        DATA = draw()
        @pytest.fixture(scope="module")
        def weights(): return draw()
        def test_seeds_itself(weights): seed(0)
        @pytest.mark.parametrize("n", range(2))
        def test_draws(weights, n):
            note([DATA, weights, draw()])
            assert n == 0
    """)
    run = project.rig("-j1")
    first, second = project.notes()
    assert all(a != b for a, b in zip(first[2], second[2], strict=True))
    assert f"seed {run.record['seed']};" in run.output

    command = shlex.split(run.tests["test_draws[1]"]["reproduce"])
    assert project.run(*command, "--start=spawn").last_line == "1 failed"
    assert project.notes() == [second]

    project.rig(f"--seed={run.record['seed'] + 1}", "test_it.py::test_draws[1]")
    (other,) = project.notes()
    assert all(a != b for part in range(3) for a, b in zip(other[part], second[part], strict=True))


def test_seeds_from_an_import_or_a_shared_fixture_give_what_plain_pytest_gives(project):
    project.write("drawing.py", DRAW)
    project.tests("""
        from drawing import *
        seed(7)
        DATA = draw()
        @pytest.mark.parametrize("n", range(3))
        def test_import(n): note([0, n, draw()])
    """)
    project.tests(
        """
        from drawing import *
        @pytest.mark.rig(group="one stream")
        class TestClass:
            @classmethod
            def setup_class(cls): seed(9)
            @pytest.mark.parametrize("n", range(3))
            def test_fixture(self, n): note([1, n, draw()])
        """,
        "test_later.py",
    )
    assert project.pytest().status == 0
    plain = project.notes()
    project.rig("-j3").assert_passed(6)
    assert sorted(project.notes()) == plain


def test_a_conftest_seed_rules_only_the_generator_that_it_seeds(project):
    project.write("conftest.py", "import random\nrandom.seed(3)")
    project.tests(
        "import random, numpy\ndef test_it(): note([random.random(), numpy.random.rand()])"
    )
    project.pytest()
    project.rig("--seed=1")
    project.rig("--seed=2", "--start=spawn")
    python, numpy = zip(*project.notes(), strict=True)
    assert (len(set(python)), len(set(numpy))) == (1, 3)


def test_a_helpers_seed_rules_every_file_after_it(project):
    project.write("common.py", "import random\nrandom.seed(3)")
    for name in "ab":
        project.tests(
            f"import common, random\ndef test_{name}(): note(random.random())", f"test_{name}.py"
        )
    project.rig("-j1")
    assert project.notes() == [random.Random(3).random()] * 2


@pytest.mark.parametrize("start", ["auto", "spawn"])
@pytest.mark.parametrize("comment", ["", "# Nothing here sets a seed."])
def test_who_seeds_decides_and_not_the_words_in_a_file(project, comment, start):
    project.write("common.py", "import random\nrandom.seed(3)")
    project.write("tools.py", "import numpy\ndef fix(): numpy.random.seed(5)")
    draws = "note([random.random(), numpy.random.rand()])"
    header = (
        f"{comment}\ntry: import absent\nexcept ImportError: pass\nimport common, numpy, random"
    )
    project.tests(
        f"{header}, tools\ntools.fix()\nrandom.random()\ndef test_a(): {draws}", "test_a.py"
    )
    project.tests(f"{header}\ndef test_b(): {draws}", "test_b.py")
    for seed in (1, 2):
        project.rig("-j1", "--isolate=file", f"--seed={seed}", f"--start={start}").assert_passed(2)
    a, b, a_again, b_again = project.notes()
    helpers = random.Random(3)
    assert (b[0], a[0], b_again[0]) == (first := helpers.random(), helpers.random(), first)
    assert a == a_again
    assert len({a[1], b[1], b_again[1]}) == 3
