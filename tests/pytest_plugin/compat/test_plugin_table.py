"""Each plugin is tried beside plain pytest. Set UPDATE_DOCS=1 to write the manual's table."""

import os
import re
from importlib.metadata import version

import pytest
from projects import ROOT

# The name to load it by, flags, a suite that needs it, and what was tried in words.
PLUGINS = {
    "flaky": (
        "flaky",
        [],
        "from flaky import flaky\nTRIES = []\n@flaky(max_runs=2)\n"
        "def test_it(): TRIES.append(1); assert len(TRIES) == 2",
        "It reruns a test, and its report is printed.",
    ),
    "hypothesis": (
        "hypothesispytest",
        [],
        "from hypothesis import given, strategies\nclass TestIt:\n"
        "    @given(strategies.integers())\n    def test_it(self, n): assert n < 17",
        "It finds and shrinks a failure.",
    ),
    "pytest-benchmark": (
        "benchmark",
        [],
        "def test_it(benchmark): assert benchmark(int) == 0",
        "Its tests run once, untimed. Its gate is refused.",
    ),
    "pytest-cov": (
        "pytest_cov",
        ["--cov=.", "--cov-fail-under=100"],
        "def test_it(): pass\ndef unused():\n    pass",
        "Its gate fails the run.",
    ),
    "pytest-dependency": (
        "dependency",
        [],
        "@pytest.mark.dependency()\ndef test_a(): pass\n@pytest.mark.dependency()\ndef test_b(): 1 / 0\n"
        "@pytest.mark.rig(isolate='test')\n@pytest.mark.dependency(depends=['test_a'])\ndef test_c(): 1 / 0\n"
        "@pytest.mark.dependency(depends=['test_b'])\ndef test_d(): pass",
        "Its tests stay in order, and a fresh worker is told the earlier results.",
    ),
    "pytest-randomly": (
        "randomly",
        ["-p", "no:cacheprovider", "--randomly-seed=4"],
        "import random\n@pytest.mark.parametrize('n', range(8))\ndef test_it(n): assert random.random() < 0.5",
        "Each test draws the same numbers.",
    ),
    "pytest-rerunfailures": (
        "rerunfailures",
        ["--reruns=1"],
        "TRIES = []\ndef test_it(): TRIES.append(1); assert len(TRIES) == 2",
        "It reruns a test.",
    ),
    "pytest-split": (
        "pytest-split",
        ["--splits=2", "--group=2"],
        "def test_a(): 1 / 0\ndef test_b(): pass",
        "It chooses the same tests.",
    ),
    "pytest-timeout": (
        "timeout",
        [],
        "@pytest.mark.timeout(0.2)\ndef test_it(): hang()",
        "Its marker fails a hang.",
    ),
    "pytest-xdist": (
        "xdist",
        ["-n2"],
        "def test_it(worker_id, testrun_uid): assert worker_id.startswith('gw')",
        "Its flags and fixtures work, and it is switched off.",
    ),
}


@pytest.mark.parametrize("name", PLUGINS)
def test_the_status_and_the_outcomes_are_plain_pytests(project, name):
    plugin, flags, source, _ = PLUGINS[name]
    project.tests(source)
    plain, ours = project.pytest("-p", plugin, *flags), project.rig("-j2", "-p", plugin, *flags)
    assert plain.status in (0, 1), plain.output
    tests = [each for each in ours.verdicts if each[0] != "torchrig"]
    assert (ours.status, tests) == (plain.status, plain.verdicts), ours.output
    assert ("test_it failed" in ours.output) == ("test_it failed" in plain.output)


def test_pytest_forked(project):
    project.tests("""
        @pytest.mark.forked
        def test_passes(): note(os.getpid())
        @pytest.mark.forked
        def test_dies(): os.abort()
        def test_plain(): note(os.getpid())
    """)
    run = project.rig("-j1", "-p", "pytest_forked")
    assert list(run.outcomes.values()) == ["passed", "crashed", "passed"]
    assert len(set(project.notes())) == 2


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="the table is of the newest plugins")
def test_the_manual_has_the_table():
    tried = {name: each[-1] for name, each in PLUGINS.items()}
    tried["pytest-forked"] = "Each marked test gets a worker of its own."
    rows = "".join(f"| {name} | {version(name)} | {tried[name]} |\n" for name in sorted(tried))
    page = ROOT / "docs" / "plugins.md"
    wanted = re.sub(r"(?<=What was tried \|\n\|---\|---\|---\|\n)(\|.*\n)*", rows, page.read_text())
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(wanted)
    assert rows in page.read_text()
