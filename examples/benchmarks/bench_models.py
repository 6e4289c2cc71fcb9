"""Whole models that need no download."""

import torch
from torch import nn
from torch.nn import functional as F

import torchrig


@torchrig.benchmark(torchrig.grid(batch=[8]), modes=["eval", "train"])
def convnet(batch, device):
    net = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(32, 10)),
    ).to(device)
    images = torch.randn(batch, 3, 32, 32, device=device)
    labels = torch.randint(10, (batch,), device=device)
    return torchrig.Model(net, images, loss=lambda scores: F.cross_entropy(scores, labels))


@torchrig.benchmark(torchrig.grid(length=[32]), modes=["eval", "train"])
def transformer(length, device):
    layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=2).to(device)
    tokens = torch.randn(4, length, 64, device=device)
    return torchrig.Model(
        encoder, tokens, loss=lambda out: out.square().mean(), optimizer=torch.optim.AdamW
    )
