"""What holds for a whole run: its options, its configuration, its packages and its machine."""

import contextlib
import itertools
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import pytest

import torchrig
from torchrig._probes.devices import nvml
from torchrig._probes.installed import is_installed
from torchrig._pytest.compat import private

# These can change no test's outcome.
_SWITCHES = re.compile(
    r"-[qvxl]+|-r\w+|-j\d+|-n\w+|-ptorchrig|--(rig|quiet|verbose|exitfirst|no-header|showlocals|ff|nf"
    r"|failed-first|new-first|cov|cov-branch|cov-append|no-cov|collect-only|co|full-trace|disable-warnings"
    r"|continue-on-collection-errors|(rig-no-|no-rig-|rig-)(changed|watch|leaks|blame|bisect|plan))"
)
_WITH_A_VALUE = re.compile(
    r"-n|-r|--(tb|color|maxfail|durations(-min)?|junit-?xml|cov|cov-(report|fail-under)|basetemp|dist"
    r"|rig-(jobs|json|html|debug-log|timings|store|shard|retries|hungriest|start|build"
    r"|against(-python)?))"
)
_CHOOSE_TESTS = ("-k", "-m", "--deselect", "--ignore", "--ignore-glob", "--rig-only")
_GO_BY_THE_LAST_RUN = (
    "--lf",
    "--last-failed",
    "--sw",
    "--stepwise",
    "--sw-skip",
    "--stepwise-skip",
)
_OF_NATIVE_CODE = re.compile(
    r"(PY)?TORCH(?!RIG)|CUDA_(?!VISIBLE|HOME|PATH)|CUBLAS|CUDNN|NCCL|NVIDIA_TF32|TRITON|MKL|ATEN|ONEDNN|DNNL"
    r"|PYTHON(HASHSEED|OPTIMIZE|WARNINGS|DEVMODE|UTF8)|PYTEST_(PLUGINS|DISABLE)|TZ$"
)


class Invocation:
    """The command's words, sorted by what they can do. No conftest is needed to read them."""

    def __init__(self, config: pytest.Config, configured: object) -> None:
        root, here = config.rootpath, config.invocation_params.dir
        added = configured if isinstance(configured, list) else shlex.split(str(configured))
        typed = [
            *added,
            *shlex.split(os.getenv("PYTEST_ADDOPTS", "")),
            *config.invocation_params.args,
        ]
        self.options: list[str] = []
        self.filters: list[str] = []
        self.paths = [os.path.relpath(here, root)]
        words, may_be_a_value = iter(map(str, typed)), False
        for word in words:
            flag, has_value, _ = word.partition("=")
            is_value, may_be_a_value = may_be_a_value, False
            if _SWITCHES.fullmatch(word):
                continue
            if _WITH_A_VALUE.fullmatch(flag):
                list(itertools.islice(words, not has_value))
            elif flag in _CHOOSE_TESTS or word[:2] in _CHOOSE_TESTS or flag in _GO_BY_THE_LAST_RUN:
                self.filters += [word, *itertools.islice(words, word in _CHOOSE_TESTS)]
            elif word.startswith("-") or is_value:
                self.options.append(word.replace(str(root), ""))
                may_be_a_value = word.startswith("-") and not has_value and word[:2] != "-s"
                may_be_a_value &= word.startswith("--") or len(word) == len("-p")
            else:
                self.paths.append(os.path.relpath(here / word, root))
        is_partial = any("::" in each or each.startswith("..") for each in self.paths)
        self.takes_whole_files = not is_partial and not {*self.filters} & {*_GO_BY_THE_LAST_RUN}


def _packages() -> Iterator[str]:
    for folder in filter(is_installed, map(str, sys.path)):
        for found in Path(folder).glob("*.*-info"):
            source = ""
            with contextlib.suppress(OSError):
                source = (found / "direct_url.json").read_text()
            if '"editable": true' in source:  # Its code is followed as the project's.
                yield from (each.read_text() for each in found.glob("entry_points.txt"))
                continue
            yield found.name
            if source:  # It may be built again under the same version.
                lines = (found / "RECORD").read_text().splitlines()
                yield from (
                    line
                    for line in lines
                    if not line.startswith(("..", found.name)) and ".pyc" not in line
                )


def of_run(
    config: pytest.Config, variables: Mapping[str, str]
) -> tuple[dict[str, object], Invocation]:
    """Each fact is under the words that tell of its change."""
    configuration = private.configuration(config)
    invocation = Invocation(config, configuration.pop("addopts", ""))
    gpus = nvml.names()[: 0 if variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else None]
    return {
        "the options": invocation.options,
        "pytest's configuration": sorted(configuration.items()),
        "Python": (sys.implementation.name, sys.version_info[:3], sys.platform, platform.machine()),
        "the installed packages": (torchrig.__version__, sorted(set(_packages()))),
        "the devices": (gpus, variables.get("CUDA_VISIBLE_DEVICES", "").count(",")),
        "torch's or Python's variables": sorted(
            each for each in variables.items() if _OF_NATIVE_CODE.match(each[0])
        ),
    }, invocation
