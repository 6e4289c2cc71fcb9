import torch
from rowsum import rowsum

import torchrig


@torchrig.benchmark()
def square():
    matrix = torch.randn(256, 256)
    return lambda: rowsum(matrix)
