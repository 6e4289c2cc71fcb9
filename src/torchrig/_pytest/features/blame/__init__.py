"""`--blame`: finding the earlier test, or the import, that makes a test fail."""

from torchrig._pytest.options import Need, Option
from torchrig._pytest.registry import Feature, Part

BLAME = Option(
    "blame",
    False,
    help="Find the earlier test that makes a test fail.",
    changes_outcomes=False,
    in_commands=False,
    needs=(Need.INQUIRIES,),
)
FEATURE = Feature(
    options=[BLAME],
    parts=[Part("controller:Blaming", when=[BLAME])],
    replay_arguments=lambda record: [BLAME.flag],
)
