"""The default limit spares a test that works, and a test that is ended releases its locks."""

import pytest

from torchrig._process.idling import Allowance, Work

SHORT_DEFAULTS = """
from torchrig._pytest import core_options, settings
core_options.DEFAULT_TIMEOUT = settings.Settings.__init__.__kwdefaults__["timeout"] = 1.5
from torchrig._cli.main import main
main()
"""
WORKS = """
def work(seconds):
    code = f"import time\\nend = time.time() + {seconds}\\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", code])
"""
LOCKS = """
from torch.utils.file_baton import FileBaton
def test_builds():
    baton = FileBaton("lock")
    if not baton.try_acquire(): return baton.wait()
    try: hang()
    finally: baton.release()
"""


def with_short_defaults(project, *flags):
    project.write(
        "conftest.py", "from torchrig._pytest import settings\nsettings.LONGEST_BY_DEFAULT = 6"
    )
    script = project.write(project.scratch / "short.py", SHORT_DEFAULTS)
    return project.run(
        "python", script, "test", f"--json={project.scratch / 'record.json'}", *flags
    )


def test_an_allowance_counts_from_the_last_work_and_has_an_end():
    allowance = Allowance(0, 300, 1800)
    allowance.look(3, Work())
    allowance.look(200, Work(processor_seconds=1))
    assert allowance.deadline == 300
    allowance.look(250, Work(processor_seconds=40))
    assert allowance.deadline == 550
    allowance.look(1700, Work(processor_seconds=40, bytes_moved=10**9))
    assert allowance.deadline == 1800


def test_with_no_limit_given_only_an_idle_or_endless_test_is_ended(project):
    project.tests(f"""{WORKS}
def test_compiles(): work(3)
def test_waits(): hang()
def test_spins(): work(100)
""")
    run = with_short_defaults(project, "-j3", "--start=fork", "--isolate=test")
    assert list(run.outcomes.values()) == ["passed", "timeout", "timeout"], run.output
    assert "did no work" in run.failure("test_waits")["message"]
    assert "after 6 s" in run.failure("test_spins")["message"]


def test_a_given_limit_is_exact_and_so_is_the_default_for_a_test_that_was_quick(project):
    project.tests(f"{WORKS}\ndef test_it(): first_time() or work(3)")
    with_short_defaults(project).assert_passed(1)
    run = with_short_defaults(project, "--start=fork")
    assert "passed before in a tenth" in run.failure("test_it")["details"]
    with_short_defaults(project).assert_passed(1)
    assert project.rig("--timeout=1", "--start=fork").outcomes == {"test_it": "timeout"}


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_a_test_that_times_out_releases_its_lock(project, start):
    project.tests(LOCKS)
    run = project.rig("--timeout=1", f"--start={start}")
    assert run.outcomes == {"test_builds": "timeout"}
    assert not (project.path / "lock").exists()


def test_a_wait_for_a_lock_that_was_left_names_the_file(project):
    project.tests(LOCKS)
    project.write("lock", "")
    run = project.rig("--timeout=1", "--start=fork")
    assert "waiting for the lock file lock" in run.failure("test_builds")["details"]


@pytest.mark.parametrize("where", ["thread", "child"])
def test_a_build_lock_that_no_exception_reaches_is_released(project, where):
    project.write("build.ninja", "")
    builder = """
        import helpers
        from torch.utils.file_baton import FileBaton
        def build():
            baton = FileBaton("lock")
            helpers.note(baton.try_acquire())
            helpers.hang()
    """
    project.write("builder.py", builder)
    project.tests("""
        import builder, multiprocessing
        def test_thread(): (each := threading.Thread(target=builder.build)).start(); each.join()
        def test_child(): (each := multiprocessing.get_context("fork").Process(target=builder.build)).start(); each.join()
    """)
    run = project.rig("--timeout=2", "-k", where)
    assert (run.outcomes, set(project.notes())) == ({f"test_{where}": "timeout"}, {True})
    assert not (project.path / "lock").exists()
