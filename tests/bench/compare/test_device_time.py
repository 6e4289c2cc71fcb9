"""A device's time beside the wall time: which decides, and how a change in it is explained."""

import pytest
from kineto_events import call, stretch
from records import bench_record, result

from torchrig._bench.child import observing
from torchrig._bench.child.workloads import Prepared
from torchrig._bench.compare import operators, saved
from torchrig._probes.profiling.profiler import Listener


def run(wall, device, *, is_held=True):
    found = result("case", [wall * each for each in (1, 1.001, 0.999, 1)])
    for process in found.processes:
        process.device_times_s = [device * process.times_s[0] / wall]
        process.device_is_held = is_held
    return bench_record([found])


@pytest.mark.parametrize(
    ("new", "verdict", "is_of_device"),
    [
        (run(1, 2e-4), "slower", True),
        (run(2, 1e-4), "slower", False),
        (run(2, 5e-5), "slower", False),
        (run(0.5, 2e-4), "slower", True),
        (run(1, 5e-5), "faster", True),
        (run(1, 1e-4), "same", False),
        (run(1, 2e-4, is_held=False), "same", False),
    ],
)
def test_either_time_can_make_a_case_slower(new, verdict, is_of_device):
    (found,) = saved.compare(run(1, 1e-4), new, "old", margin=0.2).results
    assert (found.verdict, found.ratio_of == "device") == (verdict, is_of_device)


def test_a_difference_that_events_cannot_resolve_is_none():
    (found,) = saved.compare(run(1, 1.6e-6), run(1, 2.4e-6), "old", margin=0.2).results
    assert found.verdict == "same"


def test_a_slower_kernel_is_named_and_not_the_operator_that_launches_it(monkeypatch):
    def profiles(kernel_ns):
        calls = [
            call(0, 9_000, "aten::add", 1),
            call(2_000, 5_000, "cudaLaunchKernel", 2),
            call(6_000, 6_000 + kernel_ns, "void at::native::add_kernel<float>(int)", 2, "CUDA"),
            call(9_500, 10**6, "cudaDeviceSynchronize", 3),
        ]
        monkeypatch.setattr(Listener, "take", lambda _: [stretch(calls, ended=9_400)])
        profile = observing.profile(Prepared(object), 1)
        return [profile._replace(outside_s=None)] * 4

    found = operators.explain(profiles(200_000), profiles(100_000), 1e-4)
    assert [each.name for each in found.operators] == ["kernel add_kernel<float>(int)"]
