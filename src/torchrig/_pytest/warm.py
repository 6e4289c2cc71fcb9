"""`--warm` in pytest: handing a run over, and its first steps in the server's fork."""

import os
from collections.abc import Mapping
from typing import Any

import pytest

from torchrig._process.warm import client, current
from torchrig._pytest.plugin_names import HEAD_START

_ALWAYS_COLD = {
    "ray": "its workers are on a cluster",
    "build": "--build may change what is installed",
}
_ENTRY = "torchrig._pytest.head_start:run_with_a_head_start"
_DEBUGGING = "--pdb and --trace run tests in your own process"


class HandedOver:
    """Stands in for the controller, once the server's fork has been that."""

    needs_no_conftest = True

    def __init__(self, status: int) -> None:
        self._status = status

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self) -> int:
        return self._status


def _is_asked_for(config: pytest.Config, given: Mapping[str, Any]) -> bool:
    is_typed = bool(getattr(config.known_args_namespace, "rig_warm", None))
    return bool(given.get("warm")) and (is_typed or "CI" not in os.environ)


def leave_for_a_debugger(config: pytest.Config) -> None:
    for run in current.runs:
        run.go_cold(_DEBUGGING)
    if getattr(config.known_args_namespace, "rig_warm", None) and not client.has_been_tried:
        client.say_why_cold(_DEBUGGING)


def hand_over(config: pytest.Config, given: Mapping[str, Any]) -> HandedOver | None:
    """Call this before any conftest is imported. With None, this process is the controller."""
    reason = next((why for name, why in _ALWAYS_COLD.items() if given.get(name)), None)
    for run in current.runs:
        if reason or given.get("watch"):
            run.go_cold(reason or "a watch has a server of its own")
        run.confirm_seed(given.get("seed"))
        return None
    if client.has_been_tried or given.get("watch") or not _is_asked_for(config, given):
        return None
    plugins = config.invocation_params.plugins or ()
    if any(not str(getattr(each, "__name__", "")).startswith("torchrig") for each in plugins):
        reason = "a program has called pytest with plugins of its own"
    if reason is not None:
        client.say_why_cold(reason)
        return None
    early = config.pluginmanager.get_plugin(HEAD_START)
    if early is not None:
        early.close()
        config.pluginmanager.unregister(early)
    arguments = list(map(str, config.invocation_params.args))
    status = client.hand_over(_ENTRY, arguments, given.get("seed"))
    return None if status is None else HandedOver(status)
