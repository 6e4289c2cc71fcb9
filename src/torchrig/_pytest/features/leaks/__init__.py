"""`--leaks`: failing the tests that keep more memory each time they run."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchrig._pytest.option_parsers import parse_switch, strict_switch
from torchrig._pytest.options import Heading, Need, Option
from torchrig._pytest.registry import Feature, Part

if TYPE_CHECKING:
    import pytest

LEAKS = Option(
    "leaks",
    False,
    help="Fail each test that keeps more memory every time it runs, and say what holds that "
    "memory.",
    heading=Heading.CHECKS,
    changes_outcomes=False,  # The store of passes says for each whether it was checked.
    is_harmless=True,
    on_baselines="must agree",
    needs=(Need.REPEATS,),
)
ALLOW_LEAK: Option[tuple[str, ...]] = Option(
    "allow-leak",
    (),
    help="Let a leak pass if this pattern matches the test's id, or the name of what holds the "
    "memory. May be repeated.",
    heading=Heading.CHECKS,
    metavar="GLOB",
    parse=str,
    without_workers="works",
    is_harmless=True,
    on_baselines="must agree",
)
MARKER_ARGUMENT = "leaks"


def _is_switched_on(config: "pytest.Config") -> bool:
    typed = getattr(config.option, LEAKS.key)
    if typed is not None:
        return bool(typed)
    with contextlib.suppress(ValueError):
        return parse_switch(LEAKS.configured(config))
    return False


def _say_if_unchecked(config: "pytest.Config", items: list["pytest.Item"]) -> Iterator[str]:
    marks = (mark for item in items for mark in item.iter_markers("rig"))
    if _is_switched_on(config) or any(mark.kwargs.get(MARKER_ARGUMENT) for mark in marks):
        yield "no leaks are checked, since tests run in-process"


FEATURE = Feature(
    options=[LEAKS, ALLOW_LEAK],
    # In every run, since a marker can ask for a check. They load the rest only if one does.
    parts=[Part("child.part:LeakChecker"), Part("controller.part:LeakJudge")],
    marker_arguments={MARKER_ARGUMENT: strict_switch},
    notes_without_workers=_say_if_unchecked,
)
