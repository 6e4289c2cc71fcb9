"""Reports and warnings as plain data, so that the controller imports nothing to read them."""

import functools
import io
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from torchrig._process import output
from torchrig._pytest.compat import private
from torchrig._pytest.messages import Warned

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_DEEPEST = 40
REPEATED = ("keywords", "location")


def plain(value: Any, depth: int = 0) -> Any:
    """Copy containers, and replace any other object by its text."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    depth += 1
    if depth < _DEEPEST:
        if isinstance(value, dict):
            return {
                key if type(key) is str else plain(key, depth): each
                if type(each) in _ATOMS
                else plain(each, depth)
                for key, each in value.items()
            }
        if isinstance(value, (list, tuple)):
            copies = [plain(each, depth) for each in value]
            return copies if isinstance(value, list) else tuple(copies)
    if isinstance(value, float):
        return float(value)
    try:
        return "".join(f"{value!s}") if depth < _DEEPEST else "..."
    except Exception:
        return object.__repr__(value)


def pack_report(
    config: pytest.Config, report: Any, keep_in: Path | None, after: Any = None
) -> dict[str, Any]:
    """Leave out what the report shares with the one that it comes `after`."""
    # In place, since a test's later reports repeat these sections.
    for position, (title, text) in enumerate(report.sections):
        if len(text) > 2 * output.LIMIT:
            report.sections[position] = (title, _cut(text, keep_in))
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    for name in REPEATED if after is not None else ():
        if getattr(report, name) == getattr(after, name):
            del data[name]
    copy: dict[str, Any] = plain(data)
    return copy


@functools.lru_cache(maxsize=4)
def _cut(text: str, keep_in: Path | None) -> str:
    return output.excerpt(io.BytesIO(text.encode(errors="backslashreplace")), keep_in)


def unpack_report(config: pytest.Config, data: dict[str, Any]) -> Any:
    report = config.hook.pytest_report_from_serializable(config=config, data=data)
    private.mend_subtest(report, data)
    return report


def pack_result(config: pytest.Config, result: object) -> object:
    """Pack an entry of a reporter's stats: a report, a warning or a deselected test."""
    if isinstance(result, pytest.TestReport | pytest.CollectReport):
        return pack_report(config, result, None)
    return SimpleNamespace(**plain(vars(result)))


def unpack_result(config: pytest.Config, packed: object) -> object:
    return unpack_report(config, packed) if isinstance(packed, dict) else packed


def pack_warning(warning: warnings.WarningMessage, when: str, nodeid: str) -> Warned:
    category = (warning.category.__module__, warning.category.__name__)
    return Warned(plain(warning.message), category, warning.filename, warning.lineno, when, nodeid)


@functools.cache
def _category(module: str, name: str) -> type[Warning]:
    real = getattr(sys.modules.get(module), name, None)
    if isinstance(real, type) and issubclass(real, Warning) and real.__str__ is Warning.__str__:
        return real
    return type(name, (Warning,), {"__module__": module})


def report_warning(config: pytest.Config, warned: Warned) -> None:
    category = _category(*warned.category)
    instance = Warning.__new__(category)  # Its own constructor may want other arguments.
    instance.args = (warned.text,)
    message = warnings.WarningMessage(instance, category, warned.filename, warned.lineno)
    config.hook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": message,
            "when": warned.when,
            "nodeid": warned.nodeid,
            "location": None,
        }
    )
