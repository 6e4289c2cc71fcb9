"""The one reader of stored records, whatever an editor or a kill has done to the file."""

import codecs
import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from torchrig._records.bench import BenchRecord
from torchrig._records.files import UnreadableError
from torchrig._records.run import RunRecord
from torchrig._records.units import counted, format_size

LARGEST_RECORD = 2 * 10**9
Record = BenchRecord | RunRecord
_KINDS: dict[str, tuple[type[Record], str, str]] = {
    "torchrig-bench-run": (BenchRecord, "a benchmark run", "results"),
    "torchrig-test-run": (RunRecord, "a test run", "tests"),
}
_NEWEST_VERSION = 1
_LONGEST_TOKEN = 64
_NEXT_KEY = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_NEXT_ENTRY = re.compile(r"\s*[\[,]\s*(?=[^\s\]])")
_FOREIGN = {"traceEvents": "a trace", "machine_info": "pytest-benchmark's results"}


class NewerFormatError(UnreadableError):
    """A later torchrig wrote the file."""


class ForeignFormatError(UnreadableError):
    """The file is sound, and of another kind."""


def read_text(path: Path, largest: int = LARGEST_RECORD) -> str:
    """Return a JSON file's text, less any character that a cut has split."""
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > largest else file.read(largest + 1)
        if max(len(data), path.stat().st_size) > largest:
            raise UnreadableError(f"{path} is over the limit of {format_size(largest)}")
        return codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
    except OSError as error:
        raise UnreadableError(f"{path}: {error.strerror}") from None
    except UnicodeError as error:
        raise UnreadableError(f"{path} is not JSON in UTF-8: {error}") from None


def is_cut_short(data: bytes) -> bool:
    """Say whether faulty JSON is sound as far as it goes."""
    # msgspec calls a number, a word or an escape that has been cut malformed, so leave it out.
    tail = data[-_LONGEST_TOKEN:]
    end = len(data) - len(tail) + len(re.sub(rb"[-+.\w\\]+\Z", b"", tail))
    try:
        msgspec.json.decode(memoryview(data)[:end], type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return end > 0 and "truncated" in str(error)
    return False


def parse(text: str, path: Path) -> Any:
    if not text.strip():
        raise UnreadableError(f"{path} is empty")
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = "is cut short" if is_cut_short(text.encode()) else f"is not valid JSON: {error}"
        raise UnreadableError(f"{path} {cause}") from None


def refuse_newer(version: object, kind: str, path: Path, newest: int = _NEWEST_VERSION) -> None:
    if isinstance(version, int) and version > newest:
        ours = f"this torchrig reads up to {newest}; upgrade it"
        raise NewerFormatError(f"{path} is in version {version} of {kind}, and {ours}")


def _salvage(text: str) -> dict[str, Any]:
    """Return the fields and list entries of a record that come before the place of its cut."""
    fields: dict[str, Any] = {}
    decode = json.JSONDecoder().raw_decode
    position = 0
    with contextlib.suppress(ValueError):
        while key := _NEXT_KEY.match(text, position):
            name = key[1]
            position = key.end()
            if not text.startswith("[", position):
                fields[name], position = decode(text, position)
                continue
            entries = fields[name] = []
            while comma := _NEXT_ENTRY.match(text, position):
                entry, position = decode(text, comma.end())
                entries.append(entry)
            position = text.index("]", position) + 1
    return fields


def read(path: Path, warn: Callable[[str], object], wanted: type[Record] | None = None) -> Any:
    text = read_text(path)
    is_cut = False
    try:
        fields = parse(text, path)
    except UnreadableError:
        if not is_cut_short(text.encode()) or "version" not in (fields := _salvage(text)):
            raise
        is_cut = True
    name = fields.get("format") if isinstance(fields, dict) else None
    if not isinstance(name, str) or name not in _KINDS:
        known = [
            what for key, what in _FOREIGN.items() if isinstance(fields, dict) and key in fields
        ]
        what = f"{name!r}" if isinstance(name, str) else next(iter(known), "other JSON")
        raise UnreadableError(f"{path} holds {what}, not a run that torchrig's --json saved")
    kind, what, entries = _KINDS[name]
    if wanted not in (None, kind):
        needed = next(words for each, words, _ in _KINDS.values() if each is wanted)
        raise UnreadableError(f"{path} holds {what} ({name}), not {needed}")
    refuse_newer(fields.get("version"), name, path)
    if is_cut and not fields.get(entries):
        raise UnreadableError(f"{path} is cut short before its first whole entry")
    try:
        record = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise UnreadableError(
            f"{path} is {'cut short' if is_cut else 'damaged'}: {error}"
        ) from None
    if is_cut:
        warn(f"{path} is cut short, and holds {counted(len(fields[entries]), entries[:-1])}")
        record.complete = False
    return record
