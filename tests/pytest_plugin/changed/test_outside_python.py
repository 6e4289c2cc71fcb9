"""Changes that reach a test through native code, another thread or process, or a package."""

import base64
import hashlib
import os
import shutil
import subprocess

import pytest
from edits import edit, goes_red, selected

NATIVE = """
    from values import read_natively
    read_natively("")  # ctypes keeps what it first looks up, which would tie the tests together.
    @pytest.mark.parametrize("op", ["relu", "gelu"])
    def test_golden(op): assert read_natively(f"golden/{op}.bin") == b"1\\n"
"""


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_file_that_only_native_code_opens(project, is_linked):
    folder = project.scratch / "data" if is_linked else project.path / "golden"
    for name in ("relu", "gelu"):
        project.write(folder / f"{name}.bin", "1")
    if is_linked:
        (project.path / "golden").symlink_to(folder)
    project.write("README.md", "")
    project.tests(NATIVE)
    selected(project)
    project.write("README.md", "Read me.")
    assert selected(project) == set()
    project.write(folder / "relu.bin", "2")
    run = project.rig("--changed", "-j1")
    assert run.outcomes == {"test_golden[relu]": "failed"}
    assert "golden/relu.bin changed, which native code or another process reads" in run.output


def test_where_the_kernel_will_not_say_any_such_file_runs_everything(project):
    project.write(
        "mute.py",
        "from torchrig._probes import opens\n"
        "def refuse(self): raise opens.CannotWatchError\nopens._Inotify.__init__ = refuse",
    )
    project.env["PYTHONPATH"] += f":{project.path}"
    project.write("golden/relu.bin", "1")
    project.tests("def test_it(): pass")
    assert [selected(project, "-pmute"), selected(project, "-pmute")] == [{"it"}, set()]
    project.write("golden/relu.bin", "2")
    run = project.rig("--changed", "-pmute")
    assert "a file that native code may read changed: golden/relu.bin" in run.output


WORKERS = {
    "a pool from the session's start": "pytest.pool.apply(lib.work)",
    "a native thread": "in_a_native_thread(lib.work)",
    "a fork's native thread": "in_a_fork()",
}


@pytest.mark.parametrize("worker", WORKERS)
def test_work_that_is_done_elsewhere_is_followed(project, worker):
    project.write("lib.py", "def work(): return 1\ndef unused(): return 3")
    project.tests(
        "import multiprocessing\ndef pytest_sessionstart(): pytest.pool = multiprocessing.Pool(1)\n"
        "def pytest_sessionfinish(): pytest.pool.terminate()",
        "conftest.py",
    )
    project.tests(f"""
        import lib
        from values import in_a_native_thread
        def in_a_fork():
            if not (child := os.fork()): os._exit(in_a_native_thread(lib.work))
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        def test_it(): assert {WORKERS[worker]} == 1
    """)
    selected(project)
    edit(project, "lib.py", "return 3", "return 33")
    assert selected(project) == set()
    edit(project, "lib.py", "return 1", "return 22")
    goes_red(project)


def test_a_callback_in_gloos_thread(project):
    pytest.importorskip("torch")
    project.write("lib.py", "def average(future): return future.value()[0] / 2")
    project.tests("""
        import lib, torch
        @pytest.mark.rig(ranks=2, backend="gloo")
        def test_it():
            work = torch.distributed.all_reduce(torch.ones(1), async_op=True)
            assert work.get_future().then(lib.average).wait() == 1
    """)
    selected(project)
    edit(project, "lib.py", "/ 2", "* 100")
    assert project.rig("--changed").outcomes == {"test_it": "failed"}


def test_a_spawned_child_with_a_cleared_environment_always_runs(project):
    project.tests("""
        import multiprocessing, unittest.mock
        def test_it():
            with unittest.mock.patch.dict(os.environ, clear=True):
                (child := multiprocessing.get_context("spawn").Process(target=int)).start()
                child.join()
    """)
    assert selected(project) == selected(project) == {"it"}


def test_a_variable_in_compiled_code_is_an_input_and_breaks_no_graph(project):
    pytest.importorskip("torch")
    project.tests("""
        import torch
        def step(x): return x + 1 if os.environ.get("FAST") else x
        def test_it(): assert torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1)) == 1
    """)
    selected(project)
    project.env["FAST"] = "1"
    assert project.rig("--changed").outcomes == {"test_it": "failed"}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_variable_that_the_projects_extension_reads(project):
    source = project.write(
        project.scratch / "k.c", '#include <stdlib.h>\nint is_fast() { return !!getenv("K_FAST"); }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", project.path / "k.so", source], check=True)
    project.tests("def test_it(): assert not ctypes.CDLL('./k.so').is_fast()")
    selected(project)
    project.env["K_OTHER"] = "1"
    assert selected(project) == set()
    project.env["K_FAST"] = "1"
    goes_red(project)


def install(project, folder, source):
    """Leave what an installer does for a wheel, with no word of where that came from."""
    path = project.write(folder / "mylib/__init__.py", source)
    found = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()
    project.write(folder / "mylib-0.1.dist-info/RECORD", f"mylib/__init__.py,sha256={found[:-1]},1")
    project.write(folder / "mylib-0.1.dist-info/INSTALLER", "pip")


@pytest.mark.parametrize("folder", ["site-packages", "vendored"])
@pytest.mark.parametrize("how", ["installed again", "edited by hand", "with no record"])
def test_an_installed_package_is_known_by_its_content(project, folder, how):
    place = project.scratch / folder
    project.env["PYTHONPATH"] += f":{place}"
    install(project, place, "def f(): return 1")
    if how == "with no record":
        shutil.rmtree(place / "mylib-0.1.dist-info")
    project.tests("import mylib\ndef test_it(): assert mylib.f() == 1")
    assert [selected(project), selected(project)] == [{"it"}, set()]
    if how == "installed again":
        install(project, place, "def f(): return 22")
    else:
        project.write(place / "mylib/__init__.py", "def f(): return 22")
    goes_red(project)


def test_code_outside_the_root_is_the_projects_wherever_it_lies(project):
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if not os.path.isdir("/usr/src") or project.run(*unshare, "true").status:
        pytest.skip("needs a private /usr/src")
    project.write(project.scratch / "src/core/core.py", "def f(): return 1")
    project.tests("import core\ndef test_it(): assert core.f() == 1")
    project.env["PYTHONPATH"] += ":/usr/src/core"
    script = f"mount --bind {project.scratch}/src /usr/src && torchrig test --changed"
    assert project.run(*unshare, "sh", "-c", script).status == 0
    edit(project, project.scratch / "src/core/core.py", "1", "22")
    assert "1 failed" in project.run(*unshare, "sh", "-c", script).output


def test_another_folder_on_the_import_path(project):
    for version in "12":
        project.write(f"v{version}/lib.py", f"VERSION = {version}")
    project.tests("import lib\ndef test_it(): assert lib.VERSION == 1")
    project.env["PYTHONPATH"] += f":{project.path}/v1"
    selected(project)
    project.env["PYTHONPATH"] = project.env["PYTHONPATH"].removesuffix("1") + "2"
    goes_red(project)


@pytest.mark.parametrize("name", ["copy", "inspect"])
def test_a_childs_own_module_comes_before_one_that_the_recorder_has_loaded(project, name):
    project.write(f"tools/{name}.py", "IS_OURS = True")
    project.write("tools/run.py", f"import {name}\nassert {name}.IS_OURS")
    project.tests("def test_it(): subprocess.run([sys.executable, 'tools/run.py'], check=True)")
    assert selected(project) == {"it"}
    edit(project, f"tools/{name}.py", "True", "False")
    goes_red(project)


@pytest.mark.parametrize("module", ["coverage_metrics", "triton_kernels", "platforms"])
def test_a_module_that_is_only_named_like_a_tool_is_followed(project, module):
    project.write(
        f"{module}.py",
        """
        import os, subprocess
        def mode(): return os.environ.get("LIB_MODE", "fast")
        def ask(): return subprocess.call(["true"])
    """,
    )
    project.tests(f"""
        import {module} as lib
        def test_variable(): assert lib.mode() == "fast"
        def test_program(): assert lib.ask() == 0
        def test_neither(): pass
    """)
    selected(project)
    project.env["LIB_MODE"] = "slow"
    run = project.rig("--changed", "-j1")
    assert run.outcomes == {"test_variable": "failed", "test_program": "passed"}
