"""`--against`, `--bisect` and `--build`: trying each failure on another version of the code."""

from pathlib import Path
from typing import Any

from torchrig._pytest.options import Need, Option
from torchrig._pytest.registry import Feature, Part


def _command(value: Any) -> tuple[str, Path]:
    command, folder = value
    if not isinstance(command, str) or not command.strip():
        raise ValueError(f"{command!r} is not a shell command")
    return command.strip(), folder


AGAINST: Option[str | None] = Option(
    "against",
    None,
    help="Try each failure on this git ref too.",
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
    help="Or try it in this other environment.",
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
    help="With --against, find the first bad commit of each new failure.",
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
    help="Build the project in place when need be, and each baseline.",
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
