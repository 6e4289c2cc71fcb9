"""Telling whose code a frame runs."""

import sys

import pytest

from torchrig._probes.frames import describes_the_machine, is_within


def frame_in(module):
    return eval("sys._getframe()", {"__name__": module, "sys": sys})


@pytest.mark.parametrize(
    ("module", "expected"),
    [("triton", True), ("triton.runtime", True), ("triton_kernels", False), ("my.triton", False)],
)
def test_a_package_is_matched_by_its_whole_name(module, expected):
    assert is_within(frame_in(module), ("coverage", "triton")) is expected


def test_a_module_named_like_a_describer_of_the_machine_is_the_users():
    assert describes_the_machine(frame_in("platform"))
    assert not describes_the_machine(frame_in("platform_utils"))
