"""Digests of a Python file's parts, in which comments, layout and position have no say."""

import ast
import hashlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torchrig._records.store import Outline

_FILE_NAME = re.compile(r"[^\s*?{}%]*?([\w.-]+\.(?!pyc?$)[a-z]\w{0,11})")
_IMPORTS_BY_NAME = re.compile(rb"import_module|__import__|sys\.modules|resolve_name")
_TYPE_COMMENT = re.compile(rb"#\s*type:\s*(?!ignore)(\S.*)")  # TorchScript reads these.
_OF_LITERALS = (ast.Constant, ast.Tuple, ast.List, ast.Load, ast.UnaryOp, ast.USub)
_NAME = "<outlined>"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def digest(data: bytes | str) -> str:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.blake2b(data, digest_size=8).hexdigest()


class _Reader:
    """One pass over some nodes, which is several times quicker than `ast.dump`."""

    def __init__(self, imports: set[str], *nodes: object) -> None:
        self._imports, self._parts, self.file_names = imports, list[object](), set[str]()
        self._read(list(nodes))
        self.digest = digest(repr(self._parts))

    def _read(self, node: object) -> None:
        parts = self._parts
        if type(node) is ast.Name:
            parts.append(node.id)
        elif type(node) is ast.Constant:
            parts.append((node.value,))
            if (
                type(node.value) is str
                and len(node.value) < 200
                and (found := _FILE_NAME.fullmatch(node.value))
            ):
                self.file_names.add(found[1])
        elif type(node) is list:
            parts.append(len(node))
            for each in node:
                self._read(each)
        elif isinstance(node, ast.AST):
            parts.append(type(node).__name__)
            if type(node) is ast.Import:
                self._imports.update(each.name for each in node.names)
            elif type(node) is ast.ImportFrom:
                start = "." * node.level + (f"{node.module}." if node.module else "")
                self._imports.update(start + each.name for each in node.names)
            for name in node._fields:
                self._read(getattr(node, name, None))
        else:
            parts.append(node)


def _functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Function]]:
    """A nested function is a part of the outermost one."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield prefix + child.name, child
        elif not isinstance(child, ast.expr):
            yield from _functions(
                child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix
            )


def _is_literal(node: ast.expr) -> bool:
    return all(isinstance(each, _OF_LITERALS) for each in ast.walk(node))


def _hollow(function: _Function) -> None:
    """Leave what an import runs or can show. A plain default matters only to a call."""
    function.body = function.body[:1] if ast.get_docstring(function, clean=False) else []
    defaults: Any
    for defaults in (function.args.defaults, function.args.kw_defaults):
        defaults[:] = [
            ast.Constant(...) if each and _is_literal(each) else each for each in defaults
        ]


def outline(source: bytes, *, holds_tests: bool) -> Outline:
    content = digest(source)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compile(tree := ast.parse(source, _NAME), _NAME, "exec", dont_inherit=True)
        # An import gives these, whichever function they are in, and a project may make them errors.
        warned = sorted(str(each.message) for each in caught if each.filename == _NAME)
        return _outline(tree, source, content, holds_tests, warned)
    except (SyntaxError, ValueError, RecursionError):
        return Outline(content, content, content, {}, [], [], [], False)


def _outline(
    tree: ast.Module, source: bytes, content: str, holds_tests: bool, warned: list[str]
) -> Outline:
    imports, lines = set[str](), []
    parts: dict[str, list[tuple[_Reader, _Reader]]] = defaultdict(list)
    for name, function in list(_functions(tree)):
        parts[name].append((_Reader(imports, function), _Reader(imports, function.args)))
        first = min(each.lineno for each in (function, *function.decorator_list))
        lines.append((first, function.end_lineno or first, name))
        _hollow(function)
    functions = {
        name: (
            digest("".join(whole.digest for whole, _ in each)),
            digest("".join(signature.digest for _, signature in each)),
            sorted({file for whole, _ in each for file in whole.file_names}),
        )
        for name, each in parts.items()
    }
    body = [each for each in tree.body if not (holds_tests and _is_plain_test(each))]
    types = [each.strip() for each in _TYPE_COMMENT.findall(source)]
    module = _Reader(imports, body, [*types, *warned])
    whole = digest(repr((module.digest, functions)))
    by_name = bool(_IMPORTS_BY_NAME.search(source))
    return Outline(
        content,
        whole,
        module.digest,
        functions,
        lines,
        sorted(imports),
        sorted(module.file_names),
        by_name,
    )


def _is_plain_test(node: ast.stmt) -> bool:
    """Adding one, or changing its markers, leaves the file's other tests as they were."""
    return (
        isinstance(node, _Function)
        and node.name.startswith("test")
        and all(
            ast.unparse(each).startswith(("pytest.mark.", "mark.")) for each in node.decorator_list
        )
    )
