"""Noticing the project ask which worker it is in, or which devices it has.

A port picked at collection would be the same in every fork, and a device picked by its index
would be another one in a lane that has its own order.
"""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchrig import _patches
from torchrig._probes import devices
from torchrig._probes.installed import is_installed
from torchrig._pytest.messages import WORKER_VARIABLE


class IdentityWatch:
    """Calls back when the project reads a worker's id, or the variable that lists devices."""

    def __init__(self, on_id: Callable[[], object], on_devices: Callable[[], object]) -> None:
        self._on_id = on_id
        self._is_on = True
        self._copying: tuple[object, int] | None = None
        callbacks = {WORKER_VARIABLE: on_id, **dict.fromkeys(devices.current.variables, on_devices)}
        self._plain: Any = type(os.environ)
        plain = self._plain
        watch = self

        class Environment(plain):  # type: ignore[misc,valid-type]
            """`os.environ`, watched."""

            def __getitem__(self, key: str) -> Any:
                if key in callbacks:
                    watch._read(callbacks[key])
                return super().__getitem__(key)

            def keys(self) -> Any:
                caller = sys._getframe(1)  # `dict(os.environ)` reads each at this same step.
                watch._copying = caller.f_code, caller.f_lasti
                return super().keys()

        _patches.ENVIRON.put(os.environ, __class__=Environment)

    def watched(self, workerinput: dict[str, Any], keys: frozenset[str]) -> dict[str, Any]:
        watch = self

        class WorkerInput(dict[str, Any]):
            """`config.workerinput`, watched."""

            def __getitem__(self, key: str) -> Any:
                if key in keys or key == "workerid":
                    watch._read(watch._on_id)
                return super().__getitem__(key)

            def get(self, key: str, default: Any = None) -> Any:
                return self[key] if key in self else default  # noqa: SIM401

        return WorkerInput(workerinput)

    def stop(self) -> None:
        _patches.ENVIRON.put(os.environ, __class__=self._plain)
        self._is_on = False

    def _read(self, callback: Callable[[], object]) -> None:
        frame: FrameType | None = sys._getframe(1)
        go_betweens = (__name__, "os", "collections.abc", "_collections_abc", "xdist.plugin")
        while frame is not None and frame.f_globals.get("__name__") in go_betweens:
            if frame.f_code.co_name in ("copy", "__iter__"):
                return  # It wants the whole environment, not this variable.
            frame = frame.f_back
        if frame is None or not self._is_on or self._copying == (frame.f_code, frame.f_lasti):
            return
        module = frame.f_globals.get("__name__", "")
        file = frame.f_code.co_filename
        in_library = is_installed(file) or module.startswith("torchrig.")
        if module.endswith("conftest") or not in_library:
            callback()
