"""What `--build` and `--against` do before any conftest is imported."""

import sys
from typing import Any

import pytest

from torchrig._baseline.building import in_place
from torchrig._baseline.building.command import Builder, BuildError
from torchrig._baseline.versions import RefusedError
from torchrig._process.git import GitError
from torchrig._pytest.controller.machines import Local
from torchrig._pytest.controller.reruns.baselines import Baselines
from torchrig._pytest.options import WATCHER, Settings
from torchrig._report.text import harmless


def _builder(config: pytest.Config, settings: Settings, machines: Local) -> Builder | None:
    newlines = iter([1])  # The first line would follow the tests' dots.

    def say(text: str) -> None:
        line = f"torchrig: {harmless(text)}"
        if (reporter := config.pluginmanager.get_plugin("terminalreporter")) is not None:
            reporter.write_line("\n" * next(newlines, 0) + line)
            reporter.flush()
            return
        if (watch := config.pluginmanager.get_plugin(WATCHER)) is not None:
            watch.on_build()
        print(line, file=sys.stderr, flush=True)

    if settings.build is None:
        return None
    return Builder(*settings.build, say, check_interrupt=lambda: machines.hub.wait(0))


def prepare(config: pytest.Config, settings: Settings, machines: Local) -> Baselines | None:
    """Refuse a bad ref or environment, build the working tree, and give it caches of its own."""
    builder, baselines = _builder(config, settings, machines), None
    try:
        if settings.against is not None or settings.against_python is not None:
            baselines = Baselines(config, settings, machines, builder)
        if baselines is not None and baselines.checkouts is not None:
            has_built = baselines.checkouts.has_built
            machines.launcher.add_variables(baselines.checkouts.todays_caches)
        else:
            has_built = builder is not None and in_place.build_alone(builder.folder, builder)
    except (BuildError, GitError, RefusedError) as error:
        flag = "--against: " * isinstance(error, GitError)
        flag += "--build: " * isinstance(error, BuildError)
        raise pytest.UsageError(harmless(f"{flag}{error}")) from None
    if has_built:  # The collector has loaded the plugins, and the project may be one.
        watch: Any = config.pluginmanager.get_plugin(WATCHER)
        if watch is not None:
            watch.on_built()
        machines.launcher.start_again()
    return baselines
