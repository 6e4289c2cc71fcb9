"""A change of a case's operators is named, whatever its time says."""

import pytest
import torch
from repositories import commit

from torchrig._bench.messages import Profile
from torchrig._bench.stats import work
from torchrig._records.bench import OperatorUse


def calls(*each_call):
    return [
        Profile({name: OperatorUse(count, [shape]) for name, count, shape in operators}, 0.0)
        for operators in each_call
    ]


ONE, TWO, WIDER = ("mm", 1, "[2]"), ("mm", 2, "[2]"), ("mm", 1, "[3]")
OTHER = ("add", 1, "[2]")


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ([[ONE], [ONE]], None),
        ([[TWO], [TWO]], "more"),
        ([[ONE, OTHER], [ONE, OTHER]], "more"),
        ([[], []], "less"),
        ([[OTHER], [OTHER]], "other"),
        ([[WIDER], [WIDER]], "other"),
        ([[ONE], [TWO]], None),
        ([[ONE, OTHER], [TWO, OTHER]], "more"),
        ([], None),
    ],
)
def test_only_what_every_call_does_counts(new, expected):
    assert work.change(calls(*new), calls([ONE], [ONE])) == expected


def test_one_more_call_is_named_though_the_time_cannot_show_it(project):
    source = """
        import itertools, random, torch
        x, calls = torch.ones(4), itertools.count()
        def steady(): return [x.exp() for _ in range({0})]
        def early(): return [x.exp() for _ in range({0} if next(calls) < 4 else 20)]
        def varying(): return [x.exp() for _ in range(random.SystemRandom().randrange(50))]
    """
    project.write("lib.py", source.format(20))
    commit(project)
    project.write("lib.py", source.format(21))
    project.benchmarks("""
        import lib
        @benchmark(grid(name=["steady", "early", "varying"]))
        def case(name): return getattr(lib, name)
    """)
    flags = "--budget=0", "--margin=5000", "--threads=1", "--markdown=c.md"
    run = project.bench("bench_it.py", "--against=HEAD", *flags)
    assert [each.get("work") for each in run.record["results"]] == ["more", None, None]
    assert run.status == 0
    assert "case[name=steady] does more work, though its time is" in run.output
    assert "1 with more work" in run.output
    assert "aten::exp: calls 20 -> 21" in (project.path / "c.md").read_text()


def test_a_dtype_and_the_tensors_of_a_list_are_work(project):
    source = """
        import torch
        x, parts = torch.ones(4, dtype=torch.{0}), [torch.ones(2)] * {1}
        def typed(): return x.exp()
        def joined(): return torch.cat(parts)
    """
    project.write("lib.py", source.format("float32", 2))
    commit(project)
    project.write("lib.py", source.format("float64", 9))
    project.benchmarks("""
        import lib
        @benchmark(grid(name=["typed", "joined"]))
        def case(name): return getattr(lib, name)
    """)
    run = project.bench("bench_it.py", "--against=HEAD", "--budget=0", "--margin=5000")
    typed, joined = run.record["results"]
    assert typed["work"] == "other"
    assert "double[4]" in run.output
    if hasattr(torch._C._autograd._KinetoEvent, "structured_input_shapes"):
        assert joined["work"] == "other"
        assert "[9-tensors,18-elements]" in run.output
