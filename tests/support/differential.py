"""Seeded small suites that misbehave outside their tests, run by plain pytest and by torchrig."""

from dataclasses import dataclass, field
from random import Random

from torchrig._records.run import FAILURES

ACTS = {
    "raises": "raise RuntimeError('planted')",
    "exits": "pytest.exit('planted')",
    "exits with 0": "pytest.exit('planted', 0)",
    "exits with 7": "pytest.exit('planted', 7)",
    "sets shouldfail": "session.shouldfail = 'planted'",
    "sets shouldstop": "session.shouldstop = 'planted'",
    "crashes": "segfault()",
    "dies with 1": "os._exit(1)",
    "starts a thread that raises": "threading.Timer(0.02, lambda: 1 / 0).start()",
}
HOOKS = {
    "before the protocol": (
        "wrapper=True", "runtest_protocol(item)", "if item.name == {name!r}: {act}\n    return (yield)"
    ),
    "after the protocol": (
        "wrapper=True",
        "runtest_protocol(item)",
        "result = yield\n    if item.name == {name!r}: {act}\n    return result",
    ),
    "setup": ("", "runtest_setup(item)", "if item.name == {name!r}: {act}"),
    "teardown": ("trylast=True", "runtest_teardown(item)", "if item.name == {name!r}: {act}"),
    "makereport": (
        "", "runtest_makereport(item, call)", "if (item.name, call.when) == ({name!r}, 'call'): {act}"
    ),
    "sessionfinish": ("", "sessionfinish(session)", "if {name!r} in RAN: {act}"),
    "unconfigure": ("", "unconfigure()", "if {name!r} in RAN: {act}"),
}  # fmt: skip
HEALTHY_BODIES = [
    *["pass"] * 6,
    "pytest.skip('no')",
    "pytest.xfail('known')",
    "os.chdir('/')",
    "print('out'); import warnings; warnings.warn('old', DeprecationWarning)",
    "threading.Thread(target=int).start()",
]
BAD_BODIES = [
    "assert False",
    "assert not first_time('flaky')",
    "pytest.skip('busy') if not first_time('skips') else 1 / 0",
    "pytest.xfail('busy') if not first_time('xfails') else 1 / 0",
    "sys.exit(0)",
    *ACTS.values(),
]
MARKS = [
    *[""] * 6,
    "@pytest.mark.skip",
    "@pytest.mark.skipif(False, reason='no')",
    "@pytest.mark.xfail(strict=False)",
    "@pytest.mark.rig(isolate='test')",
    "@pytest.mark.rig(slow=True)",
    "@pytest.mark.rig(group='db')",
]
SCOPES = ["function", "class", "module", "package", "session"]
CONFTEST = """
RAN = []
def pytest_collection_finish(session): globals()["session"] = session
@pytest.fixture(autouse=True)
def noting(request): RAN.append(request.node.name)
"""
STATS = "session.config.pluginmanager.get_plugin('terminalreporter').stats"
# Ways for a hook at the end to count the tests that skipped. HEARD and the variable are a worker's.
COUNTS = [
    f"len({STATS}.get('skipped', []))",
    f"{{kind: len(reports) for kind, reports in {STATS}.items()}}.get('skipped', 0)",
    f"sum(getattr(each, 'skipped', 0) for reports in {STATS}.values() for each in reports)",
    f"len({STATS.removesuffix('.stats')}.getreports('skipped'))",
    "len(HEARD)",
    "int(os.environ.get('SKIPPED', 0))",
    "getattr(session.config, 'skips', 0)",
    "(lambda: eval('len(HEARD)'))()",
]
HEARING = """
HEARD = []
def pytest_sessionstart(session): globals()["session"] = session
@pytest.hookimpl(wrapper=True, specname="pytest_runtest_makereport")
def pytest_hear(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        HEARD.append(item.name)
        os.environ["SKIPPED"] = str(len(HEARD))
        item.config.skips = len(HEARD)
    return report
"""
# Places for a statement that runs as the session ends.
ENDS = [
    "@pytest.hookimpl(specname='pytest_sessionfinish')\ndef pytest_end_{n}(): {}",
    "@pytest.hookimpl(specname='pytest_sessionfinish', trylast=True)\ndef pytest_end_{n}(): {}",
    "@pytest.hookimpl(specname='pytest_sessionfinish', wrapper=True)\n"
    "def pytest_end_{n}():\n    yield\n    {}",
    "@pytest.hookimpl(specname='pytest_terminal_summary')\ndef pytest_end_{n}(): {}",
    "@pytest.hookimpl(specname='pytest_unconfigure')\ndef pytest_end_{n}(): {}",
    "class End{n}:\n    def pytest_sessionfinish(self): {}\n"
    "@pytest.hookimpl(specname='pytest_configure')\n"
    "def pytest_add_{n}(config): config.pluginmanager.register(End{n}())",
    "def end_{n}(): {}\n@pytest.hookimpl(specname='pytest_configure')\n"
    "def pytest_add_{n}(config): config.add_cleanup(end_{n})",
]
PROTESTS = ["setattr(session, 'exitstatus', 1)", "pytest.exit('gate', 1)", "1 / 0"]
SCRATCH = """
import pathlib, shutil
SCRATCH = pathlib.Path(os.environ["PROJECT"], "scratch")
@pytest.hookimpl(specname="pytest_sessionstart")
def pytest_prepare(): SCRATCH.mkdir(exist_ok=True)
@pytest.fixture(autouse=True)
def needing_scratch(): os.listdir(SCRATCH)
"""
HARMLESS_ENDS = [
    "print(len(session.items), session.testsfailed)",
    f"print(sorted({STATS}))",
    "shutil.rmtree(SCRATCH, ignore_errors=True)",
    "setattr(session, 'exitstatus', session.exitstatus)",
]
NEEDING_ANOTHER = [
    "import conftest\ndef test_first(): pass\ndef test_second(): assert 'test_first' not in conftest.RAN",
    "def test_first(): pass\ndef test_second(): assert 'test_a' not in sys.modules",
    "def test_first(): pass\nassert 'test_a' not in sys.modules",
    "def test_first(): pass\nimport no_such_module",
]
A_THREAD = "threading.Thread(target=hang, daemon=True).start()"


@dataclass
class Suite:
    files: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    shards: int = 1
    needs_an_order: bool = False


def generate(seed):
    draw, suite = Random(seed), Suite()
    names = [f"test_{number}" for number in range(draw.randint(2, 7))]
    bodies = {name: draw.choice(HEALTHY_BODIES) for name in names}
    marks = {name: draw.choice(MARKS) for name in names}
    fixtures = [[draw.choice(SCOPES), "pass", "pass"] for _ in range(draw.randint(1, 3))]
    hooks = {draw.choice(list(HOOKS)): "pass" for _ in range(draw.randint(0, 2))}
    for _ in range(draw.choice([0, 0, 1, 1, 1, 1, 2])):
        kind, what = (
            draw.choice(["fixture", "fixture", "hook", "hook", "test"]),
            draw.choice(list(ACTS)),
        )
        if kind == "fixture":
            fixture, phase = draw.choice(fixtures), draw.choice([1, 2, 2])
            fixture[phase] = ACTS[what]
            suite.faults.append(
                f"a {fixture[0]} fixture's {'setup' if phase == 1 else 'teardown'} {what}"
            )
        elif kind == "hook":
            hooks[where := draw.choice(list(HOOKS))] = ACTS[what]
            if where == "sessionfinish" and draw.random() < 0.5:
                hooks[where], what = "session.exitstatus = 3", "sets the status"
            suite.faults.append(f"the hook {where} {what}")
        else:
            bodies[name] = draw.choice(BAD_BODIES) if (name := draw.choice(names)) else ""
            marks[name] = draw.choice([marks[name], "@pytest.mark.xfail(strict=True)"])
            suite.faults.append(f"a test does {bodies[name]}")
    conftest = [CONFTEST]
    for number, (scope, setup, teardown) in enumerate(fixtures):
        conftest.append(
            f"@pytest.fixture(scope={scope!r})\ndef fixture_{number}(request):\n"
            f"    session = request.session\n    {setup}\n    yield\n    {teardown}"
        )
    for number, (where, act) in enumerate(hooks.items()):
        options, signature, body = HOOKS[where]
        hook, _, arguments = signature.partition("(")
        conftest.append(
            f"@pytest.hookimpl({options}{', ' * bool(options)}specname='pytest_{hook}')\n"
            f"def pytest_hook_{number}({arguments}:\n    {body.format(name=draw.choice(names), act=act)}"
        )
    start = draw.choice(["after collection", "after torch", "spawn"])
    suite.files["conftest.py"] = "\n".join(conftest + [A_THREAD] * (start == "after torch"))
    for name in names:
        uses = ["request", *(f"fixture_{n}" for n in range(len(fixtures)) if draw.random() < 0.6)]
        lines = [marks[name], "def {}({}):", f"    session = request.session; {bodies[name]}"]
        if in_class := draw.random() < 0.3:
            lines = [f"class TestOf_{name}:", *(f"    {line}" for line in lines)]
        source = "\n".join(lines).replace(
            "def {}({})", f"def {name}({', '.join(['self'] * in_class + uses)})"
        )
        file = f"test_{draw.choice('aab')}.py"
        suite.files[file] = f"{suite.files.get(file, '')}\n{source}"
    suite.flags = [draw.choice(["-j1", "-j2"]), *["--start=spawn"] * (start == "spawn")]
    suite.flags += [flag for flag in ("--leaks", "--retries=1") if draw.random() < 0.4]
    suite.flags += draw.choice([[], [], [], ["--isolate=file"], ["--isolate=test"]])
    suite.shards = draw.choice([1, 1, 1, 2])
    return suite


def add_session_hooks(suite, seed):
    """Add hooks for the session's end: gates on the skips, and ones that report or clear up."""
    draw = Random(f"session hooks {seed}")
    parts = [suite.files["conftest.py"], HEARING]
    for number in range(draw.choice([0, 1, 1, 2])):
        statement = draw.choice(HARMLESS_ENDS)
        if draw.random() < 0.5:
            count = draw.choice(COUNTS)
            # Only pytest's own results are the whole run's in every process.
            most = draw.choice([0, 1, 9]) if "terminalreporter" in count else draw.choice([0, 9])
            most = 0 if most == 1 and suite.shards > 1 else most
            statement = f"{count} > {most} and {draw.choice(PROTESTS)}"
            if most < 9:
                suite.faults.append(f"a gate: {statement}")
        if "SCRATCH" in statement and SCRATCH not in parts:
            parts.append(SCRATCH)
        parts.append(draw.choice(ENDS).format(statement, n=number))
    suite.files["conftest.py"] = "\n".join(parts)
    if draw.random() < 0.15:
        suite.files["test_z.py"] = source = draw.choice(NEEDING_ANOTHER)
        suite.needs_an_order = "no_such_module" not in source
        suite.faults.append(f"a file that fails by what came before: {source}")


def _forget_first_times(project):
    for flag in project.path.glob("*.flag"):
        flag.unlink()


def _command_that_passes(project, suite, run):
    """Run each failure's printed command. A thread's error falls on whichever test is running."""
    if run.record is None or any("thread" in fault or "Timer" in fault for fault in suite.faults):
        return None
    failed = [test for test in run.record["tests"] if test["outcome"] in FAILURES]
    for each in [*run.record["collection_errors"], *failed]:
        _forget_first_times(project)
        again = project.repeat(each["reproduce"])
        if again.status in (0, 4, 5):
            return (
                f"a printed command exits with {again.status}: {each['reproduce']}\n{again.output}"
            )
    return None


def compare(project, seed, has_session_hooks=True):
    """Return the suite, plain pytest's status, and what torchrig got wrong, if anything."""
    suite = generate(seed)
    if has_session_hooks:
        add_session_hooks(suite, seed)
    project.write(
        "pytest.ini",
        "[pytest]\nfilterwarnings = error::pytest.PytestUnhandledThreadExceptionWarning",
    )
    for name, source in suite.files.items():
        project.tests(source, name)
    plain = project.pytest()
    _forget_first_times(project)
    shards = [[f"--shard={n + 1}/{suite.shards}"] * (suite.shards > 1) for n in range(suite.shards)]
    runs = [project.rig(*suite.flags, *shard) for shard in shards]
    is_green = all(run.status == 0 for run in runs)
    is_flaky = any(test["outcome"] == "flaky" for run in runs for test in run.tests.values())
    is_excused = is_flaky and any("'flaky'" in fault for fault in suite.faults)
    # Under another schedule, such a test rightly passes.
    is_excused |= suite.needs_an_order
    wrong = None
    if plain.status and is_green and not is_excused:
        wrong = f"a false pass: pytest exits with {plain.status}"
    elif not suite.faults and not (plain.status == 0 and is_green):
        wrong = f"a healthy suite failed: {plain.status} and {[run.status for run in runs]}"
    elif not suite.faults and sorted(v for run in runs for v in run.verdicts) != plain.verdicts:
        wrong = "a healthy suite has other outcomes"
    elif any(
        run.status >= 0 and run.record and run.record["exit_status"] != run.status for run in runs
    ):
        wrong = "the record has another status"
    else:
        wrong = _command_that_passes(project, suite, runs[-1])
    evidence = "\n".join([str(suite.faults), str(suite.flags), *(run.output for run in runs)])
    return suite, plain.status, wrong and f"{wrong}\n{evidence}"
