"""Starting the collector, and only then pytest in the controller, so that both load it at once."""

import contextlib

from torchrig._process.warm import current
from torchrig._pytest.controller.launcher import Launcher


def run_with_a_head_start(arguments: list[str], seed: int | None = None) -> int:
    for run in current.runs:
        seed = run.first_seed(seed)
    launcher = Launcher(arguments, [], seed, as_copy=bool(current.runs))
    with contextlib.closing(launcher):
        from torchrig._pytest import plugin  # noqa: F401 (before pytest would rewrite it)
        from torchrig._pytest.controller.main import run_controller

        return run_controller(arguments, launcher)
