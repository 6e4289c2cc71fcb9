"""`--reseed`: the seeds that a suite sets vary too."""

import pytest

DRAWS = {
    "torch": "torch.manual_seed(0); value = torch.rand(1).item()",
    "generator": "value = torch.rand(1, generator=torch.Generator().manual_seed(0)).item()",
    "numpy": "numpy.random.seed(0); value = numpy.random.rand()",
    "state": "value = numpy.random.RandomState(0).rand()",
    "default_rng": "value = numpy.random.default_rng(0).random()",
    "random": "random.seed(0); value = random.random()",
    "private": "value = random.Random(0).random()",
}
IMPORTS = "import numpy, random, torch\n"


def test_each_way_to_seed_varies_and_equal_seeds_stay_equal(project):
    tests = [f"def test_{name}(): {code}; note(['{name}', value])" for name, code in DRAWS.items()]
    project.tests(IMPORTS + "\n".join(tests))
    project.tests(
        IMPORTS
        + """
def test_equal():
    torch.manual_seed(3)
    own = torch.Generator().manual_seed(torch.initial_seed())
    assert torch.initial_seed() == 3 and torch.rand(4).equal(torch.rand(4, generator=own))
    numpy.random.seed(3); random.seed(3)
    assert numpy.random.rand() == numpy.random.RandomState(3).rand() != numpy.random.RandomState(4).rand()
    assert random.random() == random.Random(3).random()
def test_draws_nothing(): torch.manual_seed(3)
""",
        "test_equal.py",
    )
    run = project.rig("--seeds=3", "--reseed", "-j2")
    run.assert_passed(len(DRAWS) + 2)
    notes = project.notes()
    values = {name: len({value for each, value in notes if each == name}) for name in DRAWS}
    assert values == dict.fromkeys(DRAWS, 3)
    assert run.tests["test_draws_nothing"]["seeds"]["run"] == 1


@pytest.mark.parametrize("where", ["test", "file", "conftest"])
def test_a_lucky_seed_is_found_and_the_printed_command_repeats_it(project, where):
    seeding = "import torch; torch.manual_seed(0)"
    project.write("conftest.py", seeding if where == "conftest" else "")
    project.tests(f"""
        import torch
        {seeding if where == "file" else ""}
        def test_it():
            {seeding if where == "test" else ""}
            note(value := torch.rand(1).item())
            assert value < 0.5
    """)
    project.rig("--seeds=6", "--seed=0").assert_passed(1)
    run = project.rig("--seeds=6", "--seed=0", "--reseed")
    failure = run.failure("test_it")["details"]
    assert "The seed decides it" in failure
    project.notes()
    assert project.repeat(run.tests["test_it"]["reproduce"]).status == 1
    assert str(project.notes()[0]) in failure
