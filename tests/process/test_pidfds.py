"""Descriptors for processes, in a Python that was built without them, as conda's is."""

import _signal
import os
import select
import signal
import subprocess

import pytest

from torchrig._process import pidfds


def test_they_come_from_the_kernel_itself(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(_signal, "pidfd_send_signal", raising=False)
    assert pidfds.are_available()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        descriptor = pidfds.of(child.pid)
        assert select.select([descriptor], [], [], 0)[0] == []
        pidfds.send_signal(descriptor, signal.SIGTERM)
        assert select.select([descriptor], [], [])[0] == [descriptor]
    assert child.returncode == -signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        pidfds.send_signal(descriptor, signal.SIGTERM)
    os.close(descriptor)
