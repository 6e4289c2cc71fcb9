"""A training loop that keeps a tensor at each step.

torchrig trace --steps 10:13 -m package.train
"""

import torch

model = torch.nn.Sequential(torch.nn.Linear(100, 100))
optimizer = torch.optim.Adam(model.parameters())
kept = []
for _ in range(200):
    model(torch.ones(8, 100)).sum().backward()
    kept.append(torch.ones(250))
    optimizer.step()
    optimizer.zero_grad()
