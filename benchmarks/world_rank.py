"""A pytest plugin. torch-harmonics reads its rank under this name, which its own script sets."""

import os

os.environ["WORLD_RANK"] = os.environ.get("RANK", "0")
