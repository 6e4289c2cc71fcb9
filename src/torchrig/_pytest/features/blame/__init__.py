"""`--blame`: finding the earlier test, or the import, that makes a test fail."""

from torchrig._pytest.options import Heading, Need, Option
from torchrig._pytest.registry import Feature, Part

BLAME = Option(
    "blame",
    False,
    help="For each failure, look for an earlier test that causes it.",
    heading=Heading.FLAKY,
    changes_outcomes=False,
    in_commands=False,
    needs=(Need.INQUIRIES,),
)
FEATURE = Feature(
    options=[BLAME],
    parts=[Part("controller:Blaming", when=[BLAME])],
    replay_arguments=lambda record: [BLAME.flag],
)
