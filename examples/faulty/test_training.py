"""This passes under plain pytest, and keeps a whole graph each time it runs."""

import torch

HISTORY = []


def test_logs_the_loss():
    model = torch.nn.Linear(512, 512)
    loss = model(torch.ones(64, 512)).square().mean()
    HISTORY.append(loss)
    assert loss > 0
