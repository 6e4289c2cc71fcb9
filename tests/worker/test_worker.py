import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import helpers
import psutil
import pytest

import torchrig
from torchrig import Worker, WorkerCrashed, WorkerError, WorkerOutOfMemory, WorkerTimeout


@pytest.fixture
def worker():
    children = psutil.Process().children()
    with Worker(timeout=60) as made:
        yield made
    assert psutil.Process().children() == children


def story(error):
    return "".join(traceback.format_exception(error))


def test_state_persists_until_a_restart(worker):
    worker.store("n", 3)
    worker.run("""
        def more(): return n + 1
        x = more()
    """)
    assert (worker.load("x"), worker.load("more")()) == (4, 4)
    assert worker.call(os.getpid) == worker.pid != os.getpid()
    worker.restart()
    with pytest.raises(NameError, match="no variable 'x'"):
        worker.load("x")


def in_a_module_that_the_worker_cannot_import(value, *, function):
    return value * function


def test_closures_keywords_and_output(worker, capsys):
    offset = 5
    assert worker.call(lambda x: print("working") or x + offset, 1) == 6
    assert worker.call(in_a_module_that_the_worker_cannot_import, 2, function=4) == 8
    assert capsys.readouterr().out == "working\n"


def test_an_exception_keeps_its_type_traceback_and_output(worker):
    def fails():
        print("about to", 6 * 7)
        raise FileNotFoundError(2, "gone", "weights.pt")

    worker.call(print, "an earlier call")
    with pytest.raises(FileNotFoundError) as caught:
        worker.call(fails)
    assert caught.value.filename == "weights.pt"
    assert "in fails" in story(caught.value)
    assert "about to 42" in story(caught.value)
    assert "an earlier call" not in story(caught.value)


def test_what_cannot_be_pickled_still_arrives_readably(worker):
    class TwoArguments(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def raises(make):
        raise make()

    with pytest.raises(TwoArguments, match=r"^1 and 2$"):
        worker.call(raises, lambda: TwoArguments(1, 2))
    with pytest.raises(ValueError, match="held"):
        worker.call(raises, lambda: ValueError("held", threading.Lock()))
    with pytest.raises(RuntimeError, match=r"^Stubborn: no$"):
        worker.run("""
            import threading
            class Stubborn(Exception): lock = threading.Lock()
            raise Stubborn("no")
        """)
    for call in ((threading.Lock,), (id, threading.Lock())):
        with pytest.raises(TypeError, match="pickle"):
            worker.call(*call)
    assert worker.call(int, "7") == 7


@pytest.mark.linux
@pytest.mark.parametrize(
    ("fault", "kind", "number", "status"),
    [
        (helpers.segfault, WorkerCrashed, signal.SIGSEGV, None),
        (lambda: os._exit(0), WorkerCrashed, None, 0),
        (lambda: sys.exit(0), WorkerCrashed, None, 0),
        (helpers.hang, WorkerTimeout, None, None),
        (lambda: len(b"x" * 400_000_000), WorkerOutOfMemory, None, None),
    ],
)
def test_a_death_raises_with_evidence_and_leaves_no_process(fault, kind, number, status):
    def misbehave():
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, end="")
        fault()

    children = psutil.Process().children()
    with Worker(timeout=0.5 if kind is WorkerTimeout else 60, max_memory="200MB") as worker:
        with pytest.raises(kind) as caught:
            worker.call(misbehave)
        error = caught.value
        assert (error.signal, error.exit_status) == (number, status)
        assert kind is WorkerOutOfMemory or status == 0 or "in misbehave" in error.stacks
        assert not error.output or not helpers.alive(int(error.output))
        assert error.output or kind is WorkerOutOfMemory
        assert psutil.Process().children() == children
        with pytest.raises(WorkerError, match="restart"):
            worker.call(int)
        worker.restart()
        assert worker.call(int) == 0


def test_threads_share_a_worker_and_may_outlive_the_thread_that_made_it():
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(Worker, env={"FLAVOUR": "mint"}).result()
    with worker, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: worker.call(pow, n, 2), range(200))) == [
            n * n for n in range(200)
        ]
        assert worker.call(os.getenv, "FLAVOUR") == "mint"


def test_closing_cuts_short_a_call_in_another_thread(tmp_path):
    worker = Worker()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(
            worker.call, lambda: (helpers.meet("in", folder=tmp_path), helpers.hang())
        )
        helpers.meet("in", "other", tmp_path)
        worker.close()
        assert isinstance(call.exception(), WorkerError)


def test_isolated_gives_each_call_a_fresh_process():
    @torchrig.isolated(timeout=60)
    def pid(crash=False):
        return helpers.segfault() if crash else os.getpid()

    assert len({pid(), pid(), os.getpid()}) == 3
    with pytest.raises(WorkerCrashed, match=r"in pid\(\).*(SIGSEGV|ACCESS_VIOLATION)"):
        pid(crash=True)


def test_one_isolated_function_may_call_another():
    inner = torchrig.isolated(lambda n: (n + 1, os.getpid()))
    outer = torchrig.isolated(lambda n: (*inner(n), os.getpid()))
    number, *pids = outer(inner(0)[0])
    assert (number, len({*pids, os.getpid()})) == (2, 3)


def test_bad_settings_are_refused_by_name():
    with pytest.raises(ValueError, match="'lots' is not a size"):
        Worker(max_memory="lots")
    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        Worker(preload=["no_such_module"])


def test_tensors_from_an_unguarded_script_that_has_used_openmp(project):
    run = project.python("""
        import asyncio, sys, torchrig
        torchrig.Worker, torchrig.benchmark
        assert "torch" not in sys.modules and "pytest" not in sys.modules
        import torch
        torch.set_num_threads(2)
        (torch.ones(512, 512) @ torch.ones(512, 512)).sum()
        print("once")

        class Scale(torch.nn.Module):
            def forward(self, x): return x * FACTOR
        FACTOR = 3

        async def as_in_a_notebook(worker): return worker.call(Scale(), torch.ones(1_000_000))

        with torchrig.Worker(timeout=120) as worker:
            assert asyncio.run(as_in_a_notebook(worker)).sum() == 3_000_000
            base = torch.arange(12.0).reshape(3, 4)
            sent = [
                base, base.T[1:], torch.ones(2, dtype=torch.bfloat16), torch.empty(0), base.to_sparse(),
                torch.nn.Parameter(torch.ones(2)), torch.ones(2, device="meta"),
            ]
            back = worker.call(lambda x: x, sent)
            torch.testing.assert_close(back, sent, check_stride=True)
            assert back[0].untyped_storage().data_ptr() == back[1].untyped_storage().data_ptr()
            assert type(back[5]) is torch.nn.Parameter and back[0].resize_(100).numel() == 100
            huge = torch.ones(2**30 + 1, dtype=torch.uint8)
            huge[-1] = 7
            assert worker.call(torch.Tensor.add_, huge, 1)[-2:].tolist() == [2, 8]
            assert worker.call(bytes.upper, b"x" * 50_000_000) == b"X" * 50_000_000
        forgotten = torchrig.Worker()
    """)
    assert (run.status, run.output) == (0, "once\n")


def test_inside_a_test_worker(project):
    project.tests("""
        import torchrig
        @torchrig.isolated
        def risky(): segfault()
        def test_it():
            with pytest.raises(torchrig.WorkerCrashed): risky()
    """)
    run = project.rig()
    run.assert_passed(1)
    assert "left state behind" not in run.output


@pytest.mark.gpu
def test_from_a_parent_that_has_used_cuda(worker):
    import torch

    result = worker.call(torch.neg, torch.ones(2, device="cuda"))
    assert (result.device.type, result.tolist()) == ("cuda", [-1, -1])


@pytest.mark.linux
def test_later_starts_fork_warm_with_their_own_draws_and_surroundings(project):
    project.write("shy.py", "import sys\nassert 'torch' not in sys.modules\nimport torch")
    project.write("picky.py", "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch")
    run = project.python("""
        import os, psutil, pytest, torch, torchrig

        def is_fork(): return psutil.Process().parent().ppid() != CALLER
        CALLER = os.getpid()

        @torchrig.isolated
        def draw(crash=False):
            torch.left_behind = not hasattr(torch, "left_behind") or 1 / 0
            return os.abort() if crash else (is_fork(), torch.rand(1).item(), os.getenv("PYTEST_X"), os.getenv("X"))

        first, second = draw(), draw()
        with pytest.raises(torchrig.WorkerCrashed): draw(crash=True)
        os.environ["PYTEST_X"] = "1"
        third = draw()
        os.environ["X"] = "2"
        forks, numbers, *variables = zip(first, second, third, draw())
        assert (forks, len(set(numbers))) == ((False, True, True, False), 4)
        assert variables == [(None, None, "1", "1"), (None, None, None, "2")]

        @torchrig.isolated
        def imports_late():
            import sys
            was_there = "torch" in sys.modules
            import torch
            return was_there
        assert [imports_late(), imports_late()] == [False, False]

        for module, expected in (("torch", True), ("picky", False), ("shy", False)):
            with torchrig.Worker(preload=[module]) as worker:
                assert not worker.call(is_fork)
                worker.restart()
                assert worker.call(is_fork) == expected, module
        assert len(psutil.Process().children()) <= 1
    """)
    assert (run.status, run.output) == (0, "")


@pytest.mark.linux
def test_a_warm_start_changes_no_import_order_folder_or_memory_limit(project):
    project.write(
        "shy.py", "import sys\nassert 'torch' not in sys.modules\nimport torch\nprint('loaded')"
    )
    run = project.python("""
        import os, shutil, shy, psutil, torchrig

        @torchrig.isolated
        def needs_order(): return shy.__name__
        assert [needs_order() for _ in range(3)] == ["shy"] * 3

        @torchrig.isolated(preload="torch")
        def here(): return os.listdir()
        for name in "ab":
            os.mkdir("work"), os.chdir("work"), open(name, "w").close()
            assert here() == here() == [name]
            os.chdir(".."), shutil.rmtree("work")

        @torchrig.isolated(preload="torch", max_memory="8GB")
        def grandparent(): return psutil.Process().parent().ppid()
        assert {grandparent(), grandparent()} == {os.getpid()}

        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        assert torchrig.isolated(int)() == 0
    """)
    assert (run.status, run.output) == (0, "loaded\n" * 4)
