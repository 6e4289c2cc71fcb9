"""Growth that must stop is no leak, growth that skips a run is one, and a child's is not seen."""

import textwrap

import pytest

HEADER = """
import collections, functools, itertools, multiprocessing, torch
def one(): return torch.ones(1000)
def slowly(): time.sleep(0.03)
"""


def verdicts(project, source, *flags):
    project.tests(HEADER + textwrap.dedent(source))
    run = project.rig("-j1", "--leaks", *flags)
    return {name: test["leak_check"]["verdict"] for name, test in run.tests.items()}, run


def test_a_bounded_history_or_cache_is_no_leak(project):
    found, run = verdicts(
        project,
        """
        RECENT, LEFT = collections.deque(maxlen=100_000), collections.deque(maxlen=100_000)
        STEPS, TRIMMED, CLEARED = itertools.count(), [], []
        @functools.lru_cache(maxsize=100_000)
        def cached(key): return [one()]
        def test_deque(): RECENT.append({"loss": one()})
        def test_from_the_left(): LEFT.appendleft(one())
        def test_cache(): cached(next(STEPS))
        def test_trimmed():
            TRIMMED.append(one())
            del TRIMMED[:-50]
        def test_cleared():
            CLEARED.append(one())
            if len(CLEARED) > 50: CLEARED.clear()
        """,
    )
    assert (run.status, set(found.values())) == (0, {"retained-once"}), run.output
    assert "until it has 100000 entries" in run.output


def test_a_bound_excuses_only_what_it_limits(project):
    found, run = verdicts(
        project,
        """
        A, B, C, D = (collections.deque(maxlen=10_000) for _ in range(4))
        ALL, OTHER, MANY, VAST = [], [], [], collections.deque(maxlen=10**12)
        def test_also_in_a_list(): A.append(one()); ALL.append([[A[-1]]])
        def test_beside_a_leak(): B.append(one()); OTHER.append(one())
        def test_a_list_inside():
            if not C: C.append([])
            C[0].append(one())
        def test_a_chain(): D.append((one(), D[-1] if D else None))
        def test_a_new_deque_each_time(): MANY.append(collections.deque([one()], 5))
        def test_a_bound_beyond_any_memory(): VAST.append(one())
        """,
    )
    assert found == dict.fromkeys(found, "leaked"), run.output
    assert [each["holder"] for each in run.tests["test_beside_a_leak"]["leak_check"]["kept"]] == [
        "test_it.py: OTHER -> list[10] -> Tensor"
    ]


def test_growth_at_every_few_calls_is_a_leak(project):
    found, run = verdicts(
        project,
        """
        KEPT, STEPS = [], collections.defaultdict(itertools.count)
        def test_every_other():
            slowly()
            if next(STEPS[2]) % 2 == 0: KEPT.append(one())
        def test_every_third():
            if next(STEPS[3]) % 3 == 0: KEPT.append(one())
        def test_twice_and_no_more():
            if next(STEPS[0]) in (0, 2): KEPT.append(one())
        """,
    )
    assert list(found.values()) == ["leaked", "leaked", "retained-once"], run.output
    assert "leaked 4 kB on cpu in every 2 runs" in run.output.replace("4.00", "4")


def test_check_leaks_knows_bounds_and_periods(project):
    run = project.python(f"""{HEADER}
import pytest, torchrig
recent, kept, steps = collections.deque(maxlen=100), [], itertools.count()
torchrig.check_leaks(lambda: recent.append(one()))
with pytest.raises(torchrig.LeakError):
    torchrig.check_leaks(lambda: (recent.append(one()), kept.append([[recent[-1]]])))
with pytest.raises(torchrig.LeakError, match="every 2 calls"):
    torchrig.check_leaks(lambda: next(steps) % 2 or kept.append(one()))
""")
    assert run.status == 0, run.output


def test_work_in_children_is_never_clean(project):
    found, run = verdicts(
        project,
        """
        def work(): one()
        @pytest.mark.parametrize("method", ["fork", "spawn"])
        def test_child(method):
            child = multiprocessing.get_context(method).Process(target=work)
            child.start(); child.join()
        def test_script(): subprocess.run([sys.executable, "-c", "import torch"], check=True)
        def test_another_program(): subprocess.run(["true"])
        @pytest.fixture(scope="module")
        def helper():
            code = "import sys, torch\\nfor line in sys.stdin: print(flush=True)"
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            with subprocess.Popen([sys.executable, "-c", code], **pipes) as child: yield child
        @pytest.mark.parametrize("n", range(2))
        def test_lasting_child(helper, n):
            helper.stdin.write(b"\\n"); helper.stdout.readline()
            while open(f"/proc/{helper.pid}/stat").read().split()[2] == "R": pass
        """,
    )
    assert found.pop("test_another_program") == "clean"
    assert found == dict.fromkeys(found, "not-checked"), run.output
    assert "5 not checked (5 worked in child processes)" in run.output


@pytest.mark.parametrize("start", ["after torch", "spawn"])
def test_under_a_slower_start_one_worker_confirms_many_suspects(project, start):
    found, run = verdicts(
        project,
        """
        threading.Thread(target=hang, daemon=True).start()
        note("imported")
        CACHE, KEPT = {}, []
        @pytest.mark.parametrize("n", range(5))
        def test_caches(n): CACHE.setdefault(n, one())
        def test_leaks(): KEPT.append(one())
        """,
        *["--start=spawn"] * (start == "spawn"),
    )
    assert list(found.values()) == ["retained-once"] * 5 + ["leaked"], run.output
    assert len(project.notes()) == 3  # The lane's worker, the suspects', and the leak's own.


def test_a_buffer_that_is_flushed_leaks_only_if_something_stays(project):
    project.tests("""
        import torch
        MEANS, BUFFER = [], []
        def step(keeps):
            BUFFER.append(torch.ones(100))
            if len(BUFFER) == 20:
                MEANS[len(MEANS) if keeps else 0 :] = [torch.stack(BUFFER).mean(0)]
                BUFFER.clear()
        def test_keeps(): step(True)
        def test_replaces(): step(False)
    """)
    assert project.rig("--leaks").outcomes == {"test_keeps": "leaked", "test_replaces": "passed"}
