"""Writing the files that a run leaves."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_TELLING_SUFFIXES = (".csv", ".html", ".ini", ".ipynb", ".json", ".md", ".toml", ".xml")


class UnreadableError(ValueError):
    """A stored file cannot be read. The message names the file and the cause, in one line."""


def output_file(value: object, suffix: str = ".json") -> Path:
    """Check, before any work is done, that a file of this kind could be written here."""
    path = Path(str(value)).expanduser().absolute()
    # A flag that was taken for a switch swallows the first input.
    is_foreign = path.suffix in _TELLING_SUFFIXES and path.suffix != suffix and path.is_file()
    if is_foreign or path.suffix == ".py" or ".py::" in str(path):
        raise ValueError(f"{value!r} looks like an input; name a {suffix} file to write")
    if path.is_dir() or str(value).endswith(("/", os.sep)):
        raise ValueError(f"{value!r} is a folder, not a file")
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if nearest != path and not nearest.is_dir():
        raise ValueError(f"cannot write {value!r}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise ValueError(f"cannot write {value!r}: no permission for {nearest}")
    if nearest != path:
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError:
            raise ValueError(f"cannot write {value!r}: {nearest} takes no new files") from None
    return path


def output_folder(value: object) -> Path:
    """Check that files could be written in this folder, which need not exist yet."""
    path = Path(str(value)).expanduser().absolute()
    try:
        output_file(path / "any")
    except ValueError as error:
        raise ValueError(f"cannot write in {value!r}: {str(error).rpartition(': ')[2]}") from None
    return path


def keep_apart(inputs: Iterable[Path | None], outputs: Mapping[str, Path | None]) -> None:
    """Refuse to write over an input, or twice to one file. `outputs` are by their flags."""

    def identity(path: Path) -> object:
        return path.stat()[stat.ST_INO : stat.ST_DEV + 1] if path.exists() else path.resolve()

    read = set(map(identity, filter(None, inputs)))
    written: dict[object, str] = {}
    for flag, path in outputs.items():
        if path is None or (path.exists() and not path.is_file()):  # Such as /dev/null.
            continue
        if identity(path) in read:
            raise ValueError(f"{flag}: {path} is being read, and would be overwritten")
        first = written.setdefault(identity(path), flag)
        if first != flag:
            raise ValueError(f"{first} and {flag} both name {path}; give each a file of its own")


def is_our_output(path: Path) -> bool:
    """Say whether standard output or error goes to this file."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


def printable(text: str) -> str:
    """Spell out lone surrogates, which no UTF-8 file or terminal takes."""
    return text.encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make its folder, and name it in any error: that of a full disk names no file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def replace_file(path: Path, data: bytes) -> None:
    """Replace `path` in one step, so that a failure leaves the older file whole."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        with writing_to(path):
            path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with writing_to(path):
            with partial.open("wb") as file:
                if path.exists():  # Before the data, which may be private.
                    shutil.copymode(path, partial)
                file.write(data)
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def users_cache() -> Path:
    parent = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(parent, "torchrig").resolve()
