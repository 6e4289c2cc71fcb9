"""Reading from an operator class's source the two things that its cases' names depend on.

A name holds what `init` passes to `set_module_name`, and a backward config makes a case for
each call of `auto_set`. Running `init` to learn that would allocate for cases never run.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

_CONDITIONAL = (
    *(ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.Try, ast.For, ast.While),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda, ast.FunctionDef),
)


class Facts(NamedTuple):
    name: str | None
    auto_sets: int


class _DependsOnRunning(Exception):
    """The source alone cannot tell."""


def _nodes(node: ast.AST, conditional: bool) -> Iterator[tuple[ast.AST, bool]]:
    for child in ast.iter_child_nodes(node):
        yield child, conditional
        yield from _nodes(child, conditional or isinstance(child, _CONDITIONAL))


def _read(kind: type, method: str, after: type | None, depth: int) -> Facts:
    order = kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]
    owner = next((base for base in order if method in vars(base)), None)
    if owner is None or owner.__module__.startswith(("torch.", "torchrig.")):
        return Facts(None, 0)
    if depth > 8:
        raise _DependsOnRunning
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(getattr(owner, method)))).body[0]
    nodes = list(_nodes(definition, False))
    selves = sum(isinstance(node, ast.Name) and node.id == "self" for node, _ in nodes)
    name = None
    auto_sets = 0
    returned = False
    for node, conditional in nodes:
        returned |= isinstance(node, ast.Return) and conditional
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            selves -= node.attr != "user_given_name"
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            continue
        receiver = ast.unparse(node.func.value)
        called = node.func.attr
        if receiver not in ("self", "super()"):
            continue
        if called == "set_module_name":
            found = Facts(ast.literal_eval(node.args[0]), 0)
        elif called == "auto_set":
            found = Facts(None, 1)
        else:
            found = _read(kind, called, owner if receiver == "super()" else None, depth + 1)
        if (conditional or returned) and found != (None, 0):
            raise _DependsOnRunning
        name = found.name or name
        auto_sets = auto_sets + found.auto_sets
    if selves:  # It is handed to other code, which may do anything.
        raise _DependsOnRunning
    return Facts(name, auto_sets)


@functools.cache
def facts_from_source(kind: type) -> Facts | None:
    """Return None if only running `init` can tell."""
    if any(
        "module_name" in vars(base)
        for base in kind.__mro__
        if not base.__module__.startswith("torchrig.")
    ):
        return None
    try:
        built = _read(kind, "__init__", None, 0)
        set_up = _read(kind, "init", None, 0)
    except (_DependsOnRunning, OSError, TypeError, ValueError, IndexError, SyntaxError):
        return None
    return set_up if built == (None, 0) else None
