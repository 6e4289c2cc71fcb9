"""Having the interpreters that this process starts run `sitecustomize.py`."""

import os
from collections.abc import Mapping


def reaching_children(env: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to these variables."""
    here = os.path.dirname(__file__)
    earlier = env.get("PYTHONPATH", "")
    if os.fspath(earlier).partition(os.pathsep)[0] == here:
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [here, os.fspath(earlier)]))}
