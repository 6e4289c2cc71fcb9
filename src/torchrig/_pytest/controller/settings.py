"""Working out a run's settings from flags, configuration and the machine."""

import argparse
import os
import platform
import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import pytest

import torchrig
from torchrig._probes import devices, machine
from torchrig._pytest import registry
from torchrig._pytest.compat.xdist import jobs_asked_of_xdist
from torchrig._pytest.core_options import ISOLATIONS
from torchrig._pytest.options import Option, typed_flags
from torchrig._pytest.plugin_names import REPLAY, WATCHER
from torchrig._pytest.settings import Settings
from torchrig._records import credentials
from torchrig._records.files import keep_apart, output_file, printable
from torchrig._records.run import RunRecord
from torchrig._records.shards import Shard
from torchrig._records.status import WRONG_USAGE
from torchrig._report import outputs
from torchrig._schedule.resources import default_jobs, most_jobs_on_devices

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


class _Given(NamedTuple):
    """An option that is set, before its value is parsed."""

    option: Option[Any]
    source: str
    """The name that it was set under."""
    value: Any


def _configured(config: pytest.Config, option: Option[Any]) -> object:
    """Return an option's value in the configuration file, or None if that leaves it off."""
    value = option.configured(config)
    if value == "":
        return None
    if option.metavar in _NEVER_A_SWITCH:
        if str(value).lower() == "false":
            return None
        if str(value).lower() == "true":
            wanted = option.metavar.lower()
            raise pytest.UsageError(f"{option.key}: give the {wanted}, and not {value}")
    return value


def _given(config: pytest.Config, options: argparse.Namespace) -> Iterator[_Given]:
    """Yield each option that is set and counts, with any path made absolute."""
    is_replay = config.pluginmanager.has_plugin(REPLAY)
    is_repeat = is_replay or bool(getattr(options, "rig_after", None))
    typed = typed_flags(config.invocation_params.args)
    for option in registry.all_options():
        source = f"--{option.name}"
        value = getattr(options, option.key, None)
        folder = config.invocation_params.dir
        if value is None:
            source = option.key
            value = _configured(config, option)
            if config.inipath:
                folder = config.inipath.parent
        if value is None:
            continue
        if is_repeat and option.in_repeats != "always" and option.flag not in typed:
            continue
        if is_replay and option.name == "after":
            continue
        if option.metavar in ("FILE", "DIR"):
            value = os.path.join(folder, os.path.expanduser(str(value)))
        elif option.metavar == "COMMAND":
            value = value, folder.resolve()
        yield _Given(option, source, value)


def _parsed(option: Option[Any], value: object) -> object:
    if not option.repeats:
        return option.parse(value)
    values = value if isinstance(value, list) else [value]
    return tuple(map(option.parse, values))


def _refuse_own_section(config: pytest.Config) -> None:
    for path in filter(None, {config.inipath, config.rootpath / "pyproject.toml"}):
        if path.is_file() and (found := _OWN_SECTION.search(path.read_bytes())):
            raise pytest.UsageError(
                f"{path}: {found[0].decode().strip()[:-1]}] is not read. Put its settings in "
                "pytest's section, each as rig_NAME, such as rig_timeout = 60"
            )


def _refuse_pairs(config: pytest.Config, given: Mapping[str, Any]) -> None:
    """Refuse the options that cannot go together, and those that lack another."""
    if "ray" in given and config.pluginmanager.has_plugin(WATCHER):
        raise pytest.UsageError("--watch and --ray cannot be used together")
    used = {option.name: option for option in registry.all_options() if given.get(option.field)}
    for name, option in used.items():
        for other in option.conflicts:
            if other in used:
                raise pytest.UsageError(f"--{name} and --{other} cannot be used together")
    for name, option in used.items():
        if option.in_repeats == "refused" and "after" in used:
            raise pytest.UsageError(f"--after and --{name} cannot be used together")
        if option.in_repeats == "refused" and config.pluginmanager.has_plugin(REPLAY):
            raise pytest.UsageError(f"torchrig replay and --{name} cannot be used together")
        if option.requires is not None:
            required, message = option.requires
            if required not in used:
                raise pytest.UsageError(message)


def _refuse_with_shards(options: argparse.Namespace) -> None:
    for name, flag in (("lf", "--lf"), ("stepwise", "--sw"), ("stepwise_skip", "--sw-skip")):
        if getattr(options, name, False):
            raise pytest.UsageError(
                f"--shard: it cannot go with {flag}, which picks other tests on each machine"
            )


def _keep_inputs_and_outputs_apart(
    config: pytest.Config, inputs: list[Path | None], files: Mapping[str, Path | None]
) -> None:
    replay = config.pluginmanager.get_plugin(REPLAY)
    inputs = [config.inipath, *inputs]
    if replay is not None:
        inputs.append(replay.path)
    by_flag = {f"--{name.replace('_', '-')}": path for name, path in files.items()}
    try:
        keep_apart(inputs, by_flag)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def read_given(config: pytest.Config, options: argparse.Namespace) -> dict[str, Any]:
    """Return the value of each option that is set, by its field, or refuse a wrong one.

    An earlier run's reports are outdated first, so that a refused run leaves no green one behind.
    """
    given: dict[str, Any] = {}
    errors = []
    inputs: list[Path | None] = []
    for option, source, value in _given(config, options):
        try:
            given[option.field] = _parsed(option, value)
        except (ValueError, OSError) as error:
            errors.append(f"{source}: {error}")
        if option.path == "input":
            inputs.append(Path(value))
    files: dict[str, Path | None] = {}
    junit = getattr(options, "xmlpath", None)
    if junit:
        try:
            files["junitxml"] = output_file(os.path.expandvars(junit), ".xml")
        except (ValueError, OSError) as error:
            errors.append(f"--junitxml: {error}")
    for option in registry.all_options():
        if option.path == "output":
            files[option.field] = given.get(option.field)
    log = getattr(options, "log_file", None)
    if log:
        files["log_file"] = Path(log)
    _keep_inputs_and_outputs_apart(config, inputs, files)
    outputs.outdate(new_record(config, given), files)
    if errors:
        raise pytest.UsageError(errors[0])
    _refuse_own_section(config)
    _refuse_pairs(config, given)
    if "shard" in given:
        _refuse_with_shards(options)
        # Or each machine would draw its own parameters, and order its sets in its own way.
        given.setdefault("seed", 0)
    return given


def threads_for(jobs: int) -> int:
    threads = max(1, machine.usable_cores() // jobs)
    return 0 if threads == os.cpu_count() else threads


def _default_jobs(options: argparse.Namespace, max_memory: int) -> tuple[int, int]:
    """Return the number of jobs for this machine, and the most that GPUs may raise it to."""
    limits = {"cores": machine.usable_cores(), "memory": machine.usable_memory(), "cap": max_memory}
    jobs = default_jobs(**limits, devices=len(devices.current.visible()))
    most = most_jobs_on_devices(**limits)
    asked = getattr(options, "maxprocesses", None)
    if asked:
        return min(jobs, asked), min(most, asked)
    return jobs, most


def resolve(
    options: argparse.Namespace, given: dict[str, Any], slots: int | None, hooked: int | None = None
) -> Settings:
    """Return the settings, with the numbers of jobs and threads worked out.

    `slots` is the room on a cluster, and `hooked` the number of jobs that a conftest has chosen.
    """
    asked = given.get("jobs", 0)
    if getattr(options, "rig_jobs", None) is None:
        asked = jobs_asked_of_xdist(options, otherwise=asked)
    jobs = hooked or asked or slots or 0
    most = 0
    ranks = given.get("ranks", 0)
    if ranks:  # A suite for torchrun has never run beside itself.
        jobs = max(1, jobs // ranks)
    if not jobs:
        jobs, most = _default_jobs(options, given.get("max_memory", 0))
    if any(getattr(options, f"stepwise{form}", False) for form in ("", "_skip", "_reset")):
        jobs = 1  # It resumes from a position in the order.
        most = 0
    settings = Settings(
        threads=0 if slots else threads_for(jobs * (ranks or 1)),
        most_jobs=most,
        timeout_is_ours="timeout" in given,
    )
    return settings.with_values({**given, "jobs": jobs})
