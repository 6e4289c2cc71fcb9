"""Hiding what reporting hooks print here, since the controller calls them with the same reports."""

import contextlib
import os
from collections.abc import Generator, Iterator

import pytest

from torchrig._process.leaving import flush_streams
from torchrig._pytest.compat import end_hooks

_REPORTING = ("runtest_logstart", "runtest_logreport", "runtest_logfinish", "collectreport")


def are_possible(config: pytest.Config) -> bool:
    """Ask this before collection, when this process has only the controller's plugins."""
    return bool(end_hooks.having(config, _REPORTING))


@contextlib.contextmanager
def _discarding_output() -> Iterator[None]:
    flush_streams()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A test has closed or used up the descriptors.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            stack.callback(os.close, nowhere)
            for stream in (1, 2):
                saved = os.dup(stream)
                stack.callback(os.close, saved)
                stack.callback(os.dup2, saved, stream)
                os.dup2(nowhere, stream)
        stack.callback(flush_streams)
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_logstart() -> Generator[None, object, object]:
    with _discarding_output():
        return (yield)


pytest_runtest_logreport = pytest_runtest_logstart
pytest_runtest_logfinish = pytest_runtest_logstart
pytest_collectreport = pytest_runtest_logstart
