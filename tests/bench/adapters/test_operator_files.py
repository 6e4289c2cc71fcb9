"""Files written for PyTorch's operator_benchmark run as they are."""

import csv
import importlib.util
import json
import re

import pytest

FILE = """
    import operator_benchmark as op_bench
    import torch
    from helpers import note
    from pt import configs

    class Scale(op_bench.TorchBenchmarkBase):
        def init(self, N, flag, device):
            self.inputs = {
                "x": torch.ones(N, device=device, requires_grad=self.auto_set()),
                "y": torch.ones(N, device=device, requires_grad=self.auto_set()),
            }
            note([each.requires_grad for each in self.inputs.values()])
            self.set_module_name("scale")
        def forward(self, a, b): return a * b

    class Unary(op_bench.TorchBenchmarkBase):
        def init(self, shape, op_func):
            self.inputs = {"x": torch.ones(shape, requires_grad=True)}
            self.op_func = op_func
        def forward(self, x): return self.op_func(x)

    class Dynamic(op_bench.TorchBenchmarkBase):
        def init(self, K):
            self.inputs = {str(k): torch.ones(2, requires_grad=self.auto_set()) for k in range(K)}
            self.set_module_name(f"sum{K}")
        def forward(self, *parts): return sum(parts)

    op_bench.generate_pt_test(configs.short + configs.long, Scale)
    op_bench.generate_pt_gradient_test(configs.short, Scale)
    ops = op_bench.op_list(attr_names=["op_name", "op_func"], attrs=[["neg", torch.neg]])
    shapes = op_bench.cross_product_configs(shape=[(2, 3)], tags=["short"])
    op_bench.generate_pt_tests_from_op_list(ops, shapes + shapes, Unary)
    op_bench.generate_pt_gradient_tests_from_op_list(ops, shapes, Unary)
    op_bench.generate_pt_gradient_test(op_bench.cross_product_configs(K=[1], tags=["short"]), Dynamic)

    if __name__ == "__main__":
        op_bench.benchmark_runner.main()
"""
CONFIGS = """
    import operator_benchmark as op_bench
    short = op_bench.config_list(
        attr_names=["N", "flag"], attrs=[[4, True]], tags=["short"],
        cross_product_configs={"device": ["cpu", "mps"]},
    )
    long = op_bench.random_sample_configs(
        N=range(1, 1001), flag=[False], device=["cpu"], total_samples=2, tags=["long"],
        probs=op_bench.attr_probs(N=[1] * 1000, flag=[1], device=[1]),
    )
"""
SCALE = "scale_N4_flagTrue_cpu"


@pytest.fixture
def bench(project):
    project.write("pt/__init__.py", "")
    project.write("pt/configs.py", CONFIGS)
    project.write("pt/scale_test.py", FILE)
    return lambda *flags: project.bench("pt/scale_test.py", *flags)


def test_nothing_of_that_name_is_installed():
    assert importlib.util.find_spec("operator_benchmark") is None


def test_ids_are_its_case_names_and_listing_runs_no_init(project, bench):
    assert bench("--list").output.split() == [
        *(SCALE, f"{SCALE}_bwdall", f"{SCALE}_bwd1", f"{SCALE}_bwd2"),
        *("neg_shape(2,3)", "neg_shape(2,3)#2", "neg_shape(2,3)_BACKWARD"),
        *("sum1_K1_bwdall", "sum1_K1_bwd1"),
    ]
    sampled = bench("--list", "--tag_filter", "long").output.split()
    assert len(sampled) == 2
    assert [f"# {name}" for name in sampled] == bench("--list-tests").output.splitlines()[7:9]
    assert project.notes() == []


def test_each_backward_case_has_its_own_inputs(project, bench):
    assert set(
        bench("--check", "--operator-range", "r-t", "--operators=scale").statuses.values()
    ) == {"ok"}
    assert project.notes() == [[False, False], [True, True], [True, False], [False, True]]


def test_an_input_that_gets_no_gradient_is_a_skip(project, bench):
    project.write("pt/scale_test.py", FILE.replace("return a * b", "return a * b.detach()"))
    run = bench("--check", "-k", "scale and bwd")
    assert (run.status, list(run.statuses.values())) == (0, ["ok", "ok", "skipped"])


@pytest.mark.torchscript
def test_its_flags_and_outputs(project, bench):
    flags = ["--forward-only", "true", "--use_jit", "--test-name", SCALE, "--iterations", "7"]
    run = bench(*flags, "--num-runs=4", "--format=operator-benchmark", "--csv=out.csv")
    assert re.sub(r"\d+\.\d+", "T", run.output).splitlines()[3:14] == [
        *("# Tag : None", "", "# Benchmarking PyTorch: scale", "# Mode: JIT", f"# Name: {SCALE}"),
        "# Input: N: 4, flag: True, device: cpu",
        *(f"Run: {n}, Forward Execution Time (us) : T" for n in range(4)),
        "Peak Memory (KB) : T",
    ]
    (entry,) = run.record
    assert (entry["test_name"], entry["runtime"], entry["N"]) == (SCALE, "JIT", "4")
    native = json.loads((project.path / ".pytest_cache/torchrig/last-bench.json").read_text())
    assert [each["block_length"] for each in native["results"][0]["processes"]] == [7] * 4

    bench("-k", "_BACKWARD", "--output-csv=out.csv")
    with (project.path / "out.csv").open(newline="") as file:
        rows = [(row["Case Name"], row["run_backward"]) for row in csv.DictReader(file)]
    assert rows == [(SCALE, "False"), ("neg_shape(2,3)_BACKWARD", "True")]
