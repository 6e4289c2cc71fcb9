"""Generated projects with a main and a change, under `--against` and under plain pytest.

A project is made of units. Each has a test, and a state that is kept in one place: a module, a data
file, a C source, the conftest or the test itself. The change gives some of them another state.
"""

import json
import random
import re
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import extensions
from repositories import commit, git

STATES = ("right", "wrong", "far off", "nan", "raises", "raises otherwise")
"""`wrong` and `far off` differ only in digits, and the last two only in their second lines."""
INTERPRETER = """
KNOWN = {}
def value(state):
    if state >= 4:
        raise RuntimeError("cannot load:\\n" + ("a key", "a size")[state - 4])
    return (1.0, 1.5, 12345.25, float("nan"))[state]
"""
PROGRAM = '"import lib.core as c; print(c.{name}())"'
BODIES = {
    "module": "assert core.{name}() == 1",
    "lazy module": "from lib import lazy\n    assert lazy.{name}() == 1",
    "fixture": "assert request.getfixturevalue('{name}') == 1",
    "teardown": "request.addfinalizer(lambda: check(core.{name}()))\n    assert {other} == 0",
    "test": "assert core.value({state}) == 1",
    "subtests": "for n, f in enumerate((lambda: core.value({other}), core.{name})):\n        with subtests.test(n=n): assert f() == 1",
    "child": f"child([sys.executable, '-c', {PROGRAM}])",
    "child with its own variables": f"child([sys.executable, '-c', {PROGRAM}], env=dict(PYTHONPATH=where('site')))",
    "isolated child": "child([sys.executable, '-Ic', f\"import sys; sys.path.append({{where('site')!r}}); \" + "
    + PROGRAM
    + "])",
    "package data": "assert read(Path(core.__file__).with_name('{name}.txt')) == 1",
    "relative data": "assert read('data/{name}.txt') == 1",
    "data by variable": "assert read(os.environ['ROOT'] + '/data/{name}.txt') == 1",
    "data by fixed path": "assert read(where('root') + '/data/{name}.txt') == 1",
    "extension": "from lib import _C\n    assert core.value(_C.answer()) == 1",
    "earlier file": "assert core.KNOWN.get('{name}', float)() == 1",
    "option": "assert core.value(int(request.config.getoption('state'))) == 1",
    "doctest": "",
}
HEADER = """
import os, subprocess, sys
from pathlib import Path
from lib import core

def where(name): return Path(os.environ["PLACES"], name).read_text()
def read(file): return core.value(int(Path(file).read_text()))
def check(value): assert value == 1
def child(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    said = (done.stdout + done.stderr).splitlines()[-1]
    assert said == "1.0", said
"""
ORACLE = """
import json, os
def pytest_runtest_logreport(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    said = crash.message if crash else report.longreprtext.partition(">>>")[2].partition("Traceback")
    said = said if crash else said[0].partition("\\n\\n")[0]
    if not (isinstance(report.longrepr, str) and report.failed):
        with open(os.environ["ORACLE"], "a") as log:
            print(json.dumps([report.nodeid, report.head_line, report.when, report.failed and said]), file=log)
"""


@dataclass(frozen=True)
class Unit:
    name: str
    kind: str
    state: int
    other: int
    """The state of a second failure in the same test."""


@dataclass
class Version:
    units: list[Unit]
    padding: dict[str, int] = field(default_factory=dict)
    """Comments that move every line of some files."""


@dataclass
class Plan:
    root: str
    tests: str
    install: str
    builds: bool
    flags: list[str]
    main: Version
    change: Version


def plan(seed):
    rng = random.Random(seed)
    root = rng.choice(["", "src/"])
    install = rng.choice(["editable", "editable", "installed"])
    inside = install == "editable" and rng.random() < 0.4
    kinds = [kind for kind in BODIES if kind != "doctest" or install == "editable"]
    kinds = rng.sample(kinds, rng.randint(2, 6))
    broken_share = rng.choice([0, 0.4, 0.8])

    def state():
        return rng.randrange(1, len(STATES)) if rng.random() < broken_share else 0

    units = [
        Unit(f"unit_{letter}", kind, state(), state())
        for letter, kind in zip("abcdef", kinds, strict=False)
    ]
    changed = list(units)
    for position in rng.sample(range(len(units)), rng.choice([0, 1, 1, 1, 2])):
        changed[position] = replace(units[position], state=rng.choice([0, 0, *range(len(STATES))]))
    if rng.random() < 0.15:
        changed.append(Unit("unit_new", "module", rng.choice([0, 0, 1]), 0))
    if rng.random() < 0.15:
        changed.pop(0)
    padding = {
        name: rng.randint(1, 3) for name in rng.sample(["core", "tests", "conftest", "readme"], 2)
    }
    flags = [rng.choice(["-j1", "-j2"]), *rng.choice([[], [], ["--bisect"], ["--start=spawn"]])]
    if "earlier file" in kinds:  # Only one worker keeps files in order.
        flags[0] = "-j1"
    tests = f"{root}lib/tests" if inside else "tests"
    return Plan(
        root, tests, install, rng.random() < 0.7, flags, Version(units), Version(changed, padding)
    )


def _function(unit, decorator=""):
    doctest = f'\n    """\n    >>> {unit.name}()\n    1.0\n    """' * (unit.kind == "doctest")
    return f"{decorator}def {unit.name}():{doctest}\n    return value({unit.state})\n"


def files(plan, version):
    def of(*kinds):
        return [unit for unit in version.units if unit.kind in kinds]

    def padded(name, *parts):
        return "# More.\n" * version.padding.get(name, 0) + "\n".join(parts)

    library = f"{plan.root}lib"
    in_core = of(
        "module", "teardown", "subtests", "doctest", *(kind for kind in BODIES if "child" in kind)
    )
    tests = [
        f"def test_{unit.name}(request, subtests):\n    {BODIES[unit.kind].format(**vars(unit))}\n"
        for unit in version.units
        if unit.kind != "doctest"
    ]
    fixtures = (_function(unit, "@pytest.fixture\n") for unit in of("fixture"))
    found = {
        ".gitignore": "*.so\n__pycache__\n.pytest_cache\n",
        "README.md": padded("readme"),
        "pytest.ini": "[pytest]\naddopts =\n"
        + "    --doctest-modules\n" * (plan.install == "editable"),
        f"{library}/__init__.py": "",
        f"{library}/core.py": padded("core", INTERPRETER, *map(_function, in_core)),
        f"{library}/lazy.py": "\n".join(
            ["from .core import value", *map(_function, of("lazy module"))]
        ),
        f"{plan.tests}/conftest.py": padded(
            "conftest", "import pytest\nfrom lib.core import value", *fixtures
        ),
        f"{plan.tests}/test_it.py": padded("tests", HEADER, *tests, "def test_fine(): pass\n"),
    }
    for unit in of("option"):
        found["pytest.ini"] += f"    --state={unit.state} --ignore=conftest.py\n"
        found["conftest.py"] = "def pytest_addoption(parser): parser.addoption('--state')"
    for unit in of("earlier file"):
        registers = f"core.KNOWN['{unit.name}'] = lambda: core.value({unit.state})"
        found[f"{plan.tests}/test_first.py"] = (
            f"from lib import core\ndef test_it(): {registers if unit.state < 4 else 'pass'}"
        )
    if "lib" in plan.tests:
        found[f"{plan.tests}/__init__.py"] = ""
    for unit in version.units:
        if "data" in unit.kind:
            folder = library if unit.kind == "package data" else "data"
            found[f"{folder}/{unit.name}.txt"] = str(unit.state)
        if unit.kind == "extension":
            found["k.c"] = extensions.source("_C", unit.state)
    return found


def _write(project, plan, version):
    for each in project.path.iterdir():
        if each.name != ".git":
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    for name, text in files(plan, version).items():
        (project.path / name).parent.mkdir(parents=True, exist_ok=True)
        (project.path / name).write_text(text)


def _build_command(plan):
    return f"if [ -e k.c ]; then {extensions.command(f'{plan.root}lib/_C.so')}; fi"


def _set_up(project, plan, folder):
    """Build and install the project that is in this folder, and have the variables name it."""
    assert project.run("sh", "-c", _build_command(plan), cwd=folder).status == 0
    site = folder / plan.root
    places = project.scratch / f"places of {folder.name}"
    places.mkdir()
    if plan.install == "installed":
        shutil.copytree(site / "lib", places / "site-packages/lib")
        site = places / "site-packages"
    (places / "site").write_text(str(site))
    (places / "root").write_text(str(folder))
    project.env |= {"PYTHONPATH": f"{project.scratch / 'oracle'}:{site}", "ROOT": str(folder)}
    project.env["PLACES"] = str(places)


def _under_pytest(project, plan, ref):
    """Return the tests that ran and their failures, in a clone of its own."""
    git(project, "clone", "-q", "-b", ref, ".", clone := project.scratch / ref)
    _set_up(project, plan, clone)
    project.env["ORACLE"] = str(log := project.scratch / f"{ref}.log")
    run = project.run(Path(sys.executable).with_name("pytest"), "-poracle", cwd=clone)
    assert run.status in (0, 1), run.output
    reports = [json.loads(line) for line in log.read_text().splitlines()]
    failures = {
        (*where, re.sub(r"0x\w+|\d+(\.\d+)?|/[^'\"]*", "#", said))
        for *where, said in reports
        if said
    }
    return {name for name, *_ in reports}, failures


def _is_provable(plan):
    """A baseline cannot be kept from a fixed path, or be built without a command."""
    before, after = files(plan, plan.main), files(plan, plan.change)
    differing = {name for name in before | after if before.get(name) != after.get(name)}
    has_extension = "k.c" in after
    if (
        has_extension
        and not plan.builds
        and any(name.endswith((".c", ".txt")) for name in differing)
    ):
        return False
    for unit in plan.change.units:
        reached = {
            "isolated child": f"{plan.root}lib/core.py",
            "data by fixed path": f"data/{unit.name}.txt",
        }
        if unit.state and reached.get(unit.kind) in differing:
            return False
    return True


def compare(project, seed):
    """Return what kind of change it was, and how torchrig was wrong about it, if it was."""
    made = plan(seed)
    project.write(project.scratch / "oracle/oracle.py", ORACLE)
    _write(project, made, made.main)
    commit(project)
    git(project, "checkout", "-qb", "change")
    _write(project, made, made.change)
    commit(project)
    old_tests, old = _under_pytest(project, made, "main")
    _, new = _under_pytest(project, made, "change")
    _set_up(project, made, project.path)
    run = project.rig(
        "--against=main", *made.flags, *[f"--build={_build_command(made)}"] * made.builds
    )
    if run.status not in (0, 1):
        return "refused", f"{made}\n{run.output}"
    is_provable = _is_provable(made)
    kind = "new failure" if new - old else "only old failures" if new else "no failure"
    if kind == "only old failures" and not is_provable:
        return f"{kind}, beyond proof", ""
    wrong = ""
    if bool(run.status) != bool(new - old):
        wrong = "a false pass" if new - old else "a false failure"
    for test in run.record["tests"]:
        own, there = ({each for each in side if each[0] == test["id"]} for side in (new, old))
        right = "fails-alike" if own <= there else "fails-differently" if there else "newly-fails"
        right = own and (right if test["id"] in old_tests else "added")
        if test.get("change") not in (right or None, *["unknown"] * (not is_provable)):
            wrong = wrong or f"{test['id']} should be {right}"
    return kind, wrong and f"{wrong}: {made}\n{sorted(old)}\n{sorted(new)}\n{run.output}"
