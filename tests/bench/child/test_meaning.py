"""What is timed and checked is what the user means."""


def test_variants_that_write_to_one_buffer_are_checked_apart(project):
    project.benchmarks("""
        import numpy, torch
        SHARED = torch.zeros(4)
        @benchmark
        def idle():
            a, out = torch.randn(8, 8), torch.zeros(8, 8)
            return {"aten": lambda: torch.mm(a, a, out=out), "mine": lambda: out}
        @benchmark
        def equal():
            x, y = torch.randn(9), torch.randn(9)
            return {"aten": lambda: x.add_(y), "mine": lambda: torch.add(x, y, out=x)}
        @benchmark
        def unseen():
            return {"aten": lambda: SHARED.numpy().fill(1) or SHARED, "mine": lambda: SHARED}
        @benchmark
        def arrays():
            x = numpy.ones(4)
            return {"aten": lambda: numpy.add(x, 1, out=x), "mine": lambda: x}
    """)
    run = project.bench(".", "--check")
    assert {label for label, status in run.statuses.items() if status != "ok"} == {
        f"{name} mine" for name in ("idle", "unseen", "arrays")
    }
    assert run.output.count("disagrees with 'aten'") == 3


def test_a_body_that_never_runs_is_not_ok(project):
    project.benchmarks("""
        async def serve(): pass
        def stream(): yield
        async def both(): yield
        @benchmark(grid(name=["serve", "stream", "both"]))
        def case(name): return lambda: globals()[name]()
    """)
    run = project.bench(".")
    assert (run.status, list(run.statuses.values())) == (1, ["failed"] * 3)
    assert run.output.count("whose body never ran") == 3


def test_checkpoints_in_backward_mode(project):
    project.benchmarks("""
        import torch
        from torch.utils.checkpoint import checkpoint
        @benchmark(modes=["backward"])
        def case():
            layer, x = torch.nn.Linear(4, 4), torch.ones(4, requires_grad=True)
            return {
                "plain": lambda: layer(x),
                "reentrant": lambda: checkpoint(layer, x, use_reentrant=True),
                "newer": lambda: checkpoint(layer, x, use_reentrant=False),
            }
    """)
    run = project.bench(".")
    assert list(run.statuses.values()) == ["ok"] * 3, run.output
