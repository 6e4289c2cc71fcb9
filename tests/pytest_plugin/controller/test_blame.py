import shlex


def test_blame_tells_order_from_chance_and_from_plain_failure(project):
    project.write("state.py", "FLAGS = set()")
    project.tests(
        """
        from state import FLAGS
        @pytest.mark.parametrize("n", range(20))
        def test_earlier(n): FLAGS.add(n)
        """,
        "test_a.py",
    )
    project.tests(
        """
        from state import FLAGS
        def test_one_culprit(): assert 7 not in FLAGS
        def test_two_culprits(): assert not {3, 15} <= FLAGS
        def test_always(): assert False
        def test_by_chance(): assert not first_time()
        def test_crashes_after():
            if 19 in FLAGS: segfault()
        """,
        "test_b.py",
    )
    run = project.rig("--blame", "-j1")
    assert run.last_line == "5 failed, 20 passed"
    blamed = {name: test["blame"] for name, test in run.tests.items() if "blame" in test}
    assert {name: (each["verdict"], *each["culprits"]) for name, each in blamed.items()} == {
        "test_one_culprit": ("order", "test_a.py::test_earlier[7]"),
        "test_two_culprits": ("order", "test_a.py::test_earlier[3]", "test_a.py::test_earlier[15]"),
        "test_always": ("fails-alone",),
        "test_by_chance": ("sometimes",),
        "test_crashes_after": ("order", "test_a.py::test_earlier[19]"),
    }
    command = blamed["test_one_culprit"]["command"]
    assert f"but fails after test_a.py::test_earlier[7]\n  see it: {command}" in run.output
    assert project.run(*shlex.split(command)).last_line == "1 failed, 1 passed"
