"""`--tolerances`."""

import cmath
import math
from random import Random

import pytest
import torch

from torchrig._pytest.features.tolerances import comparisons as tolerances
from torchrig._pytest.features.tolerances.shares import round_up


def by_remark(project, run):
    """Each line of the test file that is expected in the record has a comment."""
    lines = (project.path / "test_it.py").read_text().splitlines()
    assert {each["line"].partition(":")[0] for each in run.record["tolerances"]} == {"test_it.py"}
    return {
        lines[int(each["line"].partition(":")[2]) - 1].rpartition("  # ")[2]: (
            round(each["used"], 2),
            each["vacuous"],
        )
        for each in run.record["tolerances"]
    }


def test_each_kind_of_assertion_at_the_tests_own_line(project):
    project.write(
        "checking.py",
        """
        import torch
        def same(a, b): torch.testing.assert_close(a, b, rtol=0, atol=1)
        def is_settled(a): return 1 if torch.allclose(a, a) else 0
    """,
    )
    project.tests("""
        import checking, numpy, torch
        from torch import allclose
        a, b, loose = torch.tensor([10.0, 20.0]), torch.tensor([10.0, 20.25]), {"rtol": 0, "atol": 1}
        def test_kinds():
            torch.testing.assert_close({"k": [a, 5.5]}, {"k": [b, 5.0]}, **loose)  # nested
            assert allclose(a, b, **loose)  # function
            assert a.allclose(b, **loose)  # method
            numpy.testing.assert_allclose(a.numpy(), b.numpy(), **loose)  # numpy
            assert numpy.allclose(a, b, **loose)  # numpy's allclose
            assert [10, 20] == pytest.approx([10, 20.25], abs=1)  # approx
            checking.same(a, b)  # helper
            torch.testing.assert_close(a * 1e-9, b * 1e-9)  # vacuous
            torch.testing.assert_close(a * 0 + 0.5, a * 0, **loose)  # expects zeros
            assert checking.is_settled(a)
        def test_expected_to_be_false():
            assert not torch.allclose(a, b)
            assert 1 != pytest.approx(2)
            with pytest.raises(AssertionError): torch.testing.assert_close([a, a], [a, b])
        def test_wrongly_true(): assert not torch.allclose(a, a * (1 + 9e-6))
        def test_fails(): torch.testing.assert_close(a, b, rtol=0, atol=0.125)  # fails
    """)
    run = project.rig("--tolerances", f"--html={project.scratch / 'page.html'}")
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "failed"]
    quarters = ("function", "method", "numpy", "numpy's allclose", "approx", "helper")
    assert by_remark(project, run) == dict.fromkeys(quarters, (0.25, False)) | {
        "nested": (0.5, False),
        "vacuous": (0, True),
        "expects zeros": (0.5, False),
        "fails": (2, False),
    }
    assert "1 vacuous line, where zeros would pass too" in run.output


def test_pytorchs_own_test_case(project):
    pytest.importorskip("expecttest")
    project.tests("""
        import torch
        from torch.testing._internal.common_utils import TestCase
        class TestIt(TestCase):
            def test_it(self):
                self.assertEqual(torch.ones(2) * 3, torch.ones(2) * 3.5, rtol=0, atol=1)  # equal
                self.assertNotEqual(torch.ones(2), torch.zeros(2))
    """)
    assert by_remark(project, project.rig("--tolerances")) == {"equal": (0.5, False)}


@pytest.mark.torchscript
def test_scripts_subclasses_and_compiled_code_see_no_change(project):
    project.tests("""
        import torch
        from torch._dynamo.utils import counters
        x = torch.ones(3)
        def check(x):
            y = x.sin()
            torch.testing.assert_close(y, y)
            return y.cos() * torch.allclose(y, y)
        def scripted(x: torch.Tensor): return torch.allclose(x, x)
        class Odd(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return "seen" if func is torch.allclose else NotImplemented
        def test_it():
            for _ in range(3): torch.compile(check, backend="eager")(x)
            note([counters["frames"], counters["stats"], sum(counters["graph_break"].values())])
            assert torch.jit.script(scripted)(x)
            assert torch.allclose(Odd([1.0]), x) == "seen"
    """)
    for flags in ([], ["--tolerances", "--seeds=1"]):
        project.rig(*flags).assert_passed(1)
    plain, watched = project.notes()
    assert plain == watched


def test_with_seeds_it_warns_before_any_has_failed(project):
    project.tests("""
        import torch
        def test_it():
            note((noise := torch.rand(1) * 0.95).item())
            torch.testing.assert_close(5 + noise, torch.tensor([5.0]), rtol=0, atol=1)
    """)
    run = project.rig("--tolerances", "--seeds=9", "--seed=0")
    shares, (entry,) = sorted(project.notes()), run.record["tolerances"]
    assert (entry["median"], entry["used"]) == pytest.approx((shares[4], shares[-1]), abs=1e-5)
    assert (run.status, "rtol=0, atol=2 would leave room" in run.output) == (0, True), run.output


def directly(actual, expected, rtol, atol):
    def share(a, b):
        if a == b or (cmath.isnan(a) and cmath.isnan(b)):
            return 0
        allowed = atol + rtol * abs(b)
        return (
            abs(a - b) / allowed
            if allowed and cmath.isfinite(a) and cmath.isfinite(b)
            else math.inf
        )

    return max(map(share, actual.tolist(), expected.tolist()))


def test_shares_equal_a_direct_computation(project):
    """In nested containers, through the real `assert_close` and `assert_allclose`."""
    draw, cases = Random(0), []
    dtypes = [
        torch.half,
        torch.bfloat16,
        torch.float,
        torch.double,
        torch.cfloat,
        torch.cdouble,
        torch.int32,
    ]
    for _ in range(300):
        dtype, size = draw.choice(dtypes), draw.choice([0, 1, 5])
        odd = [math.nan, math.inf, -math.inf] * (dtype != torch.int32) * (draw.random() < 0.3)
        values = [
            draw.choice([0, *odd, *(draw.uniform(-9, 9) for _ in range(3))]) for _ in range(size)
        ]
        moved = [
            v + draw.uniform(-1, 1) if draw.random() < 0.9 else draw.choice([1, *odd])
            for v in values
        ]
        pair = [torch.tensor(each, dtype=torch.double).to(dtype) for each in (moved, values)]
        pair = [each + 0.5j for each in pair] if dtype.is_complex else pair
        cases.append((*pair, draw.choice([0, 0.1, 0.5]), draw.choice([0.01, 1, 5])))
    torch.save(cases, project.path / "cases.pt")
    run = project.python("""
        import contextlib, numpy, torch
        from helpers import note
        from torchrig._pytest.features.tolerances.comparisons import Watch
        heard = []
        watch = Watch(lambda found, *_: heard.append(found.used))
        for a, b, rtol, atol in torch.load("cases.pt"):
            given = {"rtol": rtol, "atol": atol, "equal_nan": True}
            with contextlib.suppress(AssertionError):
                torch.testing.assert_close({"k": [(a,)]}, {"k": [(b,)]}, **given)
            torch.allclose(a, b, **given)
            if a.dtype != torch.bfloat16: numpy.allclose(a.numpy(), b.numpy(), **given)
            note(heard)
            heard.clear()
    """)
    assert run.status == 0, run.output
    for case, heard in zip(cases, project.notes(), strict=True):
        count = (2 if case[0].dtype == torch.bfloat16 else 3) * bool(len(case[0]))
        assert heard == [pytest.approx(directly(*case), rel=0.02) for _ in range(count)], case


def test_a_large_tensor_is_measured_whole():
    expected = torch.ones(600_000)
    (actual := expected.clone())[-1] = 1.5
    assert tolerances.of_tensors(actual, expected, 0, 1, True).used == 0.5


def test_round_tolerances():
    assert [*map(round_up, (0, 1e-5, 1.1e-5, 0.21, 7))] == [0, 1e-5, 2e-5, 0.5, 10]


def test_isclose_is_measured_and_nan_beside_nan_is_vacuous(project):
    project.tests("""
        import numpy, torch
        def test_it():
            one, nans = torch.ones(3, dtype=torch.float64), torch.full((3,), torch.nan)
            assert torch.isclose(one + 0.25, one, rtol=0, atol=0.5).all()
            assert numpy.isclose(1.125, 1, rtol=0, atol=0.5)
            assert not one.isclose(one + 1).any()
            torch.testing.assert_close(nans, nans, equal_nan=True)
            numpy.testing.assert_allclose(nans.numpy(), nans.numpy())
            assert float("nan") == pytest.approx(float("nan"), nan_ok=True)
            assert torch.allclose(*[torch.cat([nans, one])] * 2, equal_nan=True)
            assert torch.compile(torch.isclose, backend="aot_eager", fullgraph=True)(one, one).all()
    """)
    run = project.rig("--tolerances")
    run.assert_passed(1)
    found = {int(each["line"].split(":")[1]): each for each in run.record["tolerances"]}
    assert (found[8]["used"], found[9]["used"], 10 in found) == (0.5, 0.25, False)
    assert sorted(line for line, each in found.items() if each["vacuous"]) == [11, 12, 13]
