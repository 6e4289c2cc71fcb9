"""The options that scripts/check gives our own suite."""


def test_the_quick_tier_leaves_out_commands_and_slow_tests(project):
    project.tests("""
        @pytest.fixture
        def project(): pass
        def test_decision(): pass
        def test_command(project): 1 / 0
        @pytest.mark.slow
        def test_slow(): 1 / 0
    """)
    run = project.pytest("-ptiers", "--quick", "-Wignore")
    assert (run.status, run.last_line) == (0, "1 passed, 2 deselected")


def test_only_a_listed_reason_excuses_a_skip(project):
    project.tests("def test_gpu(): pytest.skip('needs a real CUDA device')")
    assert project.pytest("-ptiers", "--strict-skips").status == 0
    project.tests("pytest.importorskip('no_such_module')", "test_other.py")
    run = project.pytest("-ptiers", "--strict-skips")
    assert (run.status, "UNEXPECTED SKIP test_other.py" in run.output) == (1, True)
