"""What torch.save or pickle can carry crosses whole."""

import numpy
import pytest
import torch

import torchrig


@pytest.fixture(scope="module")
def worker():
    with torchrig.Worker() as started:
        yield started


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint64], ids=str
)
def test_newer_dtypes(worker, dtype):
    tagged = torch.arange(4).to(dtype)
    tagged.tag = "kept"
    sent = [
        tagged,
        tagged[1:],
        torch.nn.Parameter(tagged.clone(), False),
        torch.empty(0, dtype=dtype),
    ]
    back = worker.call(list, sent)
    for ours, theirs in zip(sent, back, strict=True):
        assert (type(theirs), theirs.dtype, theirs.float().tolist()) == (
            type(ours),
            dtype,
            ours.float().tolist(),
        )
    assert (back[0].tag, back[1].data_ptr() - back[0].data_ptr()) == ("kept", dtype.itemsize)


def test_gradients_and_other_layouts(worker):
    model, x = torch.nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    model(x).sum().backward()
    others = [
        torch.eye(2).to_sparse(),
        torch.eye(2).to_sparse_csr(),
        torch.ones(2, dtype=torch.cfloat).conj(),
        x * 2,
    ]
    their_model, their_x, *theirs = worker.call(list, [model, x, *others])
    assert their_model.weight.grad.equal(model.weight.grad)
    assert their_x.grad.equal(x.grad)
    torch.testing.assert_close(theirs, others)


def test_numpy_views_share_and_a_lone_slice_comes_alone(worker):
    whole = numpy.arange(24.0).reshape(4, 6).copy(order="F")
    sent = [whole, whole[1:, ::2], whole[::-1].T]
    back = worker.call(list, sent)
    assert [each.tolist() for each in back] == [each.tolist() for each in sent]
    back[0][:] = -1
    assert [each.max() for each in back] == [-1] * 3
    large = numpy.zeros(10**6)
    assert (
        worker.call(
            lambda part: memoryview(part.base if part.base is not None else part).nbytes, large[:2]
        )
        == 16
    )


def test_an_exception_keeps_its_tensors_and_attributes(worker):
    def fail():
        class Diverged(Exception):
            def __init__(self, step, loss):
                super().__init__(f"at step {step}")
                self.loss = loss

        raise Diverged(3, torch.ones(2).to(torch.uint16))

    with pytest.raises(Exception, match="at step 3") as caught:
        worker.call(fail)
    assert caught.value.loss.tolist() == [1, 1]
