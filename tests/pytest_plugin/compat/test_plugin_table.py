"""Each plugin is tried beside plain pytest. Set UPDATE_DOCS=1 to write the manual's table."""

import os
import re
from importlib.metadata import distributions, version

import pytest
from other_plugins import OTHER_PLUGINS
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


def prepare(project, name):
    """Write the plugin's suite, and return its flags."""
    plugin = OTHER_PLUGINS[name]
    project.use_plugins()
    for file, text in plugin.files.items():
        project.write(file, text)
    flags = [*(word for each in plugin.loaded_as for word in ("-p", each)), *plugin.flags]
    if plugin.first_flags:
        project.pytest(*flags, *plugin.first_flags)
    return flags


@pytest.mark.parametrize("name", OTHER_PLUGINS)
def test_whole_in_shards_and_with_a_crash(project, name):
    flags, said = prepare(project, name), OTHER_PLUGINS[name].said
    plain = project.pytest(*flags, *["-p", "xdist", "-n1"] * OTHER_PLUGINS[name].is_as_under_xdist)
    expected = said(project, plain)
    assert plain.status in (0, 1), plain.output
    assert len(plain.verdicts) >= 2, plain.output

    whole = project.rig("-j2", *flags)
    assert (whole.status, whole.verdicts) == (plain.status, plain.verdicts), whole.output
    assert said(project, whole) == expected, whole.output
    assert whole.record["notes"] == []

    statuses, verdicts, heard = [], [], []
    for shard in ("1/2", "2/2"):
        run = project.rig("-j1", f"--shard={shard}", *flags)
        statuses.append(run.status)
        verdicts += run.verdicts
        heard += said(project, run)
    assert (max(statuses), sorted(verdicts)) == (plain.status, plain.verdicts), run.output
    assert set(heard) == set(expected)

    project.tests("def test_crashes(): segfault()", "test_a_crash.py")
    crashed = project.rig("-j1", *flags)
    others = [each for each in crashed.verdicts if each[1] != "test_crashes"]
    assert (crashed.status, others) == (1, plain.verdicts), crashed.output
    assert crashed.outcomes["test_crashes"] == "crashed"
    assert [each for each in said(project, crashed) if "crash" not in each] == expected


@pytest.mark.parametrize("flags", [["--shard=1/2"], ["--changed"], ["-j2"], ["-k", "a or b"]])
@pytest.mark.parametrize("with_xdist", [[], ["-p", "xdist"]])
def test_an_update_of_snapshots_keeps_those_of_the_tests_left_out(project, flags, with_xdist):
    loading = prepare(project, "syrupy")
    for _ in range(2):
        assert project.rig(*loading, *with_xdist, *flags, "--snapshot-update").status == 0
    plain = project.pytest(*loading)
    assert (plain.status, "4 snapshots passed" in plain.output) == (0, True), plain.output


def test_an_unused_snapshot_still_fails_the_run(project):
    flags = prepare(project, "syrupy")
    project.tests("def test_a(snapshot): assert [2, 3] == snapshot")
    assert project.rig("-j2", *flags).status == project.pytest(*flags).status == 1


def test_inline_snapshot_cannot_write_from_a_worker_and_the_remedy_is_named(project):
    run = project.rig(*prepare(project, "inline-snapshot"), "--inline-snapshot=fix")
    assert (run.status, "--no-rig" in run.output) == (4, True), run.output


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
def test_the_manual_has_the_table(project):
    tried = {name: each[-1] for name, each in PLUGINS.items()}
    tried["pytest-forked"] = "Each marked test gets a worker of its own."
    versions = {name: version(name) for name in tried}
    tried |= {name: each.tried for name, each in OTHER_PLUGINS.items()}
    for each in distributions(path=[str(project.use_plugins())]):
        versions[each.name.replace("_", "-")] = each.version
    rows = "".join(f"| {name} | {versions[name]} | {tried[name]} |\n" for name in sorted(tried))
    page = ROOT / "docs" / "reference" / "plugins.md"
    wanted = re.sub(r"(?<=What was tried \|\n\|---\|---\|---\|\n)(\|.*\n)*", rows, page.read_text())
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(wanted)
    assert rows in page.read_text()
