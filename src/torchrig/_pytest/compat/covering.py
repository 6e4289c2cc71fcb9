"""What pytest-cov and coverage.py need, to measure tests that run in other processes."""

import os
import sys
from typing import Any

import pytest

from torchrig import _patches


def engine(config: pytest.Config) -> Any:
    """Return pytest-cov's, or None if nothing is being measured."""
    return getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)


def started_by_itself(config: pytest.Config) -> Any:
    """Return the Coverage that `coverage run` has started in this process, if it has."""
    module = sys.modules.get("coverage")
    return None if module is None or engine(config) else module.Coverage.current()


def is_measured(config: pytest.Config) -> bool:
    return bool(engine(config) or started_by_itself(config))


def warning(config: pytest.Config) -> str | None:
    if started_by_itself(config) and not any(
        name.startswith("COVERAGE_PROCESS_") for name in os.environ
    ):
        return (
            "warning: coverage.py does not follow subprocesses, so it measured no test. Set "
            "`patch = subprocess` under [run] and then run `coverage combine`, or use --cov."
        )
    return None


def before_collection(config: pytest.Config) -> None:
    found = engine(config)
    if found is not None:
        _patches.COVERAGE.put(found.cov, _warn_no_data=False, _warn_unimported_source=False)


def before_session(config: pytest.Config) -> None:
    """In a worker pytest-cov starts a second engine, and would wake the first for `no_cover`."""
    found = engine(config)
    if found is not None:
        found.pause()
