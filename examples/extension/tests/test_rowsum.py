import torch
from rowsum import rowsum


def test_contiguous():
    matrix = torch.randn(8, 5)
    torch.testing.assert_close(rowsum(matrix), matrix.sum(1))


def test_transposed():
    matrix = torch.randn(5, 8).T
    torch.testing.assert_close(rowsum(matrix), matrix.sum(1))
