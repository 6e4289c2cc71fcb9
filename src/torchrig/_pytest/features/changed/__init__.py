"""`--changed`: leaving out the tests that have passed, and whose inputs are as they were."""

from pathlib import Path

from torchrig._pytest.options import Heading, Key, Option
from torchrig._pytest.registry import Feature, Part
from torchrig._records.files import output_file


def _pattern(value: object) -> str:
    text = str(value).strip()
    if not text:
        raise ValueError("it is empty. Put a variable in single quotes, as in '$NAME'")
    return text


CHANGED = Option(
    "changed",
    False,
    help="Leave out each test that has passed, if no code or file that it used has changed since.",
    heading=Heading.EDITING,
    changes_outcomes=False,
    in_commands=False,
    in_repeats="refused",
    on_baselines="dropped",
    affects_listing=True,
    is_on_in_a_watch=True,
    conflicts=("ray",),
)
IGNORE: Option[tuple[str, ...]] = Option(
    "changed-ignore",
    (),
    help="A path, '$VARIABLE' or program that --changed is to ignore. May be repeated.",
    heading=Heading.EDITING,
    metavar="PATTERN",
    parse=_pattern,
    without_workers="works",
    changes_outcomes=False,
    in_commands=False,
)
STORE: Option[Path | None] = Option(
    "store",
    None,
    help="The file where --changed keeps what each test used (default: in pytest's cache).",
    heading=Heading.EDITING,
    metavar="FILE",
    parse=output_file,
    without_workers="works",
    changes_outcomes=False,
    in_commands=False,
    in_repeats="if typed",
    path="output",
)
LOGS = Key("logs_of_inputs", "")
"""The folder where the children of tests log what they run and read."""
FEATURE = Feature(
    options=[CHANGED, IGNORE, STORE],
    parts=[
        Part("child.part:InputRecorder", when=[CHANGED]),
        Part("controller.part:Selector", when=[CHANGED]),
        Part("controller.voiding:PassVoider"),
    ],
)
