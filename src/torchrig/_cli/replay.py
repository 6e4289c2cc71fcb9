"""`torchrig replay`."""

from pathlib import Path

import click

from torchrig._cli.options import warn
from torchrig._records.status import FINE, NOTHING_RAN


@click.command()
@click.argument("record", type=click.Path(path_type=Path))
@click.argument("test_id", metavar="[ID]", required=False)
def replay(record: Path, test_id: str | None) -> int:
    """Run a saved run's failures again, each after the tests that its worker had run.

    Then name the earlier test that makes it fail. Run this in the project's root folder. The exit
    status is 1 if a failure comes back.

    \b
    Example:
      torchrig replay run.json tests/test_engine.py::test_resumes
    """
    from torchrig._pytest import plugin  # noqa: F401 (before pytest would rewrite it)
    from torchrig._pytest.controller.main import run_controller
    from torchrig._pytest.controller.replay import Replay
    from torchrig._records import account, reading
    from torchrig._records.run import RunRecord
    from torchrig._report.text import harmless

    saved = reading.read(record, warn, RunRecord)
    if (plan := Replay(saved, test_id)).has_failures:
        click.echo(harmless(f"torchrig: replaying {record} with {plan}"))
        return run_controller(plan.arguments(), plan)
    if test_id is not None:
        found = [test.outcome for test in saved.tests if test.id == test_id]
        why = f"its outcome there is {found[0]}" if found else "it has no test with that id"
        raise click.UsageError(harmless(f"{record} holds no failure of {test_id}: {why}"))
    verdict = account.verdict(saved)
    click.echo(f"No test failed in {record}, so there is nothing to replay. The run: {verdict}")
    return FINE if verdict == "passed" else NOTHING_RAN
