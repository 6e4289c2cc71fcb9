"""A warm server holds the CUDA build of torch, and never starts CUDA."""

import pytest
from warm_projects import why_cold

pytestmark = pytest.mark.cuda(devices=2)
ON_A_DEVICE = """
    import torch
    def test_it():
        note([torch.cuda.device_count(), torch.ones(3).cuda().device.type])
"""


def test_each_run_starts_cuda_for_itself_on_the_devices_that_it_names(project, warm):
    project.tests(ON_A_DEVICE)
    warm.warm_up()
    assert "torch" in warm.status()
    run = warm.run()
    assert (why_cold(run), project.notes()) == (None, [[2, "cuda"]]), run.output
    project.env["CUDA_VISIBLE_DEVICES"] = project.env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    run = warm.run()
    assert project.notes() == [[1, "cuda"]], run.output


def test_a_package_whose_import_starts_cuda_is_not_held(project, warm):
    warm.install("kernels.py", "import torch\nTABLE = torch.ones(3).cuda()")
    project.tests("import kernels\ndef test_it(): assert kernels.TABLE.cpu().sum() == 3")
    warm.warm_up()
    assert "does not hold kernels: it starts CUDA" in warm.status()
    warm.run().assert_passed(1)
    assert warm.imported() == {"kernels"}
