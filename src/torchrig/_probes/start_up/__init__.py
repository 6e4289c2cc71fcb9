"""Having the interpreters that this process starts run `sitecustomize.py`."""

import os


def reach_children() -> None:
    earlier = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([os.path.dirname(__file__), *earlier])
