"""An ordinary pytest suite: nothing in it knows of torchrig."""

import pytest
import torch
from torch import nn


@pytest.fixture(scope="module")
def data():
    inputs = torch.randn(256, 8)
    return inputs, inputs @ torch.arange(8.0)


@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, torch.optim.Adam])
def test_training_lowers_the_loss(data, optimizer_type):
    inputs, targets = data
    model = nn.Linear(8, 1)
    optimizer = optimizer_type(model.parameters(), lr=0.1)
    losses = []
    for _ in range(50):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs).squeeze(1), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def test_checkpoint_round_trip(tmp_path):
    saved, loaded = nn.Linear(4, 4), nn.Linear(4, 4)
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    loaded.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert torch.equal(saved.weight, loaded.weight)
