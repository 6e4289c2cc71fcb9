"""Writing records and timings: whole, or as a run goes."""

from pathlib import Path
from typing import IO

import msgspec

from torchrig._records.bench import BenchRecord
from torchrig._records.files import replace_file, writing_to
from torchrig._records.run import LEFT_OUT_WHEN_EMPTY


def write(record: msgspec.Struct, path: Path, *, sort_keys: bool = False) -> None:
    empty = [name for name in LEFT_OUT_WHEN_EMPTY if not getattr(record, name, True)]
    record = msgspec.structs.replace(record, **dict.fromkeys(empty, msgspec.UNSET))
    data = msgspec.json.encode(record, order="deterministic" if sort_keys else None)
    replace_file(path, msgspec.json.format(data, indent=1) + b"\n")


class Journal:
    """Keeps a file that is a whole record after each result, at a cost that does not grow.

    Each result is written over the record's ending, with a new ending after it, in one write.
    """

    def __init__(self, record: BenchRecord, path: Path) -> None:
        self._record = record
        self._path = path
        self._file: IO[bytes] | None = None
        self._opening = b""
        self._written = self._end_of_results = self._size = 0

    def update(self) -> None:
        with writing_to(self._path):
            self._update()

    def _update(self) -> None:
        frame = msgspec.json.encode(msgspec.structs.replace(self._record, results=[]))
        opening, marker, ending = frame.partition(b'"results":[')
        data = b""
        if self._file is None:  # Only now, so that a run that never starts destroys nothing.
            self._file = self._path.open("wb", buffering=0)
        if opening != self._opening:  # It seldom does, as when a case uses another device.
            self._opening = opening
            data = opening + marker
            self._written = self._end_of_results = 0
        for result in self._record.results[self._written :]:
            data += (b",\n" if self._written else b"\n") + msgspec.json.encode(result)
            self._written += 1
        self._file.seek(self._end_of_results)
        self._end_of_results += len(data)
        ending = (b"\n" + ending).ljust(self._size - self._end_of_results - 1) + b"\n"
        unwritten = data + ending
        while unwritten:  # As a disk fills up, a write falls short before one fails.
            unwritten = unwritten[self._file.write(unwritten) :]
        self._size = self._end_of_results + len(ending)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
