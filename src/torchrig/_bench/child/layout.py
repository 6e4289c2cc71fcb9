"""Making the memory layouts of the two sides alike in what they share, and random in the rest.

Where a process's libraries and objects happen to lie changes the speed of small operators by up
to 5%, and every fork inherits that luck. So both sides fork from one ancestor that has imported
torch, where they can, and each descendant shifts its heap at random.
"""

import contextlib
import os
import random
from collections.abc import Callable, Mapping

from torchrig._probes.imports import before_import
from torchrig._process.fork.preload import environment, rare_collections
from torchrig._process.link import Link

_ballast: list[object] = []


def shift_heap() -> None:
    draw = random.Random(os.urandom(8))
    for size in range(16, 1024, 16):  # Each size has a pool of its own.
        _ballast.extend(bytes(size) for _ in range(draw.randrange(8)))
    _ballast.append(bytes(draw.randrange(1024, 65536)))


def scout(load: Callable[[], object], link: Link) -> None:
    """Load a file as far as its `import torch`, and send the variables that torch would read."""

    def report() -> None:
        link.send(dict(os.environ))
        os._exit(0)

    before_import("torch", report)
    load()
    link.send(None)


def import_torch(variables: Mapping[str, str]) -> None:
    # A host will meet the same fault, and name the line.
    with environment(variables), rare_collections(), contextlib.suppress(Exception):
        import torch  # noqa: F401
