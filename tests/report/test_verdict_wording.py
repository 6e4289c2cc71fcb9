import pytest
from records import bench_record, result

from torchrig._records.bench import Comparison
from torchrig._report import markdown
from torchrig._report.terminal import bench_table


@pytest.mark.parametrize(
    ("verdicts", "word"),
    [
        ([None], "nothing was compared"),
        (["inconclusive"], "inconclusive"),
        (["same", "inconclusive"], "passed"),
    ],
)
def test_a_comparison_that_decided_nothing_has_not_passed(verdicts, word):
    wide = {"ratio": 1.0, "ratio_low": 0.5, "ratio_high": 2.0}
    results = [result(f"f{n}", verdict=each, **wide) for n, each in enumerate(verdicts)]
    record = bench_record(results, comparison=Comparison(kind="ref", baseline="main"))
    assert markdown.comment(record).splitlines()[0].endswith(f": {word}")
    assert any("--threads 1" in note for note in bench_table.notes(record)) == any(verdicts)
