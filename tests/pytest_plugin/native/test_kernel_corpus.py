"""Each fault of the kernels corpus is found by its flag, and by no other."""

import json
import re
import shutil

import pytest
from projects import ROOT

CORPUS = ROOT / "tests/corpus/kernels"
EXPECTED = json.loads((CORPUS / "expected.json").read_text())
FAIL_ANYWAY = {
    "test_crashes_in_a_kernel",
    "test_hangs_in_a_kernel",
    "test_fails_for_its_own_reason",
}


@pytest.mark.parametrize("flags", [["--sanitize"], ["--leaks"], ["--sanitize", "--leaks"]])
def test_the_corpus(kernels, flags):
    shutil.copy(CORPUS / "test_kernels.py", kernels.path)
    # Without guards, the first two would write into the heap.
    unsafe = [] if "--sanitize" in flags else ["-k", "not one_past and not overruns"]
    run = kernels.rig("-j1", *flags, *unsafe)
    failed = {name for name, outcome in run.outcomes.items() if outcome != "passed"}
    found = {name for name, each in EXPECTED.items() if each.get("flag") in flags}
    assert failed == found | FAIL_ANYWAY, run.output
    for name in failed:
        report = run.failure(name)["details"]
        assert all(re.search(each, report) for each in EXPECTED[name]["says"]), report
        assert not any(each in report for each in EXPECTED[name].get("never_says", ())), report
