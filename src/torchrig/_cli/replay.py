"""`torchrig replay`."""

import itertools
from pathlib import Path

import click

from torchrig._cli.options import warn
from torchrig._cli.test import PassThrough, pytest_arguments
from torchrig._records.status import FINE, NOTHING_RAN


@click.command(cls=PassThrough, options_metavar="RECORD [ID]... [OPTIONS OF torchrig test]")
def replay(words: list[str]) -> int:
    """Repeat the failures of a saved test run, and find the earlier test that causes each.

    RECORD is a file that `torchrig test --json` wrote. Each failed test, or each ID, runs after the
    tests that its process had run before it. Run this in the project's root folder. The exit
    status is 1 if a failure comes back.

    The run's options are used again, but for any that might write a file or run a program. To use
    those too, give them after the ids.

    \b
    Example:
      torchrig replay run.json tests/test_engine.py::test_resumes
    """
    from torchrig._pytest import plugin  # noqa: F401 (before pytest would rewrite it)
    from torchrig._pytest.controller.main import run_controller
    from torchrig._pytest.controller.repeating.replay import Replay, failures_in
    from torchrig._records import account, reading
    from torchrig._records.run import RunRecord
    from torchrig._report import wording
    from torchrig._report.terminal import summary
    from torchrig._report.text import harmless

    names = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    if not names:
        raise click.UsageError("Missing argument 'RECORD'.")
    given = list(pytest_arguments(words[len(names) :]))
    record, *ids = names
    saved = reading.read(Path(record), warn, RunRecord)
    failures = set(failures_in(saved))
    for name in ids:
        if name not in failures:
            found = [test.outcome for test in saved.tests if test.id == name]
            why = f"that test {wording.verb(found[0])}" if found else "it has no test with that id"
            raise click.UsageError(harmless(f"{record} holds no failure of {name}: {why}"))
    if not failures:
        ending = summary.ending(saved)
        click.echo(f"No test failed in {record}, so there is nothing to replay. {ending}")
        return FINE if account.verdict(saved) == "passed" else NOTHING_RAN
    plan = Replay(saved, Path(record), set(ids) or failures, given)
    for line in plan.announcement():
        click.echo(harmless(f"torchrig: {line}"))
    return run_controller(plan.arguments, plan)
