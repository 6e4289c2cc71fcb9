"""`--traces`: writing a trace of each test's call."""

from pathlib import Path

from torchrig._pytest.options import Heading, Option
from torchrig._pytest.registry import Feature, Part
from torchrig._records.files import output_folder

TRACES: Option[Path | None] = Option(
    "traces",
    None,
    help="Write a trace of each test's operators and memory to this folder, for `torchrig show` "
    "or Perfetto.",
    heading=Heading.OUTPUT,
    metavar="DIR",
    parse=output_folder,
    in_commands=False,
    in_repeats="if typed",
    on_baselines="dropped",
    path="output",
)
FEATURE = Feature(
    options=[TRACES],
    parts=[
        Part("child:Tracer", when=[TRACES]),
        Part("controller:TraceFiles", when=[TRACES]),
    ],
)
