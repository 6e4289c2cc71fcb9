"""How a process's end is put in words."""

import pytest

from torchrig._records.ending import Ending


@pytest.mark.parametrize(
    ("status", "stacks", "words"),
    [
        (0xC0000005, "", "was ended by exception 0xC0000005 (EXCEPTION_ACCESS_VIOLATION)"),
        (0xC00000FD, "", "was ended by exception 0xC00000FD (EXCEPTION_STACK_OVERFLOW)"),
        (0xC0DEC0DE, "", "exited with code 0xC0DEC0DE"),
        (3, "Fatal Python error: Aborted\n\nCurrent thread", "exited with status 3 (Aborted)"),
        (3, "", "exited with status 3"),
        (0, "", "exited with status 0"),
    ],
)
def test_a_status_is_named(status, stacks, words):
    headline = Ending("exit", status, stacks=stacks).headline("call")
    assert headline == f"crashed in call: the process {words}"
