"""The shape of the source and of the install. import-linter checks the imports."""

import ast
import importlib.metadata
import re

from packaging.requirements import Requirement
from projects import ROOT

SOURCE = ROOT / "src" / "torchrig"
FILES = sorted(SOURCE.rglob("*.py"))
RETIRED = (
    "keeper|template|ancestor|ancestry|host|server|lead|trial|seat|rung|target|side|origin"
    "|wide fixture"
)
# Stored values, and the names that Python, git and other libraries chose.
NOT_OURS = (
    r"fork[-_ ]?server|(collected|torch)-template|(?<=\.)keeper|`keeper`|keeper: Literal|get_template"
    r"|target=|target: object|target_(value|is_directory)|\"_target\"|usual\.origin|\"origins?\""
    r"|cov_master_host|origin/main|target: Callable|target\(\*"
)


def test_no_folder_has_more_than_18_source_files():
    folders = [file.parent for file in FILES]
    assert {folder for folder in folders if folders.count(folder) > 18} == set()


def test_every_class_with_behaviour_says_in_a_line_what_it_is():
    silent = [
        f"{file.name}: {node.name}"
        for file in FILES
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
        if not all(isinstance(each, ast.AnnAssign | ast.Expr) for each in node.body)
    ]
    assert silent == []


def retired_words(text):
    text = re.sub(NOT_OURS, "", text, flags=re.IGNORECASE)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text).lower()
    return re.findall(rf"\b({RETIRED})s?\b", words)


def test_each_thing_has_one_name_in_the_source_and_the_manual():
    assert retired_words("class HostPool: fork_server, _old_leads") == ["host", "lead"]
    texts = [*FILES, *SOURCE.rglob("*.js"), *ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    found = {str(file): retired_words(file.read_text()) for file in texts}
    assert {file: words for file, words in found.items() if words} == {}


def test_no_dependency_adds_a_pytest_plugin_to_users_suites():
    pending, installed = ["torchrig"], {}
    while pending:
        distribution = importlib.metadata.distribution(pending.pop())
        if installed.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or ())
            pending += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
    plugins = [
        name for name, each in installed.items() if each.entry_points.select(group="pytest11")
    ]
    assert (plugins, "torch" in installed) == (["torchrig"], True)
