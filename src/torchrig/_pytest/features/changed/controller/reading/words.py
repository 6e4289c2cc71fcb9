"""One pass over some syntax: its digest, its imports, and the *words* that it can reach things by.

A word is a name that the code loads, an attribute that it reads, or a name in a short string.
Code that reaches things without naming them gets one of the signs below as a word.
"""

import ast
import hashlib
import re
import sys
from collections.abc import Callable
from typing import Any

from torchrig._records.inputs import WRITES

LISTS = "<lists>"  # It goes through the names of something that may be any module.
LISTS_ITS_OWN = "<lists-its-own>"
LOOKS_UP = "<looks-up>"  # It works out a name, and looks for it in what may be any module.
FORGIVES = "<forgives>"  # It may go on when a name that it looks for is not there.
REFLECTS = "<reflects>"  # It does either to anything, its own class included.
READS_DOCSTRINGS = "<reads-docstrings>"
IMPORTS_BY_NAME = "<imports-by-name>"
CAN_FAIL_A_RUN = "<can-fail-a-run>"
LAMBDA = "<lambda>"

_NAME = re.compile(r"[^\W\d]\w*|^--help$|^-h$")
_LONGEST_STRING = 120
_LISTERS = frozenset({"dir", "vars", "getmembers", "getmembers_static", "create_autospec"})
_OWN_LISTERS = frozenset({"dir", "vars", "globals"})
_LOOKERS = frozenset({"getattr", "hasattr", "setattr", "getattr_static"})
_NEVER_THE_PROJECTS = frozenset({*sys.stdlib_module_names, "torch", "nn", "F", "np", "numpy"})
_WRITERS = frozenset({"append", "add", "extend", "update", "appendleft", "insert"})
_SIGNS = {
    LISTS: {"__all__", "testmod", "DocTestFinder", "DocTestSuite", "get_type_hints"},
    LOOKS_UP: {"attrgetter", "methodcaller"},
    FORGIVES: {"AttributeError", "Exception", "BaseException", "__getattr__", "xfail"},
    IMPORTS_BY_NAME: {"__import__"},
    READS_DOCSTRINGS: {"__doc__", "getdoc", "render_doc", "doctest", "pydoc", "--help", "-h"}
    | {"testmod", "format_help", "print_help", "get_help", "model_json_schema", "get_json_schema"},
    CAN_FAIL_A_RUN: {"exit", "_exit", "fail"},
}
_OF_A_SESSION = ("exitstatus", "testsfailed")


def digest(data: bytes | str) -> str:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def last_name(node: ast.AST) -> str:
    """Return `c` for `a.b.c` and for a call of that."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _may_be_a_module(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and last_name(node) in ("type", "super"):
        return False
    if isinstance(node, ast.Attribute) and node.attr == "__class__":
        return False
    if isinstance(node, ast.Name) and node.id in ("self", "cls"):
        return False
    while isinstance(node, ast.Attribute):
        node = node.value
    return not (isinstance(node, ast.Name) and node.id in _NEVER_THE_PROJECTS)


def _is_success(node: ast.expr) -> bool:
    return last_name(node) == "OK" or (isinstance(node, ast.Constant) and node.value == 0)


def imported_by(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [each.name for each in node.names]
    start = "." * node.level + (f"{node.module}." if node.module else "")
    return [start + each.name for each in node.names]


class Reading:
    """What some nodes come to. This is several times quicker than `ast.dump`."""

    def __init__(self, *nodes: object) -> None:
        self.words: set[str] = set()
        self.imports: set[str] = set()
        self.variables: set[str] = set()
        """The names that it loads, which are not among `words`, since some may be arguments."""
        self._parts: list[object] = []
        self._unread: set[ast.AST] = set()
        """Nodes whose value is only added to."""
        self._writes_docstrings = False
        self._read(list(nodes))
        self.digest = digest(repr(self._parts))
        found = self.words | self.variables
        self.words.update(sign for sign, words in _SIGNS.items() if words & found)
        if self._writes_docstrings:  # What it reads of one goes into another.
            self.words.discard(READS_DOCSTRINGS)

    def _read(self, node: object) -> None:
        parts = self._parts
        if type(node) is ast.Name:
            parts.append(node.id)
            if type(node.ctx) is ast.Load and node not in self._unread:
                self.variables.add(node.id)
            elif type(node.ctx) is ast.Load:
                self.words.add(WRITES + node.id)
        elif type(node) is ast.Constant:
            parts.append((node.value,))
            text = node.value
            if type(text) is str and len(text) < _LONGEST_STRING and " " not in text:
                self.words.update(_NAME.findall(text))
        elif type(node) is list:
            parts.append(len(node))
            for each in node:
                self._read(each)
        elif isinstance(node, ast.AST):
            parts.append(type(node).__name__)
            note = _NOTES.get(type(node))
            if note is not None:
                note(self, node)
            for name in node._fields:
                self._read(getattr(node, name, None))
        else:
            parts.append(node)

    def _only_writes(self, node: ast.expr) -> None:
        while isinstance(node, ast.Subscript):
            self._unread.add(node)
            node = node.value
        self._unread.add(node)

    def _attribute(self, node: ast.Attribute) -> None:
        if type(node.ctx) is not ast.Load or node in self._unread:
            self._writes_docstrings |= node.attr == "__doc__"
            self.words.add(WRITES + node.attr)
        else:
            self.words.add(node.attr)
            if node.attr == "__dict__":
                self._reflects(LISTS, node.value)

    def _subscript(self, node: ast.Subscript) -> None:
        if type(node.ctx) is not ast.Load:
            self._only_writes(node.value)
        elif last_name(node.value) == "modules" and last_name(node.slice) != "__name__":
            self.words.add(IMPORTS_BY_NAME)

    def _statement(self, node: ast.Expr) -> None:
        call = node.value
        function = call.func if type(call) is ast.Call else None
        if type(function) is ast.Attribute and function.attr in _WRITERS:
            self._only_writes(function.value)

    def _call(self, node: ast.Call) -> None:
        name = last_name(node)
        if name in _OWN_LISTERS and not node.args and node not in self._unread:
            self.words.update([LISTS_ITS_OWN, REFLECTS])
        elif name in _LISTERS and node.args and node not in self._unread:
            self._reflects(LISTS, node.args[0])
        elif name in _LOOKERS and node.args[1:] and type(node.args[1]) is not ast.Constant:
            self._reflects(LOOKS_UP, node.args[0])
            if name == "hasattr" or node.args[2:]:
                self.words.add(FORGIVES)
        elif name in ("eval", "exec") and type(node.func) is ast.Name:
            self.words.update([LISTS, REFLECTS])
        elif name == "get" and last_name(getattr(node.func, "value", node)) == "modules":
            self.words.add(IMPORTS_BY_NAME)

    def _reflects(self, sign: str, subject: ast.expr) -> None:
        self.words.add(REFLECTS)
        if _may_be_a_module(subject):
            self.words.add(sign)

    def _assignment(self, node: ast.Assign | ast.AugAssign) -> None:
        written = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if last_name(written) in _OF_A_SESSION and not _is_success(node.value):
            self.words.add(CAN_FAIL_A_RUN)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        self.imports.update(imported_by(node))
        self.words.update(each.name.rpartition(".")[2] for each in node.names)

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        self.words.add(getattr(node, "name", LAMBDA))

    def _declaration(self, node: ast.Global) -> None:
        self.words.update(WRITES + name for name in node.names)

    def _handler(self, node: ast.ExceptHandler) -> None:
        if node.type is None:
            self.words.add(FORGIVES)

    def _failure(self, node: ast.Raise | ast.Assert) -> None:
        self.words.add(CAN_FAIL_A_RUN)


_NOTES: dict[type, Callable[[Reading, Any], None]] = {
    ast.Attribute: Reading._attribute,
    ast.Subscript: Reading._subscript,
    ast.Expr: Reading._statement,
    ast.Call: Reading._call,
    ast.ExceptHandler: Reading._handler,
    ast.Global: Reading._declaration,
    **dict.fromkeys([ast.Assign, ast.AugAssign], Reading._assignment),
    **dict.fromkeys([ast.Import, ast.ImportFrom], Reading._import),
    **dict.fromkeys([ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda], Reading._function),
    **dict.fromkeys([ast.Raise, ast.Assert], Reading._failure),
}
