"""Python imports this as it starts. It then gives way to the user's own, if there is one."""

import contextlib
import importlib
import os
import sys

if __name__ == "sitecustomize":
    _here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != _here]
    with contextlib.suppress(ModuleNotFoundError):  # It is another environment's Python.
        if "TORCHRIG_CODE_PATHS" in os.environ:
            importlib.import_module("torchrig._baseline.imports").install_in_child()
    _ours = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _ours)
    with contextlib.suppress(ModuleNotFoundError):
        if "TORCHRIG_INPUTS_LOG" in os.environ:
            importlib.import_module(
                "torchrig._pytest.features.changed.probes.children"
            ).record_here()
