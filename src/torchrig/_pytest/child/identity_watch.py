"""Noticing the project ask which worker it is in, before any worker exists.

A port or a device picked from that answer would be the same in every fork.
"""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchrig import _patches
from torchrig._probes.installed import is_installed
from torchrig._pytest.messages import WORKER_VARIABLE


class IdentityWatch:
    """Calls back when the project reads a worker's id, from the environment or from pytest."""

    def __init__(self, on_read: Callable[[], object]) -> None:
        self._on_read: Callable[[], object] | None = on_read
        self._plain: Any = type(os.environ)
        plain, watch = self._plain, self

        class Environment(plain):  # type: ignore[misc,valid-type]
            """`os.environ`, watched."""

            def __getitem__(self, key: str) -> Any:
                if key == WORKER_VARIABLE:
                    watch._read()
                return super().__getitem__(key)

        _patches.ENVIRON.put(os.environ, __class__=Environment)

    def watched(self, workerinput: dict[str, Any], keys: frozenset[str]) -> dict[str, Any]:
        watch = self

        class WorkerInput(dict[str, Any]):
            """`config.workerinput`, watched."""

            def __getitem__(self, key: str) -> Any:
                if key in keys:
                    watch._read()
                return super().__getitem__(key)

            def get(self, key: str, default: Any = None) -> Any:
                return self[key] if key in self else default  # noqa: SIM401

        return WorkerInput(workerinput)

    def stop(self) -> None:
        _patches.ENVIRON.put(os.environ, __class__=self._plain)
        self._on_read = None

    def _read(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        go_betweens = (__name__, "os", "collections.abc", "_collections_abc", "xdist.plugin")
        while frame is not None and frame.f_globals.get("__name__") in go_betweens:
            if frame.f_code.co_name in ("copy", "__iter__"):
                return  # It wants the whole environment, not this variable.
            frame = frame.f_back
        if frame is None or self._on_read is None:
            return
        module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        in_library = is_installed(file) or module.startswith("torchrig.")
        if module.endswith("conftest") or not in_library:
            self._on_read()
