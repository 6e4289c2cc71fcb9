"""The one writer of whole records and timings."""

from pathlib import Path

import msgspec

from torchrig._records.files import replace_file


def write(record: msgspec.Struct, path: Path, *, sort_keys: bool = False) -> None:
    data = msgspec.json.encode(record, order="deterministic" if sort_keys else None)
    replace_file(path, msgspec.json.format(data, indent=1) + b"\n")
