from registry import EVENTS


def test_starts_empty():
    assert not EVENTS
