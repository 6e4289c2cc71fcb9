"""A plugin that prints each failure as it comes, so that a run which is cut short loses none."""

import sys


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n{report.longreprtext}", file=sys.__stdout__, flush=True)
