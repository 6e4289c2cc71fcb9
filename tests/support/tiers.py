"""A pytest plugin for our own suite: the quick tier, and refusing a skip that was not expected."""

import re
from pathlib import Path

import pytest

EXPECTED_SKIPS = Path(__file__).parents[1] / "expected_skips.txt"


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="Leave out the tests that run commands or are slow."
    )
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help=f"Fail the run for a skip whose reason is not in {EXPECTED_SKIPS.name}.",
    )


def pytest_configure(config):
    if config.option.strict_skips and not hasattr(config, "workerinput"):
        config.pluginmanager.register(StrictSkips())


def is_quick(item):
    runs_a_program = not {"project", "visit"}.isdisjoint(item.fixturenames)
    return not runs_a_program and item.get_closest_marker("slow") is None


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


class StrictSkips:
    def __init__(self):
        lines = EXPECTED_SKIPS.read_text().splitlines()
        self.patterns = [line for line in lines if line and not line.startswith("#")]
        self.unexpected = []

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not any(re.fullmatch(pattern, reason) for pattern in self.patterns):
                self.unexpected.append(f"{report.nodeid}: {reason}")

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        if self.unexpected and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for line in self.unexpected:
            terminalreporter.write_line(f"UNEXPECTED SKIP {line}", red=True)
