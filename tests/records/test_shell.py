"""Words in printed commands, as Windows' shells need them."""

import pytest

from torchrig._records.shell import quote_for_windows, with_variables


@pytest.mark.parametrize(
    ("word", "spelled"),
    [
        (r"tests\test_a.py::test_b", r"tests\test_a.py::test_b"),
        ("--timeout=0.5", "--timeout=0.5"),
        ("test_a.py::test_b[a b&c|d]", '"test_a.py::test_b[a b&c|d]"'),
        ("a,b", '"a,b"'),
        ("-pno:randomly", '"-pno:randomly"'),
        ("", '""'),
        ("test[$(whoami)]", "'test[$(whoami)]'"),
        ("test[it's %PATH%]", "'test[it''s %PATH%]'"),
        ('test["]', "'test[\"]'"),
    ],
)
def test_a_word_stays_one_word_and_stays_text(word, spelled):
    assert quote_for_windows(word) == spelled


@pytest.mark.windows
def test_a_credential_comes_from_powershells_variable():
    assert with_variables(["--url=$a", "@b"], ["TOKEN"]) == '"--url=`$a${env:TOKEN}@b"'
