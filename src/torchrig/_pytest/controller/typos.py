"""A plugin for `torchrig test`, where pytest would not know which of our flags was meant."""

import difflib
import re
from collections.abc import Generator

import pytest

from torchrig._pytest.options import OPTIONS


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_parse() -> Generator[None, object, object]:
    try:
        return (yield)
    except pytest.UsageError as error:
        if (found := re.search("unrecognized arguments: (.*)", str(error))) is None:
            raise
        ours = [f"--{option.name}" for option in OPTIONS]
        close = difflib.get_close_matches(re.split("[ =]", found[1])[0], ours, 1, 0.75)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise pytest.UsageError(f"{found[0]}{hint}") from None
