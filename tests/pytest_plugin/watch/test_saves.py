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
