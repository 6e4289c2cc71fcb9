"""Keeping coverage through crashes and across machines, whenever some plugin measures it."""

from torchrig._pytest.registry import Feature, Part

SHIPMENT = "coverage"
FEATURE = Feature(parts=[Part("child:CoverageSaver"), Part("controller:CoverageGatherer")])
