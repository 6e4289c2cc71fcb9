"""`--against`, `--bisect` and `--build`: trying each failure on another version of the code."""

from pathlib import Path
from typing import Any

from torchrig._pytest.options import Heading, Need, Option
from torchrig._pytest.registry import Feature, Part


def _command(value: Any) -> tuple[str, Path]:
    command, folder = value
    if not isinstance(command, str) or not command.strip():
        raise ValueError(f"{command!r} is not a shell command")
    return command.strip(), folder


AGAINST: Option[str | None] = Option(
    "against",
    None,
    help="Run each failed test at this git branch, tag or commit too, and say whether the failure "
    "is new. One that is the same there does not fail the run.",
    heading=Heading.COMPARING,
    metavar="REF",
    parse=str,
    changes_outcomes=False,
    in_commands=False,
    in_repeats="if typed",
    conflicts=("ray", "against-python"),
    needs=(Need.COMPARED_FAILURES, Need.EXCUSED_FAILURES),
)
AGAINST_PYTHON: Option[str | None] = Option(
    "against-python",
    None,
    help="As --against, but with another Python or virtual environment, such as one with an older "
    "torch.",
    heading=Heading.COMPARING,
    metavar="PATH",
    parse=str,
    changes_outcomes=False,
    in_commands=False,
    in_repeats="if typed",
    conflicts=("ray",),
    needs=(Need.COMPARED_FAILURES, Need.EXCUSED_FAILURES),
)
BISECT = Option(
    "bisect",
    False,
    help="With --against, find the commit that caused each new failure.",
    heading=Heading.COMPARING,
    changes_outcomes=False,
    in_commands=False,
    in_repeats="if typed",
    on_baselines="dropped",
    requires=("against", "--bisect needs a commit that was good; add --against REF"),
    needs=(Need.SINGLE_FILE_WORKERS,),
)
BUILD: Option[tuple[str, Path] | None] = Option(
    "build",
    None,
    help="A shell command that builds the project in place. It runs when the sources have "
    "changed, and for each commit that is compared.",
    heading=Heading.COMPARING,
    metavar="COMMAND",
    parse=_command,
    changes_outcomes=False,
    in_commands=False,
    conflicts=("ray",),
)
"""Its value has the folder that it was typed or configured in."""
FEATURE = Feature(
    options=[AGAINST, AGAINST_PYTHON, BISECT, BUILD],
    parts=[
        Part("child:LoadedFiles", when=[AGAINST]),
        Part("controller.part:OtherVersions", when=[AGAINST, AGAINST_PYTHON, BUILD]),
    ],
)
