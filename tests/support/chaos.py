"""Seeded faults against a real run, and an audit of what that run reported and left behind.

The seed fixes the kinds of fault, the delays and the choices. Where each one lands also depends
on the machine's timing.
"""

import contextlib
import os
import random
import resource
import select
import signal
import sys
import time
from collections import Counter

import psutil

# With more, torchrig would rightly give up on starting a process.
MOST_FAULTS_BETWEEN_RESULTS = 3
MEAN_SECONDS_BETWEEN_FAULTS = 0.06
LONGEST_SILENCE = 120
PASSES = ("passed", "flaky")

CONFTEST = """
import os, random, signal, uuid
import pytest
from helpers import note
from torchrig._process import channel

IS_CONTROLLER = "PYTEST_XDIST_WORKER" not in os.environ
ORDER = os.path.join(os.environ["PROJECT"], "cut")
flush = channel.Channel.flush

def flush_or_cut(self):
    # Whichever process speaks next takes the order, and gets only part of its message out.
    try:
        with open(ORDER) as file:
            name, share = file.read().split()
        os.unlink(ORDER)
    except (OSError, ValueError):
        return flush(self)
    data, descriptors = self._outbox.popleft()
    sent = self.socket.send(data[: max(1, int(len(data) * float(share)))])
    os.kill(os.getpid(), signal.Signals[name])
    self._outbox.appendleft((data[sent:], descriptors))
    flush(self)

if not IS_CONTROLLER:
    channel.Channel.flush = flush_or_cut

@pytest.fixture(autouse=True)
def witness(request, record_property):
    record_property("attempt", attempt := uuid.uuid4().hex)
    yield
    note(["lived", request.node.nodeid, attempt])

def pytest_runtest_logreport(report):
    if IS_CONTROLLER and report.when == "teardown":
        note(["reported", report.nodeid, dict(report.user_properties).get("attempt")])
"""

TESTS = """
{imports}

@pytest.fixture(scope="module")
def shared():
    yield

@pytest.mark.parametrize("n", range({count}))
def test_healthy(n, shared):
    {work}
    sum(range(100_000 * (n % 5)))
    if n % 7 == 0:
        print("x" * 300_000)  # A message that outgrows the socket's buffer.
    if n % 11 == 0:
        subprocess.Popen(["sleep", "1000"], start_new_session={daemons})

@pytest.mark.parametrize("how", [segfault, lambda: os._exit(0), lambda: 1 / 0], ids="abc")
def test_doomed(how):
    how()
"""

CONTROLLER = """
import gc, os, sys
import pytest
from helpers import note

def descriptors():
    gc.collect()
    return sorted(os.listdir("/proc/self/fd"))

before = descriptors()
status = pytest.main(["-ptorchrig", "--rig", *sys.argv[1:]])
note(["descriptors", before, descriptors()])
sys.exit(status)
"""


class Monkey:
    def __init__(self, seed, folder, spares_supervisors):
        self._spares_supervisors = spares_supervisors
        self._draw = random.Random(seed)
        self._order = folder / "cut"
        self._stopped = []
        self.faults = Counter()

    def pause(self):
        return self._draw.expovariate(1 / MEAN_SECONDS_BETWEEN_FAULTS)

    def strike(self, controller):
        draw = self._draw
        kind = draw.choices(list(self.WEIGHTS), self.WEIGHTS.values())[0]
        depth, choice = draw.choices((1, 2, 3), (1, 2, 12))[0], draw.random()
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            while self._stopped:
                self._stopped.pop().resume()
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            # Supervisors are the controller's children, fork servers theirs, and workers theirs.
            level = [psutil.Process(controller)]
            for _ in range(depth):
                below = [each for parent in level for each in parent.children()]
                level = [each for each in below if each.name() != "sleep"] or level
            victim = level[int(choice * len(level))]
            spared = controller in (victim.pid, self._spares_supervisors and victim.ppid())
            if not spared and kind(self, victim) is not False:
                self.faults[kind.__name__] += 1

    def kill(self, victim):
        victim.send_signal(self._draw.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV]))

    def stop_for_good(self, victim):
        victim.suspend()

    def stop_for_a_while(self, victim):
        victim.suspend()
        self._stopped.append(victim)

    def starve_of_cpu(self, victim):
        os.sched_setscheduler(victim.pid, os.SCHED_IDLE, os.sched_param(0))

    def starve_of_memory(self, victim):
        victim.rlimit(resource.RLIMIT_AS, (1 << 20, 1 << 20))

    def starve_of_descriptors(self, victim):
        victim.rlimit(resource.RLIMIT_NOFILE, (3, 3))

    def _cut(self, name):
        if self._order.exists():  # The last one has yet to be carried out.
            return False
        (draft := self._order.with_suffix(".draft")).write_text(f"{name} {self._draw.random()}")
        return draft.rename(self._order)

    def kill_in_mid_message(self, victim):
        return self._cut("SIGKILL")

    def stop_in_mid_message(self, victim):
        return self._cut("SIGSTOP")

    WEIGHTS = {  # noqa: RUF012
        kill: 10,
        kill_in_mid_message: 6,
        stop_in_mid_message: 1,
        stop_for_good: 1,
        stop_for_a_while: 3,
        starve_of_cpu: 1,
        starve_of_memory: 1,
        starve_of_descriptors: 1,
    }


def run(
    project, seed, flags=(), *, faults, tests=40, files=3, torch=False, imports="", quick=False
):
    """Run a suite under at most so many faults. Returns those made, and what the audit found."""
    project.write("conftest.py", CONFTEST)
    daemons = seed % 2 == 0  # Those can be found only while their supervisor lives.
    imports += "\nimport torch" * torch
    work = "torch.ones(64, 64, requires_grad=True).square().sum().backward()" * torch
    for number in range(files):
        project.tests(
            TESTS.format(imports=imports, work=work, count=tests, daemons=daemons),
            f"test_{number}.py",
        )
    process = project.start(
        *(sys.executable, project.write("controller.py", CONTROLLER), "--rig-jobs=2", "-v"),
        *(f"--rig-json={project.scratch / 'record.json'}", "--rig-timeout=1", "--tb=line"),
        *(f"--basetemp={project.scratch / 'base'}", "--show-capture=no", *flags),
    )
    monkey, output, allowed = Monkey(seed, project.path, daemons), b"", 0
    if quick:  # Beside other work, a starved process can take minutes.
        monkey.WEIGHTS = monkey.WEIGHTS | {Monkey.starve_of_cpu: 0}
    due = heard = time.monotonic()
    while time.monotonic() - heard < LONGEST_SILENCE:
        is_armed = allowed and monkey.faults.total() < faults
        wait = max(0, due - time.monotonic()) if is_armed else LONGEST_SILENCE
        if select.select([process.stdout], [], [], wait)[0]:
            if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                break
            output, heard = output + data, time.monotonic()
            allowed = MOST_FAULTS_BETWEEN_RESULTS if b"%]" in data else allowed
        if is_armed and time.monotonic() >= due:
            monkey.strike(process.pid)
            allowed, due = allowed - 1, time.monotonic() + monkey.pause()
    else:
        process.kill()
    finished = project.finish(process)
    if (unheard := project.path / "cut").exists():
        monkey.faults[f"{unheard.read_text()[3:7].lower()}_in_mid_message"] -= 1
    problems = list(_audit(project, finished, files * (tests + 3), monkey.faults.total()))
    return monkey.faults, problems, output.decode(errors="replace")


def _audit(project, finished, count, faults):
    if finished.status != 1 or finished.record is None:
        yield f"the run ended with status {finished.status}"
        return
    notes = project.notes()
    lived = {(test, attempt) for kind, test, attempt in notes if kind == "lived"}
    reported = [(test, attempt) for kind, test, attempt in notes if kind == "reported"]
    outcomes = {test["id"]: test["outcome"] for test in finished.record["tests"]}
    times = Counter(test for test, _ in reported)
    if len(outcomes) != count:
        yield f"{len(outcomes)} of {count} tests are in the record"
    for test, outcome in outcomes.items():
        if times[test] != 1 or outcome == "not-run":
            yield f"{test} was reported {times[test]} times, as {outcome}"
    lost = [test for test in outcomes if "healthy" in test and outcomes[test] not in PASSES]
    if len(lost) > faults:
        yield f"{faults} faults cost {len(lost)} healthy tests"
    for test, attempt in reported:
        if outcomes[test] in PASSES and ("doomed" in test or (test, attempt) not in lived):
            yield f"{test} passed, though that attempt did not live to its end"
    ((_, before, after),) = (each for each in notes if each[0] == "descriptors")
    if before != after:
        yield f"the controller had descriptors {before}, and was left with {after}"
    if survivors := project.survivors():
        yield f"processes were left: {survivors}"
    if files := os.listdir(project.env["TMPDIR"]):
        yield f"temporary files were left: {files}"
