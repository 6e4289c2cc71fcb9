"""Taking what an import writes to a standard stream, native code included."""

import contextlib
import os
import sys
import tempfile


class Output:
    """Takes what is written to one of the standard streams."""

    def __init__(self, name: str, descriptor: int, held: contextlib.ExitStack) -> None:
        self.name = name
        self._stream = getattr(sys, name)
        self._file = held.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._taken = 0
        usual = os.dup(descriptor)
        held.callback(os.close, usual)
        held.callback(os.dup2, usual, descriptor)
        held.callback(setattr, sys, name, self._stream)
        os.dup2(self._file.fileno(), descriptor)

    def take(self) -> str:
        self._stream.flush()
        size = self._file.tell() - self._taken
        data = os.pread(self._file.fileno(), size, self._taken) if size else b""
        self._taken += size
        return data.decode(errors="replace")
