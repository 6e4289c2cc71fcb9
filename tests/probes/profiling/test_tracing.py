import ctypes
import gzip
import json
import runpy
import threading
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from projects import ROOT
from torch import nn

import torchrig

BATCH, INPUTS, HIDDEN, OUTPUTS = 32, 100, 200, 10


def mlp():
    return nn.Sequential(
        nn.Linear(INPUTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, OUTPUTS)
    ), torch.randn(BATCH, INPUTS)


def blocks(allocations):
    return [(each.module, each.operator, each.bytes) for each in allocations]


def test_the_peak_of_a_forward_pass_is_exact():
    model, x = mlp()
    with torch.no_grad(), torchrig.trace(model=model) as step:
        y = model(x)
    hidden = 4 * BATCH * HIDDEN
    assert step.peak_bytes == {"cpu": 2 * hidden}
    assert blocks(step.alive_at_peak["cpu"]) == [
        ("0", "aten::linear", hidden),
        ("1", "aten::relu", hidden),
    ]
    assert blocks(step.never_freed) == [("2", "aten::linear", y.nbytes)]
    assert step.modules["Sequential"] is step.modules[""]
    assert step.modules[""].allocated_bytes == 2 * hidden + y.nbytes


def test_the_peak_of_a_training_step_is_exact_and_backward_work_has_its_module():
    model, x = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torchrig.trace(model=model) as step:
        model(x).sum().backward()
        optimizer.step()
    # In the first layer's backward: every gradient, the one that reaches it, the loss and its seed.
    gradients = INPUTS * HIDDEN + HIDDEN + HIDDEN * OUTPUTS + OUTPUTS
    assert step.peak_bytes["cpu"] == 4 * (gradients + BATCH * HIDDEN + 2)
    assert blocks(step.never_freed) == [
        ("0", "AddmmBackward0", 4 * INPUTS * HIDDEN),
        ("2", "AddmmBackward0", 4 * HIDDEN * OUTPUTS),
        ("0", "AddmmBackward0", 4 * HIDDEN),
        ("2", "AddmmBackward0", 4 * OUTPUTS),
    ]
    assert all(each.backward for each in step.never_freed)
    assert step.modules["1"].allocated_bytes == 2 * 4 * BATCH * HIDDEN
    assert step.modules[""].backward_s == pytest.approx(
        sum(step.modules[name].backward_s for name in "012")
    )


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        return self.layers[1](
            torch.utils.checkpoint.checkpoint(
                self.layers[0], x, use_reentrant=False, preserve_rng_state=False
            )
        )


def assert_follows_the_format(events):
    """The Trace Event Format's rules, and Perfetto's: the slices of a thread must nest."""
    threads = defaultdict(list)
    for event in events:
        assert {"ph", "name", "pid"} <= event.keys()
        assert event["ph"] == "M" or isinstance(event["ts"], int | float)
        if event["ph"] == "C":
            assert all(isinstance(value, int) for value in event["args"].values())
        elif event["ph"] == "X":
            start = round(event["ts"] * 1000)
            threads[event["pid"], event["tid"]].append((start, start + round(event["dur"] * 1000)))
    for slices in threads.values():
        ends = []
        for start, end in sorted(slices, key=lambda each: (each[0], -each[1])):
            while ends and ends[-1] <= start:
                ends.pop()
            assert start <= end <= (ends[-1] if ends else end)
            ends.append(end)


def test_the_file_and_paths_with_no_model_given(tmp_path):
    model, x = Stack(), torch.ones(2, 4)
    with torchrig.trace(tmp_path / "new" / "step.json.gz") as step, torchrig.count() as ran:
        loss = nn.MSELoss()(model(x), x)
        assert ran["aten::tanh"] == 2  # The profiler stops and starts here.
        with torch.profiler.record_function('a "quoted\\ name'):
            loss.backward()
    events = json.loads(gzip.decompress((tmp_path / "new" / "step.json.gz").read_bytes()))[
        "traceEvents"
    ]
    assert_follows_the_format(events)
    named = lambda kind: {each["name"] for each in events if each.get("cat") == kind}  # noqa: E731
    assert named("module") == {
        "Stack",
        "MSELoss",
        *(f"layers.{n}{m}" for n in "01" for m in ("", ".0", ".1")),
    }
    assert named("module_backward") == {"MSELoss", *(f"layers.{n}.{m}" for n in "01" for m in "01")}
    assert step.modules["layers"].allocated_bytes == step.modules["Stack"].allocated_bytes > 0
    assert (step.modules["layers.0.0"].calls, step.modules["layers.1.0"].calls) == (2, 1)
    memory = [each for each in events if each["name"] == "[memory]"]
    assert {(each["ph"], each["cat"]) for each in memory} == {("i", "cpu_instant_event")}
    track = [
        each["args"]["bytes"]
        for each in events
        if each["ph"] == "C" and each["name"] == "memory on cpu"
    ]
    assert max(track) == step.peak_bytes["cpu"]


def test_an_exception_leaves_the_trace_written_and_torch_as_it_was(tmp_path):
    model, _ = mlp()
    with (
        pytest.raises(RuntimeError, match="shapes cannot be multiplied"),
        torchrig.trace(tmp_path / "t.json", model=model) as step,
    ):
        model(torch.ones(1, 1))
    assert (step.modules["0"].calls, (tmp_path / "t.json").exists()) == (1, True)
    assert (nn.Module._compiled_call_impl, torch.autograd._profiler_enabled()) == (None, False)
    with pytest.raises(ValueError, match="is a folder"):
        torchrig.trace(tmp_path)
    with torchrig.trace() as step, pytest.raises(RuntimeError, match="once its block has ended"):
        step.peak_bytes  # noqa: B018


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "how",
    [
        *(pytest.param(how, marks=pytest.mark.torchscript) for how in ("script", "trace")),
        "wrapped",
        "in place",
        "blocks",
    ],
)
def test_scripted_and_compiled_models_keep_their_names(how):
    torch.compiler.reset()
    model, x = mlp()
    if how == "in place":  # Dynamo leaves torch's own modules alone.
        model.forward = lambda x: model[2](model[1](model[0](x)))
    run = {
        "script": lambda: torch.jit.script(model),
        "trace": lambda: torch.jit.trace(model, x),
        "wrapped": lambda: torch.compile(model, backend="aot_eager"),
        "in place": lambda: model.compile(backend="aot_eager") or model,
        "blocks": lambda: model[0].compile(backend="aot_eager") or model,
    }[how]()
    run(x)
    with torchrig.trace(model=None if how in ("script", "trace") else model) as step:
        run(x).sum().backward()
    expected = ["Sequential", *("012" if how == "blocks" else "")]
    assert {name: each.calls for name, each in step.modules.items()} == dict.fromkeys(expected, 1)
    assert how == "script" or None not in {each.module for each in step.never_freed}


def test_a_reentrant_checkpoints_gradients_have_their_modules():
    model, x = mlp()
    with torchrig.trace(model=model) as step:
        torch.utils.checkpoint.checkpoint(
            model, x.requires_grad_(), use_reentrant=True
        ).sum().backward()
    assert blocks(step.never_freed)[0] == ("0", "AddmmBackward0", 4 * INPUTS * HIDDEN)


@pytest.fixture
def arena():
    example = runpy.run_path(str(ROOT / "examples" / "backend" / "arena.py"))
    npu = example["Npu"]()
    yield npu, nn.Sequential(nn.ReLU(), example["NpuLinear"](npu, 64, 64))
    npu.close()


def test_a_backend_on_its_own_thread(arena, tmp_path):
    _, model = arena
    with torchrig.count() as ran:
        assert ran["npu::linear"] == 0
        with torchrig.trace(tmp_path / "t.json", model=model) as step:
            (other := threading.Thread(target=nn.Identity(), args=[1])).start()
            other.join()
            model(torch.ones(64, 64))
    assert (ran["npu::linear"], step.peak_bytes["npu"]) == (1, 16_384)
    assert blocks(step.alive_at_peak["npu"]) == [("1", "npu::linear", 16_384)]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert_follows_the_format(events)
    op, *memory = sorted(
        (each for each in events if "Backend" in each.get("args", ())), key=lambda each: each["ts"]
    )
    keys = ("Bytes", "Total Allocated", "Total Reserved", "Device Type", "Device Id")
    assert [[each["args"][key] for key in keys] for each in memory] == [
        [16_384, 16_384, 49_152, 0, -1],
        [-16_384, 0, 49_152, 0, -1],
    ]
    assert {(each["ph"], each["cat"], each["name"]) for each in memory} == {
        ("i", "cpu_instant_event", "[memory]")
    }
    (before,), (after, *_) = (
        [each for each in events if each["name"] == name]
        for name in ("aten::relu", "aten::lift_fresh")
    )
    assert before["ts"] + before["dur"] < op["ts"] < op["ts"] + op["dur"] < after["ts"]
    assert [
        each["name"]
        for each in events
        if each.get("tid") == op["tid"] and each.get("cat") == "module_backend"
    ] == ["1"]


@pytest.mark.slow
def test_a_backends_memory_is_checked_for_leaks(arena):
    npu, model = arena
    torchrig.check_leaks(lambda: model(torch.ones(64, 64)))
    with pytest.raises(torchrig.LeakError, match=r"16\.4 kB on npu"), torchrig.no_leaks():
        block = npu.arena.take()
    npu.arena.give_back(block)
    with pytest.raises(ValueError, match="is not allocated"):
        npu.arena.give_back(block)


def test_what_a_cpp_backend_reports_through_c10():
    class Device(ctypes.Structure):
        _fields_ = [("type", ctypes.c_int8), ("index", ctypes.c_int8)]

    class String(ctypes.Structure):
        _fields_ = [
            ("data", ctypes.c_char_p),
            ("length", ctypes.c_size_t),
            ("room", ctypes.c_size_t * 2),
        ]

    libraries = Path(torch.__file__).with_name("lib")
    memory = ctypes.CDLL(
        str(libraries / "libc10.so")
    )._ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
    memory.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t, Device]
    operator = ctypes.CDLL(str(libraries / "libtorch_cpu.so"))[
        "_ZN5torch8autograd8profiler40reportBackendEventToActiveKinetoProfilerElllN2at11RecordScopeE"
        "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESB_"
    ]
    operator.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_uint8, *[ctypes.POINTER(String)] * 2]

    class Delegate(nn.Module):
        def forward(self):
            torch.empty(0)
            start = time.time_ns() // 1000 + 1
            time.sleep(0.001)  # The clocks are read to a microsecond.
            memory(0x1000, 16_384, 16_384, 49_152, Device(20, 0))
            time.sleep(0.001)
            operator(start, time.time_ns() // 1000, -1, 6, String(b"conv", 4), String(b"dsp", 3))

    with torchrig.count() as ran, torchrig.trace() as step:
        Delegate()()
    assert blocks(step.alive_at_peak["privateuseone:0"]) == [("Delegate", "dsp::conv", 16_384)]
    assert ran["dsp::conv"] == 1


@pytest.mark.gpu
def test_cuda_memory(project):
    run = project.python("""
        import torch, torchrig
        model, x = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), torch.ones(1024, device="cuda")
        with torchrig.trace(model=model) as step: model(x)
        assert step.peak_bytes["cuda:0"] == 8192
        assert [each.module for each in step.alive_at_peak["cuda:0"]] == ["0", "1"]
    """)
    assert run.status == 0, run.output


def test_an_optimizers_state_is_put_down_to_it():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8)).sum().backward()
    with torchrig.trace() as step:
        optimizer.step()
    assert {each.module for each in step.never_freed} == {"AdamW.step"}
    assert step.modules == {}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoints_modules_add_up(reentrant):
    from torch.utils.checkpoint import checkpoint

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64))
    x = torch.ones(512, 64, requires_grad=True)
    with torchrig.trace(model=model) as step:
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    for total in ("allocated_bytes", "forward_s", "backward_s"):
        parts = [getattr(step.modules[name], total) for name in "012"]
        assert min(parts) > 0
        assert sum(parts) <= getattr(step.modules[""], total) * (1 + 1e-9)
