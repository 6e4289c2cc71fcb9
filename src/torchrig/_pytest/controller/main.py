"""Running pytest as the controller, for `torchrig test` and for each run of a watch."""

import difflib
import re
import sys
from collections.abc import Generator

import pytest

from torchrig._pytest import registry

# Loaded first, so that pytest does not rewrite its assertions.
from torchrig._pytest.controller import controller  # noqa: F401

registry.import_usual_parts("controller")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_parse() -> Generator[None, object, object]:
    """Suggest one of our flags for a misspelt one. pytest knows them under other names."""
    try:
        return (yield)
    except pytest.UsageError as error:
        found = re.search("unrecognized arguments: (.*)", str(error))
        if found is None:
            raise
        ours = [f"--{option.name}" for option in registry.all_options()]
        close = difflib.get_close_matches(re.split("[ =]", found[1])[0], ours, 1, 0.75)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise pytest.UsageError(f"{found[0]}{hint}") from None


def run_controller(args: list[str], *plugins: object) -> int:
    status = pytest.main(args, plugins=[*plugins, sys.modules[__name__]])
    sys.stdout.flush()
    return int(status)
