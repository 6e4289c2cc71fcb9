"""Finding devices on ROCm, with a made-up runtime, and reading devices' errors."""

import json
import subprocess
import sys

import extensions
import pytest

from torchrig._records.devices import tells_of_crowding

HIP = """
    #include <stdlib.h>
    #include <string.h>
    static int entries(char *list, int all) {
        int count = list ? *list != 0 : all;
        for (; list && (list = strchr(list, ',')); list++) count++;
        return count < all ? count : all;
    }
    int hipGetDeviceCount(int *out) {
        char *chosen = getenv("HIP_VISIBLE_DEVICES") ?: getenv("CUDA_VISIBLE_DEVICES");
        return *out = entries(chosen, entries(getenv("ROCR_VISIBLE_DEVICES"), 4)), 0;
    }
    int hipDeviceGetAttribute(int *out) { return *out = 0; }
"""
ASKS = """
import json
from torchrig._probes.devices import current
names = current.visible()
env = current.environment(names[::-1])
print(json.dumps([names, {name: each for name, each in env.items() if "TORCHRIG" not in name}]))
"""


@extensions.needs_a_compiler
@pytest.mark.parametrize(
    ("variables", "names", "reordered"),
    [
        ({}, "0123", {"CUDA_VISIBLE_DEVICES": "3,2,1,0"}),
        ({"HIP_VISIBLE_DEVICES": "1,3"}, "13", {"HIP_VISIBLE_DEVICES": "3,1"}),
        ({"CUDA_VISIBLE_DEVICES": "2"}, "2", {"CUDA_VISIBLE_DEVICES": "2"}),
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, "01", {"CUDA_VISIBLE_DEVICES": "1,0"}),
        ({"HIP_VISIBLE_DEVICES": "-1"}, "", {}),
    ],
)
def test_rocms_devices_are_found_under_its_own_variables(project, variables, names, reordered):
    project.write("torch/__init__.py", "")
    source = project.write("torch/lib/hip.c", HIP)
    library = source.with_name("libc10_hip.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    project.env.pop("CUDA_VISIBLE_DEVICES", None)
    project.env |= variables
    run = project.run(sys.executable, "-c", ASKS)
    assert json.loads(run.output) == [list(names), reordered]


@pytest.mark.parametrize(
    ("text", "may_be_crowded"),
    [
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", True),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", True),
        ("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate`", True),
        ("FIND was unable to find an engine to execute this computation", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("HIP error: hipErrorOutOfMemory", True),
        ("CUDA error: device-side assert triggered", False),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA driver error: CUDA_ERROR_ILLEGAL_ADDRESS", False),
        ("CUDA error: operation not permitted when stream is capturing", False),
        ("checking for CUDA error state: none", False),
        ("Tensor-likes are not close on cuda:0", False),
    ],
)
def test_which_errors_earn_a_run_alone(text, may_be_crowded):
    assert tells_of_crowding(text) == may_be_crowded
