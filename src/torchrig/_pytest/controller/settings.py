"""Working out a run's settings from flags, configuration and the machine."""

import argparse
import os
import platform
import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pytest

import torchrig
from torchrig._probes import devices, machine
from torchrig._pytest.compat import private
from torchrig._pytest.compat.xdist import jobs_asked_of_xdist
from torchrig._pytest.options import ISOLATIONS, OPTIONS, REPLAY, WATCHER, Option, Settings
from torchrig._records import credentials
from torchrig._records.files import keep_apart, output_file, printable
from torchrig._records.run import RunRecord
from torchrig._records.shards import Shard
from torchrig._records.status import WRONG_USAGE
from torchrig._report import outputs
from torchrig._schedule.resources import default_jobs, most_jobs_on_devices

_NOT_IN_A_REPEAT = (
    *("json", "html", "traces", "shard", "timings", "ray", "watch", "plan", "retries"),
    *("against", "against-python", "bisect", "changed", "store"),
)
"""To repeat a failure, these count only if they are typed, and not from the configuration."""
_NEVER_IN_A_REPEAT = ("watch", "changed", "shard", "plan", "ray")
_NEVER_TOGETHER = (
    *((name, "ray") for name in ("ranks", "against", "against-python", "changed", "build")),
    ("against", "against-python"),
    *(("after", name) for name in _NEVER_IN_A_REPEAT),
)
_NEVER_A_SWITCH = ("FILE", "DIR", "ADDRESS", "REF", "PATH", "COMMAND")
_OWN_SECTION = re.compile(rb"^[ \t]*\[(tool[.:])?torchrig[].]", re.MULTILINE)


def new_record(config: pytest.Config, given: Mapping[str, Any]) -> RunRecord:
    shard = given.get("shard")
    return RunRecord(
        torchrig=torchrig.__version__,
        python=platform.python_version(),
        arguments=list(map(printable, credentials.masked(map(str, config.invocation_params.args)))),
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        exit_status=WRONG_USAGE,  # Until the session begins.
        seed=given.get("seed", 0),
        jobs=given.get("jobs", 0),
        isolate=given.get("isolate", ISOLATIONS[0]),
        shard=shard and Shard(shard.index, shard.count),
    )


def _values(
    config: pytest.Config, options: argparse.Namespace
) -> Iterator[tuple[Option, str, Any]]:
    """Yield each option that is set, with the name that it was set under and its value."""
    is_replay = config.pluginmanager.has_plugin(REPLAY)
    is_repeat = is_replay or bool(getattr(options, "rig_after", None))
    typed = {str(word).partition("=")[0] for word in config.invocation_params.args}
    for option in OPTIONS:
        key = f"rig_{option.field}"
        source, value = f"--{option.name}", getattr(options, key, None)
        folder = config.invocation_params.dir
        if value is None:
            source, value = key, private.configured_value(config, key)
            folder = config.inipath.parent if config.inipath else folder
            if value in (None, ""):
                continue
            if option.metavar in _NEVER_A_SWITCH and str(value).lower() == "false":
                continue
            if option.metavar in _NEVER_A_SWITCH and str(value).lower() == "true":
                raise pytest.UsageError(
                    f"{key}: give the {option.metavar.lower()}, and not {value}"
                )
        if option.metavar in ("FILE", "DIR"):
            value = os.path.join(folder, os.path.expanduser(str(value)))
        elif option.metavar == "COMMAND":
            value = value, folder.resolve()
        if is_repeat and option.name in _NOT_IN_A_REPEAT and f"--rig-{option.name}" not in typed:
            continue
        if not (is_replay and option.name == "after"):
            yield option, source, value


def _refuse_own_section(config: pytest.Config) -> None:
    for path in filter(None, {config.inipath, config.rootpath / "pyproject.toml"}):
        if path.is_file() and (found := _OWN_SECTION.search(path.read_bytes())):
            raise pytest.UsageError(
                f"{path}: {found[0].decode().strip()[:-1]}] is not read. Put its settings in "
                "pytest's section, each as rig_NAME, such as rig_timeout = 60"
            )


def read_given(config: pytest.Config, options: argparse.Namespace) -> dict[str, Any]:
    given: dict[str, Any] = {}
    errors, inputs, files = [], [config.inipath], dict[str, Path | None]()
    for option, source, value in _values(config, options):
        try:
            if option.repeats:
                values = value if isinstance(value, list) else [value]
                given[option.field] = tuple(map(option.parse, values))
            else:
                given[option.field] = option.parse(value)
        except (ValueError, OSError) as error:
            errors.append(f"{source}: {error}")
        if option.name in ("timings", "after"):
            inputs.append(Path(value))
    if (replay := config.pluginmanager.get_plugin(REPLAY)) is not None:
        inputs.append(replay.path)
    if junit := getattr(options, "xmlpath", None):
        try:
            files["junitxml"] = output_file(os.path.expandvars(junit), ".xml")
        except (ValueError, OSError) as error:
            errors.append(f"--junitxml: {error}")
    files |= {name: given.get(name) for name in ("json", "html", "debug_log", "traces", "store")}
    files["log_file"] = Path(log) if (log := getattr(options, "log_file", None)) else None
    try:
        keep_apart(inputs, {f"--{k.replace('_', '-')}": v for k, v in files.items()})
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    outputs.outdate(new_record(config, given), files)
    if errors:
        raise pytest.UsageError(errors[0])
    _refuse_own_section(config)
    if "ray" in given and config.pluginmanager.has_plugin(WATCHER):
        given.pop("changed", None)  # The watch has added it.
    for pair in _NEVER_TOGETHER:
        if all(given.get(name.replace("-", "_")) for name in pair):
            raise pytest.UsageError("--{} and --{} cannot be used together".format(*pair))
    for name in _NEVER_IN_A_REPEAT if replay is not None else ():
        if given.get(name):
            raise pytest.UsageError(f"torchrig replay and --{name} cannot be used together")
    if given.get("bisect") and "against" not in given:
        raise pytest.UsageError("--bisect needs a commit that was good; add --against REF")
    if "shard" in given:
        # Or each machine would draw its own parameters, and order its sets in its own way.
        given.setdefault("seed", 0)
        for name, flag in (("lf", "--lf"), ("stepwise", "--sw"), ("stepwise_skip", "--sw-skip")):
            if getattr(options, name, False):
                raise pytest.UsageError(
                    f"--shard: it cannot go with {flag}, which picks other tests on each machine"
                )
    return given


def threads_for(jobs: int) -> int:
    threads = max(1, machine.usable_cores() // jobs)
    return 0 if threads == os.cpu_count() else threads


def resolve(
    options: argparse.Namespace, given: dict[str, Any], slots: int | None, hooked: int | None = None
) -> Settings:
    """`slots` is the room on a cluster, which also decides each worker's threads.

    `hooked` is the number of jobs that a conftest has chosen.
    """
    given = dict(given)
    cores = machine.usable_cores()
    jobs = given.pop("jobs", 0)
    if getattr(options, "rig_jobs", None) is None:
        jobs = jobs_asked_of_xdist(options, otherwise=jobs)
    jobs, most = hooked or jobs or slots, 0
    if ranks := given.get("ranks", 0):  # A suite for torchrun has never run beside itself.
        jobs = max(1, (jobs or 0) // ranks)
    if not jobs:
        limits = {
            "cores": cores,
            "memory": machine.usable_memory(),
            "cap": given.get("max_memory", 0),
        }
        jobs = default_jobs(**limits, devices=len(devices.current.visible()))
        most = most_jobs_on_devices(**limits)
        if asked := getattr(options, "maxprocesses", None):
            jobs, most = min(jobs, asked), min(most, asked)
    if any(getattr(options, f"stepwise{form}", False) for form in ("", "_skip", "_reset")):
        jobs, most = 1, 0  # It resumes from a position in the order.
    return Settings(
        jobs=jobs,
        threads=0 if slots else threads_for(jobs * (ranks or 1)),
        most_jobs=most,
        timeout_is_ours="timeout" in given,
        **given,
    )
