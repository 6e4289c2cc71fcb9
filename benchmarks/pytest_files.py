"""Real libraries' pytest-benchmark files: their ids, and their verdicts against themselves.

python benchmarks/pytest_files.py

The ids should be pytest-benchmark's, and no case should be called slower or faster than itself.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import PYTEST, Suite, describe_machine

ONCE = ["--benchmark-min-rounds=1", "--benchmark-max-time=0"]

if __name__ == "__main__":
    describe_machine()
    for name in sys.argv[1:] or ("torchcurves", "safetensors"):
        suite = Suite.real(name)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "out.json")
            suite.env["TMPDIR"] = folder
            suite.seconds([*PYTEST, *ONCE, f"--benchmark-json={file}"])
            theirs = [each["fullname"] for each in json.loads(file.read_text())["benchmarks"]]
            bench = [sys.executable, "-m", "torchrig", "bench", "--noise", f"--json={file}"]
            seconds = suite.seconds(bench)
            ours = [
                each for each in json.loads(file.read_text())["results"] if each["status"] == "ok"
            ]
        verdicts = dict(Counter(each["verdict"] for each in ours))
        is_same = [each["id"] for each in ours] == theirs
        print(f"{name}: {len(ours)} cases, the same ids: {is_same}; {verdicts}; {seconds:.0f} s")
