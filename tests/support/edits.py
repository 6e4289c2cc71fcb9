"""Editing a project, and seeing what `--changed` then runs."""


def edit(project, name, old, new):
    path = project.path / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def selected(project, *flags):
    run = project.rig("--changed", "-j1", *flags)
    assert run.status == 0, run.output
    return {name.removeprefix("test_") for name in run.tests}


def goes_red(project, *flags):
    """Plain pytest fails, and so does `--changed`, this time and the next."""
    assert project.pytest(*flags).status == 1
    for _ in range(2):
        run = project.rig("--changed", "-j1", *flags)
        assert run.status == 1, run.output
    return run
