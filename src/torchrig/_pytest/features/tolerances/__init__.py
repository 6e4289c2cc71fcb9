"""`--tolerances`: saying how much of its tolerance each numeric assertion used."""

from torchrig._pytest.options import Heading, Option
from torchrig._pytest.registry import Feature, Part

TOLERANCES = Option(
    "tolerances",
    False,
    help="Say how close each numeric assertion, such as assert_close, came to failing.",
    heading=Heading.FLAKY,
    is_harmless=True,
    on_baselines="dropped",
)
FEATURE = Feature(
    options=[TOLERANCES],
    parts=[
        Part("child:ToleranceWatch", when=[TOLERANCES]),
        Part("controller:ToleranceSummary", when=[TOLERANCES]),
    ],
)
