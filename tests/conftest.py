import os
import tempfile

import pytest
import systems
from on_cuda import is_standin
from projects import Project
from tiers import pytest_addoption, pytest_collection_modifyitems, pytest_configure  # noqa: F401
from warm_projects import WarmProject

from torchrig._probes import devices


@pytest.fixture
def project(tmp_path):
    """An empty pytest project, in which commands run as real processes."""
    # Not below tmp_path: a DataLoader hangs if its socket's path passes 107 bytes.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=systems.IS_WINDOWS) as temporary:
        made = Project(tmp_path, temporary)
        yield made
        assert made.survivors() == [], "processes outlived the run"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if reason := systems.why_skipped(item):
        pytest.skip(reason)
    if item.get_closest_marker("torchscript"):
        torch = pytest.importorskip("torch")
        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript")
    is_barred = is_standin() and "STANDIN_REHEARSAL" not in os.environ
    if item.get_closest_marker("gpu") and (is_barred or not devices.current.visible()):
        pytest.skip("needs a real CUDA device")


@pytest.fixture
def warm(project):
    made = WarmProject(project)
    yield made
    assert made.command("stop").status == 0
