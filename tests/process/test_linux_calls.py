"""Calls to Linux, in a Python that was built without them, as conda's is."""

import _signal
import os
import select
import signal
import subprocess

import pytest

from torchrig._process import linux_calls


def test_descriptors_for_processes_come_from_the_kernel_itself(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(_signal, "pidfd_send_signal", raising=False)
    assert linux_calls.has_pidfds()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        descriptor = linux_calls.pidfd_open(child.pid)
        assert select.select([descriptor], [], [], 0)[0] == []
        linux_calls.pidfd_send_signal(descriptor, signal.SIGTERM)
        assert select.select([descriptor], [], [])[0] == [descriptor]
    assert child.returncode == -signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        linux_calls.pidfd_send_signal(descriptor, signal.SIGTERM)
    os.close(descriptor)


def test_a_file_in_memory_does_too(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(linux_calls.memfd_create("test"), "r+b", buffering=0) as file:
        file.write(b"kept")
        assert os.pread(file.fileno(), 4, 0) == b"kept"
        assert not os.get_inheritable(file.fileno())
