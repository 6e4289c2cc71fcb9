"""Hearing of forks, on the systems that have them."""

import os
from collections.abc import Callable


def register(**handlers: Callable[[], object]) -> None:
    """Take what `os.register_at_fork` takes."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)
