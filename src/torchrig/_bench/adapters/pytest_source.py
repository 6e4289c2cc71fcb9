"""Telling a pytest-benchmark file by its source, before anything of it runs."""

import ast
import re
import warnings
from pathlib import Path

_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py")
_FIXTURES = {"benchmark", "benchmark_weave"}


def _nodes(path: Path) -> list[ast.AST]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(ast.walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []


def _users(nodes: list[ast.AST]) -> list[str]:
    """Name the functions that ask for the fixture."""
    return [
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and any(each.arg in _FIXTURES for each in (*node.args.args, *node.args.kwonlyargs))
    ]


def _mentions_it(path: Path) -> bool:
    """A file with a syntax error must be tried, so that the error is told."""
    nodes = _nodes(path)
    return bool(_users(nodes)) if nodes else path.is_file() and b"benchmark" in path.read_bytes()


def is_for_pytest(path: Path) -> bool:
    nodes = _nodes(path)
    imports = " ".join(ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom))
    if not nodes:
        return False
    if re.search(r"\b(torchrig|operator_benchmark)\b", imports):
        return any(name.startswith("test") for name in _users(nodes))
    return bool(_users(nodes) or _TEST_FILE.fullmatch(path.name))


def may_hold_cases(path: Path) -> bool:
    """In a folder, pytest's files count if they or the conftest beside them ask for the fixture."""
    if not _TEST_FILE.fullmatch(path.name) or (_nodes(path) and not is_for_pytest(path)):
        return False
    return any(map(_mentions_it, (path, path.with_name("conftest.py"))))
