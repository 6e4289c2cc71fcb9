"""`--sanitize`: finding writes out of a tensor's bounds, and reads of what was never written."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from torchrig._pytest.option_parsers import strict_switch
from torchrig._pytest.options import Heading, Option
from torchrig._pytest.registry import Feature, Part

if TYPE_CHECKING:
    import pytest

SANITIZE = Option(
    "sanitize",
    False,
    help="Fail tests that write out of a tensor's bounds, and fill new tensors with NaN to expose "
    "reads of what was never written.",
    heading=Heading.CHECKS,
    is_harmless=True,
    on_baselines="must agree",
)
MARKER_ARGUMENT = "sanitize"


class Fault(NamedTuple):
    """A child's news of something that no one test can be failed for."""

    text: str


def _say_if_unchecked(config: "pytest.Config", items: list["pytest.Item"]) -> Iterator[str]:
    marks = (mark for item in items for mark in item.iter_markers("rig"))
    if any(mark.kwargs.get(MARKER_ARGUMENT) for mark in marks):
        yield "no test is sanitized, since tests run in-process"


FEATURE = Feature(
    options=[SANITIZE],
    # In every run, since a marker can ask for it. They load the rest only if one does.
    parts=[Part("child.part:Sanitizer"), Part("controller.part:SanitizeJudge")],
    marker_arguments={MARKER_ARGUMENT: strict_switch},
    notes_without_workers=_say_if_unchecked,
)
