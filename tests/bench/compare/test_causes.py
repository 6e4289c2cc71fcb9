"""What changed in a slower case, and since which commit."""

import pytest
from repositories import commit, git

from torchrig._bench.compare import operators
from torchrig._bench.messages import Profile
from torchrig._records.bench import OperatorUse

FLAGS = "--budget=20", "--margin=200", "--threads=1"


def test_operators_shapes_memory_and_python(project):
    source = """
        import torch
        x = torch.ones(400, 400)
        def wider(): return x[:{}] @ x
        def python(): sum(range({})); return x[0].sum()
        def calls(): return [x[0].exp() for _ in range({})]
    """
    project.write("lib.py", source.format(1, 1, 1))
    commit(project)
    project.write("lib.py", source.format(400, 50_000, 100))
    project.benchmarks("""
        import lib
        @benchmark(grid(name=["wider", "python", "calls"]))
        def case(name): return getattr(lib, name)
    """)
    run = project.bench("bench_it.py", "--against=HEAD", *FLAGS, "--markdown=c.md")
    for said in (
        "aten::matmul: shapes [1,400] [400,400] -> [400,400] [400,400]; time",
        "peak memory 1.6 kB -> 640 kB",
        "aten::exp: calls 1 -> 100; time",
        "case[name=python] is slower:\n  the operators are the same, and",
    ):
        assert said in run.output, run.output
    assert run.output.count("more is spent outside them, in Python or in native code") == 1
    assert "aten::exp: calls 1 -> 100" in (project.path / "c.md").read_text()


def test_an_operators_noise_is_not_blamed():
    def profiles(times, outside):
        return [Profile({"mm": OperatorUse(1, ["[2,2]"], each)}, outside) for each in times]

    old = profiles([100, 104, 96, 100], 1)
    assert operators.explain(profiles([104, 100, 100, 96], 6), old, 5).operators == []
    found = operators.explain(profiles([105, 109, 101, 105], 1), old, 5)
    assert ([each.name for each in found.operators], found.python_s) == (["mm"], None)


def test_bisection_names_each_step(project):
    project.benchmarks("import lib\n@benchmark\ndef case(): return lib.work")
    commits = []
    for number, size in enumerate([10, 10, None, 10, 1000, 1000, 1000]):
        source = "def (" if size is None else f"def work(): sum(range({size}))"
        project.write("lib.py", source + "\n#" * number)
        commit(project)
        commits.append(git(project, "rev-parse", "HEAD").strip())
    project.write("lib.py", "def work(): sum(range(50_000))")
    run = project.bench("bench_it.py", "--against=HEAD~6", "--bisect", *FLAGS)
    found = run.results["case"]
    assert (run.status, found["first_bad_commit"]) == (1, commits[4]), run.output
    assert [each["commit"] for each in found["steps"]] == [commits[4], None]
    assert "it slowed down in 2 steps:" in run.output
    assert "the uncommitted changes (" in run.output


@pytest.mark.parametrize(
    ("flags", "said"),
    [([], "add --against REF"), (["--against=HEAD", "--ray=auto"], "--bisect and --ray")],
)
def test_what_cannot_be_bisected(project, flags, said):
    run = project.bench(project.benchmarks(""), "--bisect", *flags)
    assert (run.status, said in run.output) == (4, True)
