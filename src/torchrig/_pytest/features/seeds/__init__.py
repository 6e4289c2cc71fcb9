"""`--seeds`: running each test that draws random numbers under many seeds."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchrig._pytest.option_parsers import whole_number
from torchrig._pytest.options import Heading, Need, Option
from torchrig._pytest.registry import Feature, Part

if TYPE_CHECKING:
    from torchrig._records.run import RunRecord

_MOST_SEEDS = 10_000
SEEDS = Option(
    "seeds",
    0,
    help="Run each test that draws random numbers under N seeds, and name the seeds that fail.",
    heading=Heading.FLAKY,
    metavar="N",
    parse=whole_number(1, _MOST_SEEDS),
    in_commands=False,
    needs=(Need.COMPARED_FAILURES,),
)
RESEED = Option(
    "reseed",
    False,
    help="Also vary the seeds that tests set for themselves, as with torch.manual_seed(0).",
    heading=Heading.FLAKY,
    is_harmless=True,
    on_baselines="must agree",
)


def _as_many_as_before(record: "RunRecord") -> Iterator[str]:
    counts = [test.seeds.run for test in record.tests if test.seeds]
    if counts:
        yield f"{SEEDS.flag}={max(counts)}"


FEATURE = Feature(
    options=[SEEDS, RESEED],
    parts=[
        Part("child:DrawReporter", when=[SEEDS, RESEED]),
        Part("controller:ManySeeds", when=[SEEDS]),
    ],
    replay_arguments=_as_many_as_before,
)
