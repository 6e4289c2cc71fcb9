"""`test --against --bisect`."""

from repositories import commit, git


def version(project, source):
    project.write("mylib.py", source)
    return commit(project)


def test_failures_crashes_leaks_and_commits_that_do_not_import(project):
    project.tests("""
        import mylib, torch
        KEPT = []
        def test_value(): assert mylib.N < 3
        def test_crash(): mylib.N < 9 or segfault()
        def test_leak(): mylib.N < 10 or KEPT.append(torch.ones(1))
        def test_hidden(): assert mylib.N < 6
        def test_uncommitted(): assert mylib.N < 99
        def test_flaky(): mylib.N < 4 or (mylib.N < 99 and not first_time(f"at {mylib.N}")) or 1 / 0
    """)
    commits = [version(project, "N = (" if n in (5, 6) else f"N = {n}") for n in range(12)]
    project.write("mylib.py", "N = 99")

    def state():
        return [git(project, *each.split()) for each in ("status -s", "rev-parse HEAD", "reflog")]

    before = state()
    run = project.rig(f"--against={commits[0]}", "--bisect", "--leaks", "-j2")
    found = {name[5:]: test.get("first_bad_commit") for name, test in run.tests.items()}
    expected = {"value": commits[3], "crash": commits[9], "leak": commits[10]}
    assert found == dict.fromkeys(found) | expected, run.output
    assert run.tests["test_hidden"]["suspect_commits"] == commits[5:8]
    assert run.tests["test_uncommitted"]["bisection"] == "the uncommitted changes broke it"
    assert "too flaky to bisect" in run.tests["test_flaky"]["bisection"]
    assert state() == before


def test_the_bad_commit_of_a_merged_branch(project):
    project.tests("import mylib\ndef test_it(): assert mylib.N < 2")
    good = version(project, "N = 0")
    git(project, "checkout", "-qb", "topic")
    _, bad, _ = (version(project, f"N = {n}") for n in (1, 2, 3))
    git(project, "checkout", "-q", "main")
    commit(project, message="meanwhile")
    git(project, "merge", "-q", "--no-edit", "topic")
    assert project.rig(f"--against={good}", "--bisect").tests["test_it"]["first_bad_commit"] == bad


def test_a_failure_that_was_mended_is_not_the_answer(project):
    project.tests("""
        import mylib
        def test_other_error(): assert mylib.a() == 1
        def test_other_number(): assert mylib.b() == 1
        def test_hidden_by_another(): assert mylib.c() == 1
    """)
    history = ["1 1 1", "1 1 1", "oops 3 1", "oops 3 2", "oops 3 oops", "1 1 2", "2 2 2"]
    source = "def a(): return {}\ndef b(): return {}\ndef c(): return {}"
    commits = [version(project, source.format(*each.split())) for each in history]
    run = project.rig(f"--against={commits[0]}", "--bisect", "-j1")
    found = [test.get("first_bad_commit") for test in run.tests.values()]
    assert found == [commits[6], commits[6], commits[3]], run.output


def test_each_commit_has_its_own_tests_but_an_added_one_is_todays(project):
    project.tests("def test_it(): pass")
    first = version(project, "N = 0")
    by_code = version(project, "N = 1")
    project.write("conftest.py", "def pytest_runtest_setup(item): assert item.name != 'test_it'")
    by_conftest, _ = commit(project), commit(project)
    project.tests("import mylib\ndef test_added(): assert mylib.N == 0", "test_added.py")
    project.write("conftest.py", (project.path / "conftest.py").read_text() + "\n# More.")
    run = project.rig(f"--against={first}", "--bisect")
    found = {name: test.get("first_bad_commit") for name, test in run.tests.items()}
    assert found == {"test_it": by_conftest, "test_added": by_code}, run.output
