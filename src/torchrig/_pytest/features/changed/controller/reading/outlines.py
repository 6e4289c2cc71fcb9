"""Digests of a Python file's parts, in which comments, layout and position have no say."""

import ast
import inspect
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torchrig._pytest.features.changed.controller.reading.words import (
    Reading,
    digest,
    imported_by,
    last_name,
)
from torchrig._pytest.features.changed.probes.calls import functions_in
from torchrig._records import credentials
from torchrig._records.store import Function, Outline

_TYPE_COMMENT = re.compile(rb"#\s*type:\s*(?!ignore)(\S.*)")  # TorchScript reads these.
_OF_LITERALS = (ast.Constant, ast.Tuple, ast.List, ast.Load, ast.UnaryOp, ast.USub)
_NAME = "<outlined>"
_A_TEST = "test:"
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_PLAIN_DECORATORS = frozenset(
    {"no_grad", "enable_grad", "inference_mode", "cache", "lru_cache", "contextmanager"}
)
# Python, pytest and unittest look for functions of these names by themselves.
_CALLED_UNASKED = ("__", "pytest_", "setup", "setUp", "teardown", "tearDown", "load_tests")


class Addition(NamedTuple):
    """A statement of a top level that only gives a name to something."""

    kind: str
    name: str
    detail: str
    """For an import, the dotted name as it is written. For a test, its class."""


def additions(then: str, now: str) -> list[Addition] | None:
    """Return what a top level has gained, or None if anything else in it has changed."""
    found = []
    old_tests = {entry for entry in then.split() if entry.startswith(_A_TEST)}
    earlier = (entry for entry in then.split() if entry not in old_tests)
    awaited = next(earlier, None)
    for entry in now.split():
        if entry in old_tests:
            continue
        if entry == awaited:
            awaited = next(earlier, None)
        elif ":" in entry:
            found.append(Addition(*entry.split(":")))
        else:
            return None
    return found if awaited is None else None


def only_defines(found: Outline) -> bool:
    """Say whether to import the file does nothing but give names to functions and imports."""
    fixed = (digest(kind.__name__) for kind in (ast.Assign, ast.AnnAssign))
    harmless = {*fixed, digest("import:annotations:__future__.annotations")}
    _, *entries = found.top.split()
    return found.top != found.content and all(":" in each or each in harmless for each in entries)


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Function | ast.ClassDef]]:
    """A nested function is a part of the outermost one."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function | ast.ClassDef):
            yield prefix + child.name, child
        if isinstance(child, ast.ClassDef):
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr | _Function):
            yield from _definitions(child, prefix)


def _is_literal(node: ast.expr) -> bool:
    return all(isinstance(each, _OF_LITERALS) for each in ast.walk(node))


def _first_line(function: _Function) -> int:
    return min(each.lineno for each in (function, *function.decorator_list))


def _generators(code: CodeType) -> set[tuple[str, int]]:
    """Return the name and the first line of each generator function."""
    return {
        (each.co_name, each.co_firstlineno)
        for each in functions_in(code)
        if each.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    }


def _hollow(function: _Function, *, is_generator: bool) -> None:
    """Leave what an import runs or can show. A plain default matters only to a call.

    A generator is marked, since a call of one runs none of its body.
    """
    function.body = [ast.Expr(ast.Yield())] if is_generator else []
    defaults: Any
    for defaults in (function.args.defaults, function.args.kw_defaults):
        defaults[:] = [
            ast.Constant(...) if each and _is_literal(each) else each for each in defaults
        ]


def _take_docstring(node: _Function | ast.ClassDef | ast.Module) -> str | None:
    text = ast.get_docstring(node, clean=False)
    node.body = [each for each in node.body[text is not None :] if type(each) is not ast.Pass]
    return text


def _is_plain_test(node: ast.stmt) -> bool:
    """Adding one, or changing its markers, leaves the file's other tests as they were."""
    return (
        isinstance(node, _Function)
        and node.name.startswith("test")
        and all(
            ast.unparse(each).startswith(("pytest.mark.", "mark.")) for each in node.decorator_list
        )
    )


def _is_a_class_of_tests(node: ast.ClassDef) -> bool:
    """A model's `test_step` is no test, and a library may call it."""
    names = [last_name(each) for each in node.bases] or [node.name]
    return any("Test" in each for each in names)


def _take_tests(tree: ast.Module, classes: list[ast.ClassDef]) -> list[str]:
    """Remove the plain tests, and return an entry for each that was a method."""
    entries = []
    tree.body = [each for each in tree.body if not _is_plain_test(each)]
    for holder in filter(_is_a_class_of_tests, classes):
        tests = [
            each for each in holder.body if isinstance(each, _Function) and _is_plain_test(each)
        ]
        holder.body = [each for each in holder.body if each not in tests]
        entries += [f"{_A_TEST}{each.name}:{holder.name}" for each in tests]
    return entries


def _is_plain_function(node: _Function) -> bool:
    """To define it runs nothing that could register it anywhere."""
    has_calls = any(type(each) is ast.Call for each in ast.walk(node.args))
    is_decorated = not _PLAIN_DECORATORS.issuperset(map(last_name, node.decorator_list))
    return not (has_calls or is_decorated or node.name.startswith(_CALLED_UNASKED))


def _exports(node: ast.stmt) -> ast.expr | None:
    """Return what the statement puts in `__all__`."""
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
        written = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if getattr(written, "id", "") == "__all__":
            return node.value
    return None


def _holds_a_credential(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)):
        return False
    return credentials.names_a_credential(last_name(node.targets[0]))


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound_by(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, _Function | ast.ClassDef):
        yield node.name
        return
    for each in ast.walk(node):
        if isinstance(each, _Function | ast.ClassDef):
            yield each.name
        elif isinstance(each, ast.alias) and (each.asname or "." not in each.name):
            yield _name_of(each)
        elif isinstance(each, ast.Name) and type(each.ctx) is not ast.Load:
            yield each.id


class _Top:
    """A top level, whose functions have been hollowed."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self.words: set[str] = set()
        self.imports: set[str] = set()
        self._bindings = Counter(name for node in body for name in _bound_by(node))
        self.entries = [entry for node in body for entry in self._entries(node)]

    def _is_fresh(self, name: str) -> bool:
        is_called_unasked = name.startswith(_CALLED_UNASKED) or name == "pytestmark"
        return self._bindings[name] <= 1 and name != "*" and not is_called_unasked

    def _entries(self, node: ast.stmt) -> Iterator[str]:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from self._of_import(node)
            return
        exports = _exports(node)
        if exports is not None:
            yield from self._of_exports(node, exports)
            return
        reading = Reading(node)
        self.imports |= reading.imports
        if isinstance(node, _Function) and _is_plain_function(node) and self._is_fresh(node.name):
            yield f"function:{node.name}:{reading.digest}"
            return
        if not _holds_a_credential(node):
            self.words |= reading.words - {each.name for each in _functions_in(node)}
            self.words |= reading.variables
        yield reading.digest

    def _of_import(self, node: ast.Import | ast.ImportFrom) -> Iterator[str]:
        for alias, dotted in zip(node.names, imported_by(node), strict=True):
            self.imports.add(dotted)
            if alias.asname is not None:
                self.words.add(alias.name.rpartition(".")[2])
            entry = f"import:{_name_of(alias)}:{dotted}"
            is_plain = self._is_fresh(_name_of(alias)) and not dotted.startswith("__future__")
            yield entry if is_plain else digest(entry)

    def _of_exports(self, node: ast.stmt, exports: ast.expr) -> Iterator[str]:
        if isinstance(exports, ast.List | ast.Tuple) and _is_literal(exports):
            names = [str(getattr(each, "value", "")) for each in exports.elts]
            if all(name.isidentifier() for name in names):
                yield digest(type(node).__name__)
                yield from (f"export:{name}:" for name in names)
                return
        yield Reading(node).digest


def _functions_in(node: ast.stmt) -> list[_Function]:
    found = (each for _, each in _definitions(ast.Module([node], [])))
    return [each for each in found if isinstance(each, _Function)]


def _function(name: str, nodes: list[tuple[_Function, str | None]]) -> Function:
    """A decorator may use the docstring, as one that makes a command does."""
    whole = Reading(
        [[node, docstring if node.decorator_list else None] for node, docstring in nodes]
    )
    signatures = Reading([node.args for node, _ in nodes])
    arguments = {each.arg for each in ast.walk(nodes[0][0].args) if type(each) is ast.arg}
    variables = whole.variables if nodes[1:] else whole.variables - arguments
    words = whole.words | variables | {*name.split(".")}
    return Function(whole.digest, signatures.digest, " ".join(sorted(words)), sorted(whole.imports))


def outline(source: bytes, *, holds_tests: bool) -> Outline:
    content = digest(source)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tree = ast.parse(source, _NAME)
            code = compile(tree, _NAME, "exec", dont_inherit=True)
        # An import gives these, whichever function they are in, and a project may make them errors.
        warned = sorted(str(each.message) for each in caught if each.filename == _NAME)
        types = [each.strip() for each in _TYPE_COMMENT.findall(source)]
        remarks = digest(repr([*types, *warned]))
        return _outline(tree, _generators(code), content, remarks, holds_tests=holds_tests)
    except (SyntaxError, ValueError, RecursionError):
        return Outline(content, content, content, content, "", [], {}, [])


def _outline(
    tree: ast.Module,
    generators: set[tuple[str, int]],
    content: str,
    remarks: str,
    *,
    holds_tests: bool,
) -> Outline:
    docstrings = [("", _take_docstring(tree))]
    lines = []
    by_name: dict[str, list[tuple[_Function, str | None]]] = defaultdict(list)
    definitions = list(_definitions(tree))
    for name, node in definitions:
        docstrings.append((name, docstring := _take_docstring(node)))
        if isinstance(node, _Function):
            by_name[name].append((node, docstring))
            first = _first_line(node)
            lines.append((first, node.end_lineno or first, name))
    functions = {name: _function(name, nodes) for name, nodes in by_name.items()}
    for _, node in definitions:
        if isinstance(node, _Function):
            _hollow(node, is_generator=(node.name, _first_line(node)) in generators)
    classes = [node for _, node in definitions if isinstance(node, ast.ClassDef)]
    tests = _take_tests(tree, classes) if holds_tests else []
    top = _Top(tree.body)
    entries = " ".join([remarks, *top.entries, *tests])
    written = digest(repr([each for each in docstrings if each[1] is not None]))
    return Outline(
        content=content,
        source=digest(repr((entries, written, [(k, v.digest) for k, v in functions.items()]))),
        top=entries,
        docstrings=written,
        words=" ".join(sorted(top.words)),
        imports=sorted(top.imports),
        functions=functions,
        lines=lines,
    )
