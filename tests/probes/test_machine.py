import os

import pytest

from torchrig._probes import machine
from torchrig._probes.devices.finding import visible_among


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/outside", {"cpu.max": "50000 100000"}, 1),
        (
            "2:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_cgroup_quota_limits_the_usable_cores(tmp_path, monkeypatch, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("chosen", "visible"),
    [("2, 0", ["2", "0"]), ("", []), ("-1", []), ("1,9,0", ["1"]), ("GPU-ab,1", ["GPU-ab", "1"])],
)
def test_visible_devices_end_at_the_first_invalid_entry(chosen, visible):
    assert visible_among(chosen, 3) == visible
