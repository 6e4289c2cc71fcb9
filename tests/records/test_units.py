import pytest

from torchrig._records.units import format_size, parse_duration, parse_memory_cap


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1GB", 10**9),
        ("1 GiB", 2**30),
        ("1g", 2**30),
        ("1.5gb", 1_500_000_000),
        (" 512Mi ", 2**29),
        ("2\u00a0GB", 2 * 10**9),
        (4e9, 4 * 10**9),
        ("none", 0),
    ],
)
def test_sizes(text, size):
    assert parse_memory_cap(text) == size


@pytest.mark.parametrize(("text", "seconds"), [("30", 30), (0.5, 0.5), ("2m", 120), ("50ms", 0.05)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_memory_cap, parse_duration])
@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1e999", "1,5", "GB", "1 parsec", True])
def test_nonsense_is_refused_by_name(parse, text):
    with pytest.raises(ValueError, match="is not a"):
        parse(text)


def test_sizes_print_with_three_digits():
    sizes = (4, 999, 999_600, 1_048_576)
    assert list(map(format_size, sizes)) == ["4 B", "999 B", "1 MB", "1.05 MB"]
