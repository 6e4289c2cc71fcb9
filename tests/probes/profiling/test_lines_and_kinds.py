"""Each allocation's line and kind."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchrig
from torchrig._records.traces import trace_file, trace_memory
from torchrig._records.traces.trace_spans import Spans
from torchrig._report.terminal import trace_summary


def by_kind(blocks):
    totals = Counter()
    for block in blocks:
        totals[block.kind] += block.bytes
    return totals


def here(offset):
    return f"test_lines_and_kinds.py:{sys._getframe(1).f_lineno + offset}"


@pytest.mark.parametrize("steps", [1, 3])
def test_the_totals_of_a_transformer_are_its_tensors_sizes(tmp_path, steps):
    with torchrig.trace(tmp_path / "t.json") as trace:
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 2)
        optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(1, 2, 64)
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    weights = sum(each.nbytes for each in model.parameters())
    state = sum(each.nbytes for entry in optimizer.state.values() for each in entry.values())
    alive = trace.alive_at_peak["cpu"]
    for totals in map(by_kind, (alive, trace.never_freed)):
        found = [totals[kind] for kind in ("parameter", "gradient", "optimizer", "input")]
        assert found == [weights, weights, state, batch.nbytes]
    assert all(each.line for each in alive)
    assert {each.module for each in alive if each.kind == "parameter"} > {"layers.1.linear2"}
    spans = Spans(trace_file.read(tmp_path / "t.json", pytest.fail))
    (pool,) = trace_memory.replay(spans)
    assert pool.alive_at_peak() == alive
    assert [each.phase for each in spans.phases[pool.process]] == [
        "forward",
        "backward",
        "optimizer",
    ] * steps
    assert "in the optimizer's step" in "\n".join(trace_summary.summary(spans, [pool]))


def test_backward_has_the_line_of_its_forward():
    x, w = torch.ones(100, 100), torch.ones(100, 100, requires_grad=True)
    with torchrig.trace() as trace:
        product = x * w
        loss = product.exp().sum()
        loss.backward()
    kept = {each.kind: each for each in trace.never_freed if each.bytes == 40_000}
    assert kept["gradient"].backward
    assert kept["gradient"].line.endswith(here(-5))
    assert kept["activation"].line.endswith(here(-6))
    assert sys.gettrace() is None


def test_state_that_an_optimizer_makes_outside_a_step():
    weight = nn.Parameter(torch.ones(1000))
    with torchrig.trace() as trace:
        optimizer = torch.optim.Adagrad([weight])
    assert (
        by_kind(trace.never_freed)["optimizer"] == 4004 == 4 + optimizer.state[weight]["sum"].nbytes
    )


def test_a_module_whose_call_goes_straight_to_forward():
    class Direct(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def __call__(self, x):
            return self.forward(x)

        def forward(self, x):
            return self.inner(x).exp()

    model = Direct(Direct(nn.Linear(4, 4)))
    with torchrig.trace() as trace:
        model(torch.ones(4)).sum().backward()
    calls = {name: each.calls for name, each in trace.modules.items()}
    assert calls == {"Direct": 1, "inner": 1, "inner.inner": 1}
    assert trace.modules["inner"].backward_s > 0


def test_another_trace_function_stays_and_the_summary_says_so():
    sys.settrace(tracer := lambda *_: None)
    try:
        with torchrig.trace() as trace:
            kept = torch.ones(4)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)
    assert [(each.bytes, each.line) for each in trace.never_freed] == [(kept.nbytes, None)]
    assert "It has no lines" in "".join(trace_summary.notes(*trace._found))


def bytes_by_kind(blocks):
    sizes = Counter()
    for block in blocks:
        sizes[block.kind] += block.bytes
    return sizes


def test_mapped_weights_are_parameters_of_their_modules(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(100, 200), nn.Linear(200, 10))

    torch.save(make().state_dict(), tmp_path / "weights.pt")
    with torchrig.trace(tmp_path / "step.json") as trace:
        with torch.device("meta"):
            model = make()
        model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
        model(torch.ones(2, 100)).sum().backward()
    for blocks in (trace.alive_at_peak["cpu"], trace.never_freed):
        parameters = [each for each in blocks if each.kind == "parameter"]
        assert bytes_by_kind(parameters)["parameter"] == sum(p.nbytes for p in model.parameters())
        assert {each.module for each in parameters} == {"0", "1"}
    assert sum(each.bytes for each in trace.alive_at_peak["cpu"]) == trace.peak_bytes["cpu"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_weights_passing_gradient_is_no_activation(is_tied):
    with torchrig.trace() as trace:
        model = nn.Sequential(nn.Embedding(1000, 500), nn.Linear(500, 1000, bias=False))
        if is_tied:
            model[1].weight = model[0].weight
        for _ in range(2):
            model(torch.tensor([1])).sum().backward()
    sizes = bytes_by_kind(trace.alive_at_peak["cpu"])
    assert sizes["activation"] < 20_000 < 3 * 2_000_000 <= sizes["gradient"]


def test_a_batch_between_two_passes_is_in_neither():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    with torch.no_grad(), torchrig.trace() as trace:
        for step in range(3):
            model(torch.ones(1 + step, 10**5)[:1, :8].clone())
    assert trace.alive_at_peak["cpu"][0].kind == "other"
    assert "pass" not in trace_summary.peak(trace._found[1][0], trace._found[0])


def test_other_threads_are_told_of_and_their_frees_are_found():
    with ThreadPoolExecutor(1, "loader") as pool, torchrig.trace() as trace:
        held = [torch.ones(1000)]
        kept = torch.ones(10)
        pool.submit(held.clear).result()
    assert [each.bytes for each in trace.never_freed] == [kept.nbytes]
    assert "Other Python threads ran: loader_0" in "".join(trace_summary.notes(*trace._found))
