import shutil

import pytest
from projects import ROOT


@pytest.fixture
def kernels(project):
    """Give the project the corpus's C library, as `native`, already built."""
    for name in ("kernels.c", "native.py"):
        shutil.copy(ROOT / "tests/corpus/kernels" / name, project.path)
    project.run("cc", "-g", "-O0", "-shared", "-fPIC", "-o", "kernels.so", "kernels.c")
    return project
