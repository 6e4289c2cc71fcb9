"""What holds for a whole run: its options, its configuration, its packages and its machine."""

import os
import platform
import sys
from collections.abc import Callable, Mapping

import torchrig
from torchrig._probes import devices
from torchrig._probes.devices import nvml
from torchrig._pytest.features.changed.controller.reading import tables, variables
from torchrig._pytest.features.changed.controller.reading.invocation import Invocation
from torchrig._pytest.features.changed.controller.reading.packages import Packages
from torchrig._pytest.features.changed.controller.reading.words import digest
from torchrig._pytest.features.changed.probes.packages import is_dependency
from torchrig._records import credentials
from torchrig._records.inputs import Input, Kind

CHOICE_OF_TESTS = Input(Kind.RUN, "the choice of tests")
"""A hook may skip tests by it, so it is an input of those that were skipped."""
_NO_INPUTS = ("addopts", "rig_changed_ignore")


def _of_options(options: list[str]) -> str:
    found = digest(ascii(options))
    return found if credentials.masked(options) == options else variables.keyed(found)


def of_run(
    invocation: Invocation,
    configuration: Mapping[str, object],
    packages: Packages,
    name_of: Callable[[str], str],
) -> dict[str, str]:
    """Return each fact's digest, under the words that tell of its change."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [] if visible in ("", "-1") else nvml.names() or devices.current.visible()
    python = sys.implementation.name, sys.version_info[:3], sys.platform, platform.machine()
    settings = {name: each for name, each in configuration.items() if name not in _NO_INPUTS}
    folders = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    own_folders = [
        each for each in folders if not (is_dependency(each) or each in packages.folders)
    ]
    return {
        "the options": _of_options(invocation.options),
        "pytest's configuration": tables.packed({k: digest(ascii(v)) for k, v in settings.items()}),
        "Python": digest(ascii(python)),
        "the installed packages": tables.packed(
            packages.records | {"torchrig": torchrig.__version__}
        ),
        "the devices": digest(ascii((gpus, (visible or "").count(",")))),
        "$PYTHONPATH": digest(ascii(list(map(name_of, own_folders)))),
    }
