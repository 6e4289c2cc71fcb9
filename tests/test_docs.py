"""The manual's examples run as they are printed, and print what it shows.

`scripts/docs` checks the links within the manual.
"""

import re
import runpy
import shutil

import click
import manual
import pytest
from projects import ROOT

import torchrig
from torchrig._cli.commands import cli
from torchrig._pytest.registry import all_options

DOCS = ROOT / "docs"
GUIDES = sorted(DOCS.glob("guides/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
TUTORIAL = DOCS / "tutorial.md"
MARKS = {DOCS / "guides" / "changed.md": pytest.mark.torchscript}
PYTESTS_FLAGS = {"--cov", "--junitxml"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def having(text):
    pages = [page for page in PAGES if text in page.read_text() and page != TUTORIAL]
    cases = [pytest.param(page, marks=MARKS.get(page, ()), id=name_of(page)) for page in pages]
    return pytest.mark.parametrize("page", cases)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def reader(project, warm):
    """Someone at a terminal, in an empty folder. A warm server that a page starts is ended."""
    (project.path / "pytest.ini").unlink()
    del project.env["PYTHONPATH"]
    project.env["COLUMNS"] = "80"
    project.env["GIT_CONFIG_GLOBAL"] = str(project.scratch / "gitconfig")
    project.write(project.scratch / "gitconfig", "[user]\nname = n\nemail = n@example.com")
    return manual.Reader(project)


def test_the_tutorial_works_word_for_word_in_an_empty_folder(reader):
    text = TUTORIAL.read_text()
    followed = len(re.findall(r"^\$ |^```(?:python|diff)$", text, re.MULTILINE))
    assert len(manual.steps(text)) == followed > 20
    reader.follow(text)


@having("```console")
def test_a_page_shows_what_its_commands_print(project, reader, page):
    made_by_runs = shutil.ignore_patterns(".*", "__pycache__", "*.so")
    shutil.copytree(ROOT / "examples", project.path / "examples", ignore=made_by_runs)
    reader.follow(page.read_text())


@pytest.mark.parametrize(
    ("shown", "printed", "is_same"),
    [
        ("1 passed in 2.45s", "1 passed in 10.98s", True),
        ("1 passed in 2.45s", "1 passed in 67.33s (0:01:07)", True),
        ("1 passed in 2.45s", "2 passed in 2.45s", False),
        ("1 passed", "a warning\n1 passed", False),
        ("1 passed", "1 passed\na warning", False),
        ("[...]\n1 passed", "a warning\nanother\n1 passed", True),
        ("[...]\nfirst\n[...]\nsecond\n[...]", "second\nfirst", False),
        ('File "[...]/a.py", line 3', 'File "/b/c/a.py", line 3', True),
        ('File "[...]/a.py", line 3', 'File "/b/c/a.py", line 4', False),
        ("a [...] d", "a b\nc d", False),
        ("9.1 us  5.838x (5.5 .. 6.1)  slower", "1 ms 71.000x (60.2 .. 80.4) slower", True),
        ("9.1 us  5.838x (5.5 .. 6.1)  slower", "1 ms 1.000x (0.99 .. 1.01) same", False),
        ("leaked 1.05 MB", "leaked 2.1 MB", False),
        ("", "a warning", False),
    ],
)
def test_output_may_differ_only_in_what_varies(shown, printed, is_same):
    assert manual.agrees(shown, printed) is is_same


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```console\n$ echo one\ntwo\n```", "It printed:\n *one"),
        ("```console\n$ false\n```", "false"),
        ("```console\n$ echo no; false\nno\n$ echo $?\n0\n```", "It printed:\n *1"),
        ("`a.py`:\n\n```python\nx\n```\n`a.py`:\n\n```diff\n-y\n```", "must have this once"),
    ],
)
def test_a_page_that_is_wrong_fails(project, page, complaint):
    with pytest.raises(AssertionError, match=complaint):
        manual.Reader(project).follow(page)


@having("```toml")
@pytest.mark.usefixtures("warm")  # A page may ask for a server, which this ends.
def test_the_configuration_is_accepted(project, page):
    (project.path / "pytest.ini").unlink()
    project.write("pyproject.toml", "\n".join(blocks(page, "toml")))
    project.tests("def test_it(): pass")
    run = project.run("pytest", "-p", "torchrig", "--strict-config")
    assert (run.status, "torchrig: " in run.output) == (0, True), run.output


def flags_of(name):
    if name in ("test", "replay"):
        return {f"--{option.name}" for option in all_options()}
    options = [each for each in cli.commands[name].params if isinstance(each, click.Option)]
    return {flag for option in options for flag in option.opts}


def test_the_recipes_that_no_test_runs_have_real_flags():
    text = "".join(block for page in PAGES for block in blocks(page, "(?:sh|yaml)"))
    recipes = re.findall(r"\btorchrig ([a-z]+) ([^#|\n]*)", text)
    assert len(recipes) > 10
    for name, words in recipes:
        used = set(re.findall(r"--[a-z][a-z-]*", words))
        assert used - flags_of(name) - PYTESTS_FLAGS == set(), f"torchrig {name} {words}"


def test_the_reference_names_every_flag():
    filled_in = runpy.run_path(str(DOCS / "_extensions" / "command_line.py"))["filled_in"]
    reference = filled_in((DOCS / "reference" / "commands.md").read_text())
    reference += (DOCS / "reference" / "other-tools.md").read_text()
    named = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", reference))
    flags = {flag for name in cli.commands for flag in flags_of(name)}
    assert flags - named == set()


def test_the_reference_has_every_public_python_name():
    page = (DOCS / "reference" / "api.md").read_text()
    assert sorted(re.findall(r"\.\. auto\w+:: torchrig\.(\w+)$", page, re.M)) == torchrig.__all__


def test_the_readmes_links_are_not_broken():
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text())
    assert len(links) > 5
    for file, anchor in links:
        assert (ROOT / file).exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", (ROOT / file).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_opens_on_an_example(page):
    opening = page.read_text().partition("```")[0]
    assert len(opening.split()) < 80


def test_the_architecture_names_only_files_that_exist():
    named = re.findall(r"`(_\w+/[\w/]+\.py)`", (DOCS / "architecture.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not (ROOT / "src" / "torchrig" / name).exists()] == []
