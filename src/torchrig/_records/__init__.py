"""Outcomes, units and the versioned file formats."""
