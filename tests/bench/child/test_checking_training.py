"""What `bench --check` makes of gradients, and of a compiled case beside its eager run."""

MODELS = """
    import copy, torch
    from torch import nn
    def scaling(factor):
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: gradient * factor)
        class Fused(nn.Sequential):
            def forward(self, x): return Scale.apply(super().forward(x))
        return Fused
    @benchmark(modes=["train"])
    def step():
        layer, x = nn.Linear(16, 16), torch.randn(4, 16)
        factors = {"right": 1.0, "twice": 2.0, "ruined": float("nan")}
        rivals = {name: scaling(each)(copy.deepcopy(layer)) for name, each in factors.items()}
        return {name: Model(each, x) for name, each in {"plain": layer, **rivals}.items()}
"""


def test_gradients_must_be_finite_and_agree(project):
    project.benchmarks(MODELS)
    results = {each["variant"]: each for each in project.bench(".", "--check").record["results"]}
    assert [results[name]["status"] for name in ("plain", "right")] == ["ok", "ok"]
    assert "disagrees with 'plain': in the gradient of 0.weight" in results["twice"]["message"]
    assert "the gradient of 0.weight of shape [16, 16] is not" in results["ruined"]["message"]


def test_a_compiled_case_must_agree_with_its_eager_run(project):
    project.benchmarks("""
        import torch
        STEPS = {
            "right": lambda x: x.add_(1).sin(),
            "wrong": lambda x: x + torch.compiler.is_compiling(),
            "random": lambda x: x + torch.rand(8),
        }
        @benchmark(grid(name=list(STEPS)))
        def case(name):
            x = torch.ones(8)
            return lambda: STEPS[name](x)
    """)
    run = project.bench(".", "--check", "--compiler=aot_eager")
    right, wrong, random = run.record["results"]
    assert (right["status"], right["warnings"]) == ("ok", []), run.output
    assert "disagrees with its eager run" in wrong["message"]
    assert (random["status"], "not checked against its eager" in random["warnings"][0]) == (
        "ok",
        True,
    )
