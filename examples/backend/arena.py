"""A small backend that runs linear layers with NumPy, on its own thread, in a pooled arena.

Try: torchrig trace examples/backend/arena.py
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import torchrig

BLOCK_BYTES = 16_384


class Arena:
    """Hands out blocks of one size from a buffer that it reserves once."""

    def __init__(self, backend, blocks):
        self._backend = backend
        self._free = list(np.empty((blocks, BLOCK_BYTES), np.uint8))
        self._lock = threading.Lock()
        backend.reserved(blocks * BLOCK_BYTES)

    def take(self):
        with self._lock:
            if not self._free:
                raise MemoryError("the arena is full")
            block = self._free.pop()
        self._backend.allocated(block.ctypes.data, block.nbytes)
        return block

    def give_back(self, block):
        self._backend.freed(block.ctypes.data)
        with self._lock:
            self._free.append(block)


class Npu:
    def __init__(self):
        self.backend = torchrig.Backend("npu", device="cpu", ops=["linear"])
        self.arena = Arena(self.backend, blocks=3)
        self._queue = ThreadPoolExecutor(1)

    def linear(self, x, weight):
        return self._queue.submit(self._linear, x, weight).result()

    def _linear(self, x, weight):
        with self.backend.op("linear"):
            block = self.arena.take()
            try:
                scratch = np.ndarray((len(x), len(weight)), np.float32, block)
                return np.matmul(x, weight.T, out=scratch).copy()
            finally:
                self.arena.give_back(block)

    def close(self):
        self._queue.shutdown()


class NpuLinear(torch.nn.Linear):
    """For inference, with outputs of up to one block."""

    def __init__(self, npu, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.npu = npu

    def forward(self, x):
        return torch.from_numpy(self.npu.linear(x.detach().numpy(), self.weight.detach().numpy()))


if __name__ == "__main__":
    npu = Npu()
    model = torch.nn.Sequential(NpuLinear(npu, 64, 64), torch.nn.ReLU(), NpuLinear(npu, 64, 8))
    print(model(torch.randn(64, 64)).shape)
    npu.close()
