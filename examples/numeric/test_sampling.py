"""Run these with `--seeds 50 --tolerances`. One is flaky, and one checks nothing."""

import torch


def test_the_mean_of_noise_is_small():
    noise = torch.randn(400)
    torch.testing.assert_close(noise.mean() + 1, torch.tensor(1.0), rtol=0, atol=0.1)


def test_tiny_weights_are_doubled():
    weights = torch.full((4,), 1e-7)
    torch.testing.assert_close(weights * 3, weights * 2)


def test_with_a_fixed_seed():
    torch.manual_seed(0)
    rows = torch.randn(4, 4).softmax(1)
    assert torch.allclose(rows.sum(1), torch.ones(4))
