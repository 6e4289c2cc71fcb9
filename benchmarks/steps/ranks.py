"""What one more test of four gloo ranks costs, beside `torch.multiprocessing.spawn` under pytest.

The cost is the difference between a file of many tests and a file of one, so it has no start-up.
"""

import tempfile
from functools import partial
from pathlib import Path

from harness import PYTEST, TORCHRIG, Suite, samples

MARKED = """
import pytest, torch, torch.distributed as dist

@pytest.mark.rig(ranks=4)
@pytest.mark.parametrize("n", range({count}))
def test_it(n):
    dist.all_reduce(x := torch.ones(4))
    assert x[0] == 4
"""
SPAWNED = """
import pytest, torch, torch.distributed as dist

def work(rank, file):
    dist.init_process_group("gloo", init_method=f"file://{{file}}", rank=rank, world_size=4)
    dist.all_reduce(x := torch.ones(4))
    assert x[0] == 4
    dist.destroy_process_group()

@pytest.mark.parametrize("n", range({count}))
def test_it(n, tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path / "store",), nprocs=4)
"""


def _one_more(source: str, command: list[str], added: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        one = Suite.made(Path(folder, "one"), source.format(count=1))
        many = Suite.made(Path(folder, "many"), source.format(count=1 + added))
        return (many.seconds(command) - one.seconds(command)) / added


def measure(rounds: int = 3, ours: int = 100, peers: int = 2) -> dict:
    measures = {
        "torchrig": partial(_one_more, MARKED, TORCHRIG, ours),
        "spawn": partial(_one_more, SPAWNED, PYTEST, peers),
    }
    return {
        "rounds": rounds,
        "added": {"torchrig": ours, "spawn": peers},
        "seconds": samples(rounds, measures),
    }
