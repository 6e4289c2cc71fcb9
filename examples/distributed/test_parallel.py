"""DDP, FSDP2 and DTensor on gloo. Each test runs on several ranks, in a ready default group."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.rig(ranks=2, backend="gloo")


@pytest.fixture
def model():
    torch.manual_seed(0)  # Each rank has its own seed, so give them one to get the same weights.
    return torch.nn.Linear(8, 4)


def gradient_on_one_process(model, batches):
    model = copy.deepcopy(model)
    (model(batches).sum() / len(batches)).backward()
    return model.weight.grad


@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.rig(ranks=n)) for n in (2, 3)])
def test_ddp_averages_gradients(model, size):
    batches = torch.randn(size, 5, 8)
    expected = gradient_on_one_process(model, batches)
    replica = DistributedDataParallel(model)
    replica(batches[dist.get_rank()]).sum().backward()
    torch.testing.assert_close(model.weight.grad, expected)


def test_fsdp2_shards_them(model):
    batches = torch.randn(2, 5, 8)
    expected = gradient_on_one_process(model, batches)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    (model(batches[dist.get_rank()]) * 1).sum().backward()
    assert model.weight.grad.to_local().shape == (2, 8)
    torch.testing.assert_close(model.weight.grad.full_tensor(), expected)


@pytest.mark.rig(ranks=4)
def test_matmul_on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2))
    a, b = torch.arange(16.0).view(4, 4), torch.eye(4) * 2
    rows = distribute_tensor(a, mesh, [Shard(0), Replicate()])
    columns = distribute_tensor(b, mesh, [Replicate(), Shard(1)])
    torch.testing.assert_close((rows @ columns).full_tensor(), a @ b)
