"""Seeded edits that may break a library, in code that its suite runs and in its data files."""

import ast
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_DATA = (".pkl", ".npz", ".npy", ".pt", ".csv")


class Breakage(NamedTuple):
    kind: str
    path: Path
    line: int
    content: bytes


def _replaced(source: bytes, node: ast.expr | ast.stmt, text: str) -> bytes:
    lines = source.splitlines(keepends=True)
    before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    last = node.end_lineno or node.lineno
    return before + text.encode() + lines[last - 1][node.end_col_offset :] + b"".join(lines[last:])


def _another(node: ast.AST | None) -> str | None:
    if isinstance(node, ast.Constant) and isinstance(value := node.value, int | float):
        return repr(not value if isinstance(value, bool) else -value - 1)
    return None


def _harmless_looking(path: Path, source: bytes, node: ast.FunctionDef) -> Iterator[Breakage]:
    """Reword the function's docstring, and add a function after it if it is at the top level."""
    docstring = ast.get_docstring(node, clean=False)
    if docstring is not None:
        reworded = repr(docstring + " It is reworded.")
        yield Breakage("docstring", path, node.lineno, _replaced(source, node.body[0], reworded))
    if node.col_offset == 0:
        lines = source.splitlines(keepends=True)
        end = node.end_lineno or node.lineno
        lines.insert(end, b"\n\ndef newly_added(x):\n    return x + 1\n")
        yield Breakage("added function", path, end, b"".join(lines))


def _in_source(path: Path, ran: set[int]) -> Iterator[Breakage]:
    tree, defaults = ast.parse(source := path.read_bytes()), set[object]()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            defaults |= (own := dict.fromkeys([*node.args.defaults, *node.args.kw_defaults])).keys()
            first = next((each for each in node.body if each.lineno in ran), None)
            if first is None:
                continue
            yield from _harmless_looking(path, source, node)
            if not hasattr(first, "decorator_list"):
                yield Breakage(
                    "raise", path, first.lineno, _replaced(source, first, "raise OSError")
                )
            for each in own:
                if each is not None and (text := _another(each)):
                    yield Breakage("default", path, each.lineno, _replaced(source, each, text))
        elif isinstance(node, ast.Constant) and (text := _another(node)):
            is_wanted = node not in defaults and node.lineno in ran
            content = _replaced(source, node, text)
            yield from [Breakage("constant", path, node.lineno, content)] * is_wanted


def draw(root: Path, coverage_report: Path, seed: int) -> list[Breakage]:
    """The kinds take turns, until one runs out."""
    files = json.loads(coverage_report.read_text())["files"]
    found = [
        each
        for name, report in sorted(files.items())
        for each in _in_source(root / name, set(report["executed_lines"]))
    ]
    for path in sorted(each for each in root.rglob("*") if each.suffix in _DATA):
        content = path.read_bytes()
        middle = len(content) // 2
        spoilt = content[:middle] + b"\x40" * 64 + content[middle + 64 :]
        found += [Breakage("data", path, 0, each) for each in (content[:middle], spoilt)]
    random.Random(seed).shuffle(found)
    turns: dict[str, int] = {}

    def turn(breakage: Breakage) -> int:
        turns[breakage.kind] = turns.get(breakage.kind, 0) + 1
        return turns[breakage.kind]

    return sorted(found, key=turn)
