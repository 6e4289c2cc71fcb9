"""Which outcomes `--sanitize` and `--leaks` change in real suites, and what valgrind would cost.

python benchmarks/sanitize.py [outcomes] [valgrind]

steps/checks.py has the cost of the two flags.
"""

import json
import subprocess
from collections import Counter

import suites
from harness import CACHE, MORE_SUITES, PYTEST, TORCHRIG, Suite, report, run_parts


def valgrind(rounds: int) -> None:
    suite = Suite.real("roma")
    suite.seconds(PYTEST)
    under_it = suite.seconds(["valgrind", "--quiet", *PYTEST])
    report("pytest under valgrind / without, roma", under_it, suite.seconds(PYTEST))


def _tests(suite: Suite, *flags: str) -> dict[str, dict]:
    record = CACHE / "sanitize.json"
    words = [*TORCHRIG, "-j2", "--seed=1", f"--json={record}", *flags, *suite.args]
    subprocess.run(words, cwd=suite.cwd, env=suite.env, capture_output=True)
    written = json.loads(record.read_text())
    for fault in written.get("faults", ()):
        print(f"  fault: {fault}")
    return {test["id"]: test for test in written["tests"]}


def outcomes(rounds: int) -> None:
    more = [name for name, suite in suites.load(MORE_SUITES).items() if "plain" in suite]
    for name in [*suites.load(), *more]:
        suite = Suite.real(name)
        plain = _tests(suite)
        for flag in ("--sanitize", "--leaks"):
            tests = _tests(suite, flag)
            changed = [key for key in plain if plain[key]["outcome"] != tests[key]["outcome"]]
            verdicts = Counter(each.get("leak_check", {}).get("verdict") for each in tests.values())
            del verdicts[None]
            print(f"{name} {flag}: {len(changed)} of {len(plain)} changed", *verdicts.items())
            for key in changed:
                said = (each["details"][:400] for each in tests[key].get("failures", ()))
                print(f"  {key}: {tests[key]['outcome']}", *said, flush=True)


if __name__ == "__main__":
    run_parts(str(__doc__), outcomes, valgrind)
