"""The one writer of whole records and timings."""

from pathlib import Path

import msgspec

from torchrig._records.files import replace_file


def write(record: msgspec.Struct, path: Path) -> None:
    replace_file(path, msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")
