"""Try `torchrig test examples/order -j1 --json run.json`, then `torchrig replay run.json`."""

from registry import EVENTS


def test_names_are_text():
    assert all(isinstance(name, str) for name in EVENTS)


def test_registers():
    EVENTS.append("custom")  # And never removes it.
    assert "custom" in EVENTS
