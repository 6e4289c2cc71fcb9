"""Timing a class that keeps TorchBench's contract: `Model(test, device)`, then `invoke()`."""

import torch

import torchrig


class Model:
    """Stands for a class such as `torchbenchmark.models.resnet50.Model`."""

    def __init__(self, test, device, batch_size=None, extra_args=()):
        self.test = test
        self.net = torch.nn.Linear(256, 256).to(device).train(test == "train")
        self.batch = torch.randn(batch_size or 64, 256, device=device)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=1e-3)

    def invoke(self):
        if self.test == "eval":
            with torch.no_grad():
                return (self.net(self.batch),)
        self.optimizer.zero_grad()
        self.net(self.batch).square().mean().backward()
        return self.optimizer.step()


@torchrig.benchmark(modes=["eval", "train"])
def torchbench_model(mode, device):
    return Model(test=mode, device=device).invoke
