"""Python imports this as it starts. It then gives way to the user's own, if there is one."""

import contextlib
import importlib
import os
import sys


def _record_inputs() -> None:
    """Start to record, and unload any standard module that the program has its own version of.

    The script's folder joins the import path only later, and would come before the library.
    """
    own_names = set()
    with contextlib.suppress(OSError):
        folder = os.path.dirname(sys.argv[0]) or os.curdir
        for file in os.listdir(folder):
            name = file.removesuffix(".py")
            is_a_module = name != file or os.path.exists(f"{folder}/{file}/__init__.py")
            if name in sys.stdlib_module_names and is_a_module:
                own_names.add(name)
    before = set(sys.modules)
    importlib.import_module("torchrig._pytest.features.changed.probes.children").record_here()
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] in own_names:
            del sys.modules[name]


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
            _record_inputs()
