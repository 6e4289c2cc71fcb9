"""What `--seeds`, `--tolerances`, `--bisect` and `--build` cost, and what they find in real suites.

python benchmarks/explaining.py [PART...] [--rounds N]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import suites
from harness import CACHE, PYTEST, TORCHRIG, Suite, alternating, medians, report, run_parts

SMALL = """
import torch

def test_it():
    x = torch.randn(16, 16)
    torch.testing.assert_close(x.softmax(1).sum(1), torch.ones(16))
"""
BROKEN = """
import torch, mylib

def test_it():
    assert mylib.double(torch.ones(1)) == 2
"""
GIT = ["git", "-c", "user.name=n", "-c", "user.email=n@example.com"]


def seeds(rounds: int) -> None:
    """The 50 runs of pytest are alike, so 5 are timed in each round."""
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite.made(Path(folder), SMALL)
        ours = partial(suite.seconds, [*TORCHRIG, "--seeds=50"])
        times = alternating(rounds, ours, lambda: 10 * sum(suite.seconds(PYTEST) for _ in range(5)))
    report("--seeds 50 / 50 runs of pytest", *times)


def tolerances(rounds: int) -> None:
    plain, measuring = (
        [*TORCHRIG, "-j2", "--seed=0"],
        [*TORCHRIG, "-j2", "--seed=0", "--tolerances"],
    )
    for name in ("linear_operator", "pytorch_optimizer"):
        suite = Suite.real(name)
        print(f"{name}: the same outcomes: {suite.outcomes(plain) == suite.outcomes(measuring)}")
        report(
            f"--tolerances / without, {name}",
            *medians(rounds, (suite, measuring, 0), (suite, plain, 0)),
        )


def bisect(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite.made(Path(folder), BROKEN)
        Path(folder, ".gitignore").write_text("__pycache__\n.pytest_cache\n")
        suite.seconds([*GIT, "init"])
        for number in range(65):
            source = f"def double(x):\n    return x * {2 + (number > 41)}\n" + "#\n" * number
            Path(folder, "mylib.py").write_text(source)
            suite.seconds([*GIT, "add", "-A"])
            suite.seconds([*GIT, "commit", "-m", str(number)])

        def with_git() -> float:
            steps = ["start", "HEAD", "HEAD~64"], ["run", *PYTEST], ["reset"]
            return sum(suite.seconds([*GIT, "bisect", *each]) for each in steps)

        ours = partial(suite.seconds, [*TORCHRIG, "--against=HEAD~64", "--bisect"], 1)
        report("--bisect / git bisect run pytest, 64 commits", *alternating(rounds, ours, with_git))


def builds(rounds: int) -> None:
    """Bisect the example's kernel, with nothing built or cached. This is one round."""
    example = Path(__file__).parents[1] / "examples" / "extension" / "make_history.py"
    flags = "--against=main", "--bisect", f"--build={sys.executable} setup.py build_ext --inplace"
    for command in (TORCHRIG, [*TORCHRIG[:3], "bench"]):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, example, project := Path(folder, "rowsum")], check=True)
            env = os.environ | {"XDG_CACHE_HOME": folder}
            done = subprocess.run(
                [*command, *flags], cwd=project, env=env, capture_output=True, text=True
            )
        count = (done.stdout + done.stderr).count("torchrig: building")
        answers = re.findall(r"first (?:bad commit is|slow:) .*", done.stdout)
        print(f"{command[3]}: {count} builds, the working tree's included; {answers}", flush=True)


def findings(rounds: int) -> None:
    for name in suites.load():
        suite, file = Suite.real(name), CACHE / f"{name}-seeds.json"
        flags = "-j2", "--seed=0", "--seeds=20", "--tolerances", f"--json={file}"
        subprocess.run(
            [*TORCHRIG, *flags, *suite.args], cwd=suite.cwd, env=suite.env, capture_output=True
        )
        record = json.loads(file.read_text())
        varying = sum(test["seeds"]["run"] > 1 for test in record["tests"])
        tests, seconds = len(record["tests"]), record["duration_s"]
        print(f"{name}: {varying} of {tests} tests drew, in {seconds:.0f} s", flush=True)
        for test in record["tests"]:
            if test["seeds"]["failed"]:
                print(f"  {test['id']}: {test['seeds']}")
        for line in record.get("tolerances", ()):
            if line["vacuous"] or line["used"] > 0.5:
                print(f"  {line['line']}: used {line['used']:.3g}{', vacuous' * line['vacuous']}")


if __name__ == "__main__":
    run_parts(str(__doc__), seeds, tolerances, bisect, builds, findings)
