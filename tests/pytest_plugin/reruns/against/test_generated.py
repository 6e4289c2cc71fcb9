"""Generated changes: `--against` beside plain pytest in two separate clones."""

import extensions
import pytest
import two_commits


@extensions.needs_a_compiler
@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
@pytest.mark.parametrize("seed", [*range(10), 1119, 1302])
def test_the_gate_passes_exactly_the_old_failures(project, seed):
    _, wrong = two_commits.compare(project, seed)
    assert not wrong, wrong
