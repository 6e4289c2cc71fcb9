"""What tracing a training step costs, beside torch.profiler. The times include writing the file."""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch
from harness import samples

import torchrig

LENGTH_BY_WIDTH = {256: 128, 32: 16}


def training_step(width, length):
    """Return a four-layer transformer, and a function that trains it for one step with AdamW."""
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(8, length, width)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def _times(width: int, file: Path, rounds: int) -> dict[str, list[float]]:
    model, step = training_step(width, LENGTH_BY_WIDTH[width])

    def traced():
        with torchrig.trace(file, model=model):
            step()

    def profiled(with_stack):
        with torch.profiler.profile(profile_memory=True, with_stack=with_stack) as profile:
            step()
        profile.export_chrome_trace(str(file))

    calls = {
        "untraced": step,
        "torchrig": traced,
        "profiler": partial(profiled, with_stack=False),
        "profiler with stacks": partial(profiled, with_stack=True),
    }
    # timeit turns the garbage collector off, whose work is part of the cost.
    measures = {
        name: partial(timeit.timeit, call, setup="import gc; gc.enable()", number=1)
        for name, call in calls.items()
    }
    samples(2, measures)  # The first calls load code and allocate the optimizer's state.
    return samples(rounds, measures)


def measure(rounds: int = 21) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.json")
        seconds = {str(width): _times(width, file, rounds) for width in LENGTH_BY_WIDTH}
    return {"rounds": rounds, "seconds": seconds}
