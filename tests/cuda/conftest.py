import sys

import pytest
from on_cuda import is_standin

from torchrig._probes import devices


@pytest.fixture
def project(project, request, tmp_path):
    """It sees as many devices as the `cuda` marker asks for. The stand-in's are its own."""
    wanted = request.node.get_closest_marker("cuda").kwargs
    count, visible = wanted.get("devices", 1), devices.current.visible()
    if is_standin():
        project.env |= {"STANDIN_DEVICES": str(count), "STANDIN_LEDGER": str(tmp_path / "ledger")}
    elif wanted.get("standin"):
        pytest.skip("needs the stand-in, which scripts/check-cuda provides")
    elif len(visible) < count:
        pytest.skip(f"needs {count} CUDA devices, which scripts/check-cuda stands in for")
    else:
        project.env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[:count])
    return project


@pytest.fixture
def other_job(project):
    """Start a process that is no part of the run, and that holds a share of the first device."""
    started = []

    def start(share):
        code = (
            f"import helpers, on_cuda; x = on_cuda.take({share}); print(flush=True); helpers.hang()"
        )
        started.append(process := project.start(sys.executable, "-W", "ignore", "-c", code))
        assert process.stdout.readline() == b"\n"

    yield start
    for process in started:
        process.kill()
        process.communicate()
