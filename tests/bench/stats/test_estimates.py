import mpmath
import pytest

from torchrig._bench.stats.estimates import students_t


@pytest.mark.parametrize(
    ("freedom", "rate", "tabled"),
    [
        (1, 0.05, 12.706),
        (2, 0.01, 9.925),
        (10, 0.001, 4.587),
        (1000, 0.05, 1.962),
        (1e9, 0.05, 1.96),
    ],
)
def test_the_printed_tables(freedom, rate, tabled):
    assert students_t(freedom, rate) == pytest.approx(tabled, abs=5e-4)


@pytest.mark.parametrize("freedom", [1, 2.5, 7, 95, 150, 151, 4000])
@pytest.mark.parametrize("rate", [0.05, 1e-4, 1e-9])
def test_the_tails_beyond_it_hold_the_rate(freedom, rate):
    def density(t):
        return (1 + t * t / freedom) ** (-(freedom + 1) / 2) / mpmath.beta(0.5, freedom / 2)

    t = students_t(freedom, rate)
    tails = 2 * mpmath.quad(density, [t, 2 * t, 100 * t, mpmath.inf]) / freedom**0.5
    assert float(tails) == pytest.approx(rate, rel=0.01 if freedom > 150 else 1e-5)
