"""Seeded projects and series of edits, after each of which plain pytest judges `--changed`.

Every test notes the values that it computes. So a test that was wrongly left out is caught even
if it would still have passed: plain pytest gets a value that it never passed with.
"""

import json
import re
import shutil
import time
from collections import Counter, defaultdict
from random import Random

from habits import HABITS
from projects import SUPPORT

from torchrig._records.run import FAILURES

HEADER = "import colorsys, functools, multiprocessing, os, pathlib, pytest\nfrom values import *\n"
MODULES = ("pkg.one", "pkg.two")
FILES = ("test_a.py", "test_b.py", "test_c.py")
_SWITCH = re.compile(r" \?([xyz])$")
_SECONDS_TO_SETTLE = 0.03  # An edit as close as this to a run counts as made during it.


class Generated:
    """A project whose text follows from some numbers, each of which an edit may change."""

    def __init__(self, project, seed):
        self.project, self.draw = project, Random(seed)
        draw = self.draw
        self.jobs = draw.choice([1, 1, 1, 2])
        names = [n for n, habit in HABITS.items() if self.jobs == 1 or not habit.needs_an_order]
        self.names = draw.sample(names, draw.randint(2, 4))
        self.homes = [(draw.choice(MODULES), draw.choice(FILES)) for _ in self.names]
        self.start = draw.choice([[], [], [], ["--start=spawn"]])
        self.knobs = {}
        for number, name in enumerate(self.names):
            letters = re.findall(r"(?<=\{)[abc](?=\})|(?<= \?)[xyz]", repr(HABITS[name]))
            self.knobs |= {(number, letter): draw.randint(1, 9) for letter in sorted(set(letters))}
        self.tests = [draw.choice(FILES) for _ in range(draw.randint(6, 12))]
        self.knobs |= {("test", n): draw.randrange(10_000) for n in range(len(self.tests))}
        self._written = {}
        library = project.scratch / "site-packages"
        library.mkdir()
        shutil.copy(SUPPORT / "values.py", library)
        project.env["PYTHONPATH"] = str(library)
        project.env["PYTEST_VALUES"] = str(project.scratch / "values")
        project.env["PYTHONDONTWRITEBYTECODE"] = "1"  # Or plain pytest would miss a quick edit.

    def _text(self, number, template):
        knobs = {letter: value for (n, letter), value in self.knobs.items() if n == number}
        module = self.homes[number][0]
        lines = []
        for line in template.format(**knobs).splitlines():
            if (switch := _SWITCH.search(line)) is None or knobs[switch[1]] % 2:
                lines.append(_SWITCH.sub("", line))
        text = re.sub(r"\bM\.", f"{module}.", "\n".join(lines))
        return text.replace("MODULE", module).replace("#", str(number))

    def _test(self, position):
        draw = Random(self.knobs["test", position])
        if draw.random() < 0.1:
            return ""
        expressions, fixtures, markers = [], set(), set()
        for number in draw.choices(range(len(self.names)), k=draw.choice([1, 1, 2])):
            habit = HABITS[self.names[number]]
            expressions.append(self._text(number, draw.choice(habit.expressions)))
            named = (self._text(number, each) for each in habit.fixtures)
            fixtures.update(each for each in named if re.search(rf"(?<!\.){each}", expressions[-1]))
            markers.update([self._text(number, habit.marker)] * (draw.random() < 0.3))
        signature = f"def test_{position}({', '.join(sorted(fixtures))}):"
        return "\n".join([*sorted(markers), signature, f"    check({', '.join(expressions)})"])

    def write(self):
        package = HEADER + "import pkg.one, pkg.two\n"
        parts = defaultdict(list, {name: [package] for name in (*FILES, "conftest.py")})
        parts |= {f"{each.replace('.', '/')}.py": [HEADER] for each in MODULES}
        parts["pkg/__init__.py"] = ["pass"]
        for number, name in enumerate(self.names):
            habit, (module, file) = HABITS[name], self.homes[number]
            places = {f"{module.replace('.', '/')}.py": habit.library, file: habit.at_import}
            for place, template in (places | habit.files | {"conftest.py": habit.conftest}).items():
                parts[self._text(number, place)].append(self._text(number, template))
            for variable, template in habit.variables.items():
                self.project.env[self._text(number, variable)] = self._text(number, template)
        self.project.env = {name: value for name, value in self.project.env.items() if value}
        for position, file in enumerate(self.tests):
            parts[file].append(self._test(position))
        for name, texts in parts.items():
            text = "\n".join(filter(None, texts))
            if self._written.get(name, "") != text:
                self._written[name] = text
                self.project.write(name, text) if text else (self.project.path / name).unlink()
        time.sleep(_SECONDS_TO_SETTLE)

    def edit(self):
        is_of_a_test = self.draw.random() < 0.4
        knobs = [each for each in self.knobs if (each[0] == "test") == is_of_a_test]
        knob = self.draw.choice(knobs)
        self.knobs[knob] += self.draw.choice([1, 1, -1]) if self.knobs[knob] > 1 else 1
        self.write()
        return f"{knob} = {self.knobs[knob]}"

    def part(self):
        """Return the arguments of a run of some of the tests."""
        position = self.draw.randrange(len(self.tests))
        file = self.tests[position]
        return self.draw.choice([[file], [f"--ignore={file}"], ["-k", f"test_{position}"], ["-x"]])

    def values(self):
        path = self.project.scratch / "values"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return list(map(json.loads, lines))


def _judge(plain, plain_values, run, values, passed_with):
    """Yield what is wrong with a run of the whole suite."""
    outcomes = {test["id"]: test["outcome"] for test in run.record["tests"]}
    failing = set(re.findall(r"^(?:FAILED|ERROR) (\S+)", plain.output, re.MULTILINE))
    failed = {name for name, outcome in outcomes.items() if outcome in FAILURES}
    if missed := failing - failed:
        yield "a missed failure", sorted(missed)
    if false := failed - failing:
        yield "a false failure", sorted(false)
    for name, value in plain_values.items():
        if value != values.get(name, value):
            yield "another value", (name, value, values[name])
        elif name not in values and value not in passed_with[name]:
            yield "a stale pass", (name, value, passed_with[name])


def compare(project, seed, edits):
    """Return a tally of the series, and what went wrong in it."""
    generated, tally, wrong = Generated(project, seed), Counter(), []
    generated.write()
    passed_with = defaultdict(set)
    history = [str(generated.names)]

    def run_changed(*arguments):
        history.append(f"--changed -j{generated.jobs} {' '.join([*generated.start, *arguments])}")
        run = project.rig("--changed", "-v", f"-j{generated.jobs}", *generated.start, *arguments)
        values = generated.values()
        for name, value in values:
            passed_with[name].add(value)
        return run, dict(values)

    for number in range(edits + 1):
        if number:
            history.append(generated.edit())
        if generated.draw.random() < 0.25:
            run_changed(*generated.part())
            tally["partial runs"] += 1
        plain = project.run("pytest", "-pno:cacheprovider", "-rfE", "--tb=line")
        plain_values = dict(generated.values())
        assert plain.status in (0, 1), plain.output
        run, values = run_changed()
        assert run.status in (0, 1), run.output
        tally.update(edits=bool(number), failures=plain.output.count("\nFAILED "))
        tally.update({"ran": len(run.tests), "left out": len(run.record.get("unchanged", ()))})
        for kind, details in _judge(plain, plain_values, run, values, passed_with):
            tally[kind] += 1
            wrong.append((kind, f"{details} after {history}\n{run.output}"))
        if wrong:
            break
    return tally, wrong
