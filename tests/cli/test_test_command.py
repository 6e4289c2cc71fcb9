"""Arguments: how they are spelled, where they come from, and what a wrong one gets."""

import pytest

from torchrig._cli.test import pytest_arguments

TOML_TABLE = "tool.pytest" if pytest.version_tuple >= (9,) else "tool.pytest.ini_options"


@pytest.mark.parametrize(
    ("typed", "passed"),
    [
        ("-j2 -kjit", "--rig-jobs=2 -kjit"),
        ("-xj 4", "-x --rig-jobs=4"),
        ("--timeout 5 a.py --json=r.json", "--rig-timeout=5 a.py --rig-json=r.json"),
        ("--seed 1 -- --seed 2 -j", "--rig-seed=1 --seed 2 -j"),
        ("--timeout-method thread", "--timeout-method thread"),
    ],
)
def test_our_options_are_respelled_and_others_pass_through(typed, passed):
    assert list(pytest_arguments(typed.split())) == passed.split()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--max-memory", "lots"], "--max-memory: 'lots' is not a size"),
        (["--timeout"], "--timeout needs a value"),
        (["--basetemp", "/proc/x"], "temporary folder"),
        (["--leak"], "unrecognized arguments: --leak; did you mean --leaks?"),
        (["missing.py"], "file or directory not found: missing.py"),
        (["-k", "and and"], "Wrong expression passed to '-k'"),
    ],
)
def test_a_wrong_argument_gets_one_line_and_status_4(project, args, cause):
    project.tests("def test_it(): note('ran')")
    run = project.run("torchrig", "test", "-qq", *args)
    assert (run.status, project.notes()) == (4, [])
    assert [cause in line for line in run.output.strip().splitlines()] == [True], run.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("timeout='soon'", "rig(timeout=): 'soon' is not a duration"),
        ("timeout=True", "True is not a duration"),
        ("timout=3", "did you mean timeout?"),
        ("30", "takes only keywords"),
        ("gpus=1.5", "1.5 is not a whole number"),
        ("crashes='yes'", "is not True or False"),
    ],
)
def test_a_wrong_marker_stops_the_run_before_any_test(project, arguments, cause):
    project.tests(f"def test_a(): note('ran')\n@pytest.mark.rig({arguments})\ndef test_b(): pass")
    run = project.rig("-qq")
    assert (run.status, project.notes()) == (4, [])
    assert "test_it.py::test_b: " in run.output
    assert cause in run.output


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\nrig_jobs = 3\nrig_seed = 11\nrig_timeout = 0.3"),
        ("pyproject.toml", f"[{TOML_TABLE}]\nrig_jobs = 3\nrig_seed = 11\nrig_timeout = 0.3"),
    ],
)
def test_configuration_gives_defaults_that_flags_override(project, name, text):
    (project.path / "pytest.ini").unlink()
    project.write(name, text)
    project.tests("def test_it(): hang()")
    run = project.rig("-j1")
    assert (run.record["jobs"], run.record["seed"]) == (1, 11)
    assert run.failure("test_it")["message"] == "timed out in call after 0.3 s"


def test_help_and_wrong_commands(project):
    assert "--max-memory SIZE" in project.run("torchrig", "test", "--help").output
    assert project.run("torchrig", "tset").status == 4
