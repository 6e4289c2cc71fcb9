"""ROCm, XPU and MPS have no stand-in, so torch's answers about them are replaced."""

import pytest
import torch

from torchrig._probes import devices


@pytest.mark.parametrize(("module", "hip", "name"), [("cuda", "7.0", "ROCm"), ("xpu", None, "XPU")])
def test_a_bad_fork_is_noticed(monkeypatch, module, hip, name):
    assert devices.spoiled_by_fork() is None
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(getattr(torch, module), "_is_in_bad_fork", lambda: True)
    assert devices.spoiled_by_fork() == name


@pytest.mark.parametrize(("kind", "function"), [("xpu", "manual_seed_all"), ("mps", "manual_seed")])
def test_they_are_seeded(monkeypatch, kind, function):
    seeds = []
    monkeypatch.setattr(torch._C, f"_has_{kind}", True)
    monkeypatch.setattr(getattr(torch, kind), function, seeds.append)
    devices.seed(5)
    assert seeds == [5]
