from torchrig._pytest.watch.saves import Saves


def test_saves_are_seen_in_the_project_and_not_in_what_lies_within_it(project):
    for name in ("lib.py", "gone.txt", "env/pyvenv.cfg", "env/site.py", ".git/HEAD"):
        project.write(name, "")
    (project.path / "loop").symlink_to(project.path)
    saves = Saves({project.path})
    assert saves.poll() == set()
    for name in ("lib.py", "new/deep/data.csv", "env/site.py", ".git/HEAD", "run.log", "lib.py~"):
        project.write(name, "changed")
    (project.path / "gone.txt").unlink()
    saved = {str(path.relative_to(project.path)) for path in saves.poll()}
    assert saved == {"lib.py", "new/deep/data.csv", "gone.txt"}
    assert saves.poll(thoroughly=True) == set()


def test_a_folder_that_cannot_be_entered_hides_no_other(project):
    for name in "abcdef":
        project.write(f"{name}/lib.py", "")
    run = project.python("""
        import os, pathlib
        from torchrig._pytest.watch.saves import Saves
        for name in "cd": os.chmod(name, 0)
        os.chmod(".", 0o755)
        if os.getuid() == 0: os.seteuid(65534)
        print(*sorted(path.parent.name for path in Saves({pathlib.Path(".")}).files if path.name == "lib.py"))
    """)
    for name in "cd":
        (project.path / name).chmod(0o755)
    assert run.output == "a b e f\n"
