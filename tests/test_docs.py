"""The manual's examples run as they are printed."""

import re
import shutil

import pytest
from projects import ROOT
from records import at_commit, save

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = ROOT / "tests" / "samples"
# These never end, or need a cluster or a compiled project. Their own tests run them.
NOT_RUN = ("--watch", "--ray", "--build")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    text = "\n".join(blocks(page, "(?:sh|yaml)"))
    found = re.findall(r"^(?: *- run: )?(torchrig .*?)(?: +#.*)?$", text, re.MULTILINE)
    return [each for each in found if not any(flag in each for flag in NOT_RUN)]


def having(examples):
    pages = list(filter(examples, PAGES))
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@having(lambda page: blocks(page, "python"))
def test_the_python_examples_run(project, page):
    source = "\n".join(blocks(page, "python"))
    if "@torchrig.benchmark" in source:
        run = project.bench(project.write("bench_page.py", source), "--check")
    else:
        run = project.python(source)
    assert run.status == 0, run.output


@having(commands)
def test_the_commands_run(project, warm, page):
    project.tests("@pytest.mark.parametrize('n', range(8))\ndef test_it(n): pass")
    project.write("train.py", "import torch\ntorch.ones(3).sum()")
    shutil.copytree(ROOT / "examples/traces/package", project.path / "package")
    # The working tree is far quicker than main, so that the verdict comes at once.
    project.write("mylib.py", "def work(): sum(range(10_000))")
    project.benchmarks(
        "import mylib\n@benchmark\ndef case(): return mylib.work", "benchmarks/bench_it.py"
    )
    git = "git -c user.name=n -c user.email=n@example.com"
    project.run("sh", "-c", f"git init -qb main && git add . && {git} commit -qm 1")
    project.run("sh", "-c", f"{git} commit -qm 2 --allow-empty")
    project.write("mylib.py", "def work(): pass")
    for name in ("monday.json", "friday.json"):
        shutil.copy(SAMPLES / "bench-run-1.json", project.path / name)
    shutil.copy(SAMPLES / "timings-1.json", project.path / "timings.json")
    (project.path / "history").mkdir()
    for number in (1, 2):
        save(at_commit(number, ratio=1.0), project.path / "history" / f"{number}.json")
    if page.name in ("README.md", "replay.md"):
        project.run("torchrig", "test", "--json=run.json")
    project.env["GITHUB_STEP_SUMMARY"] = "summary.md"
    for command in commands(page):
        if shard := re.search(r'--shard "?(.+?)/(\d+)', command):
            for earlier in project.path.glob("shard-*.json"):
                earlier.unlink()
            words = [command.replace(shard[1], str(n + 1)) for n in range(int(shard[2]))]
            command = " && ".join(words)
        run = project.run("sh", "-c", command)
        assert run.status == 0, f"{command}\n{run.output}"


@having(lambda page: blocks(page, "toml"))
@pytest.mark.usefixtures("warm")  # A page may ask for a server, which this ends.
def test_the_configuration_is_accepted(project, page):
    (project.path / "pytest.ini").unlink()
    project.write("pyproject.toml", "\n".join(blocks(page, "toml")))
    project.tests("def test_it(): pass")
    run = project.run("pytest", "-p", "torchrig", "--strict-config")
    assert (run.status, "torchrig: " in run.output) == (0, True), run.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_are_not_broken(page):
    for file, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_each_page_opens_on_a_command_and_its_output(page):
    opening = page.read_text().partition("```text\n")[0]
    assert re.search(r"```(sh|python)\n[^`]+```\n\n$", opening)
    assert len(opening.splitlines()) < 25


def test_the_architecture_names_only_files_that_exist():
    named = re.findall(r"`(_\w+/[\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not (ROOT / "src" / "torchrig" / name).exists()] == []
