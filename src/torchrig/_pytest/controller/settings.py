"""Working out a run's settings from flags, configuration and the machine."""

import argparse
import contextlib
import os
from typing import Any

import pytest

from torchrig._probes import devices, machine
from torchrig._pytest.compat import private
from torchrig._pytest.compat.xdist import jobs_asked_of_xdist
from torchrig._pytest.options import OPTIONS, Settings
from torchrig._records.files import output_file
from torchrig._schedule.resources import default_jobs


def read_given(config: pytest.Config, options: argparse.Namespace) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for option in OPTIONS:
        key = f"rig_{option.field}"
        source, value = f"--{option.name}", getattr(options, key, None)
        folder = config.invocation_params.dir
        if value is None:
            source, value = key, private.configured_value(config, key)
            folder = config.inipath.parent if config.inipath else folder
            if value in (None, ""):
                continue
        if option.metavar in ("FILE", "DIR"):
            value = os.path.join(folder, os.path.expanduser(str(value)))
        try:
            if option.repeats:
                values = value if isinstance(value, list) else [value]
                given[option.field] = tuple(map(option.parse, values))
            else:
                given[option.field] = option.parse(value)
        except (ValueError, OSError) as error:
            raise pytest.UsageError(f"{source}: {error}") from None
    if "shard" in given:
        # Or each machine would draw its own parameters, and order its sets in its own way.
        given.setdefault("seed", 0)
        for name, flag in (("lf", "--lf"), ("stepwise", "--sw"), ("stepwise_skip", "--sw-skip")):
            if getattr(options, name, False):
                raise pytest.UsageError(
                    f"--shard: it cannot go with {flag}, which picks other tests on each machine"
                )
    if junit := getattr(options, "xmlpath", None):
        try:
            output_file(os.path.expandvars(junit), ".xml")
        except (ValueError, OSError) as error:
            raise pytest.UsageError(f"--junitxml: {error}") from None
    return given


def resolve(options: argparse.Namespace, given: dict[str, Any], slots: int | None) -> Settings:
    """`slots` is the room on a cluster, which also decides each worker's threads."""
    given = dict(given)
    cores = machine.usable_cores()
    jobs = given.pop("jobs", 0)
    if getattr(options, "rig_jobs", None) is None:
        jobs = jobs_asked_of_xdist(options, otherwise=jobs)
    jobs = jobs or slots
    if not jobs:
        jobs = default_jobs(
            cores=cores,
            memory=machine.usable_memory(),
            cap=given.get("max_memory", 0),
            devices=len(devices.current.visible()),
        )
        with contextlib.suppress(AttributeError):
            jobs = min(jobs, options.maxprocesses or jobs)
    if any(getattr(options, f"stepwise{form}", False) for form in ("", "_skip", "_reset")):
        jobs = 1  # It resumes from a position in the order.
    threads = max(1, cores // jobs)
    return Settings(
        jobs=jobs,
        threads=0 if slots or threads == os.cpu_count() else threads,
        timeout_is_ours="timeout" in given,
        **given,
    )
