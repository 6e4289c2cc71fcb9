import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 17, 512])
def test_softmax_rows_sum_to_one(size, dtype):
    rows = torch.randn(4, size, dtype=dtype).softmax(dim=1)
    torch.testing.assert_close(rows.sum(dim=1), torch.ones(4, dtype=dtype))


def test_layer_norm_gradient():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: torch.nn.functional.layer_norm(t, (5,)), x)
