import torch
from torch.nn import functional as F

import torchrig


@torchrig.benchmark(torchrig.grid(n=[64, 512], dtype=[torch.float32]), tags=["short"])
def matmul(n, dtype, device):
    a = torch.randn(n, n, dtype=dtype, device=device)
    return torchrig.Workload(lambda: a @ a, flops=2 * n**3)


@torchrig.benchmark([{"length": 256}], modes=["forward", "backward"], rtol=1e-3, atol=1e-3)
def attention(length, device):
    q, k, v = (torch.randn(1, 4, length, 64, device=device, requires_grad=True) for _ in "qkv")
    return {
        "by hand": lambda: (q @ k.mT / 8).softmax(-1) @ v,
        "fused": lambda: F.scaled_dot_product_attention(q, k, v),
    }
