"""What judges a whole run, and so could be misled by a part of one."""

from collections.abc import Iterable

import pytest

from torchrig._pytest.compat import covering
from torchrig._pytest.features.changed.controller.reading import words
from torchrig._pytest.features.changed.controller.reading.files import Files
from torchrig._records.store import Outline

_END_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")


def _can_fail(outline: Outline, name: str) -> bool:
    """Look at the function, and at those of its file that it names."""
    own = set(outline.functions[name].words.split())
    named = (each for key, each in outline.functions.items() if key.rpartition(".")[2] in own)
    return any(words.CAN_FAIL_A_RUN in each.words for each in named)


def hook_that_judges(files: Files, modules: Iterable[str]) -> str | None:
    """Name a hook of the project's that can fail the run as the session ends."""
    for file in sorted(each for each in modules if each.endswith(".py")):
        outline = files.outline(file)
        if outline is None:
            continue
        for name, function in outline.functions.items():
            is_an_end_hook = any(each in function.words for each in _END_HOOKS)
            if is_an_end_hook and _can_fail(outline, name):
                return f"{name} in {file}"
    return None


def has_coverage_gate(config: pytest.Config) -> bool:
    engine = covering.engine(config)
    if engine is None:
        return False
    return bool(getattr(config.option, "cov_fail_under", None) or engine.cov.config.fail_under)
