"""The labelled faults, by the corpus's own rules but in few runs, since each imports torch."""

import json
import re
import shutil

import score
from projects import ROOT

CORPUS = ROOT / "tests" / "corpus" / "faults"
EXPECTED = json.loads((CORPUS / "expected.json").read_text())
HANGS = ("test_polls_for_ever", "test_deadlocks_in_c", "test_hangs_deaf", "test_is_suspended")


def test_every_fault_in_a_test(project):
    files = [name for name in EXPECTED if name.endswith(".py")]
    for name in files:
        shutil.copy(CORPUS / name, project.path)
    # Short limits for the hangs alone, so that a busy machine cannot fail a healthy test.
    project.tests(
        f"""
        def pytest_itemcollected(item):
            if item.name in {HANGS}:
                item.add_marker(pytest.mark.rig(timeout=0.5))
        """,
        "conftest.py",
    )
    run = project.rig("-j1", "--max-memory=1GB", "--timeout=60")
    assert (run.status, run.record["start"]) == (1, "collected-template")
    for name in files:
        expected = EXPECTED[name]
        suite = type(run.junit)("testsuite")
        suite.extend(c for c in run.junit.iter("testcase") if c.get("classname") == name[:-3])
        wanted = {key: value for key, value in expected.items() if key[0] != "_"}
        assert score.verdict_problems(suite, wanted) == [], name
        assert all(text in run.output for text in expected.get("_report_contains", []))
        if pattern := expected.get("_failure_matches"):
            assert re.search(pattern, next(suite.iter("failure")).get("message"))
