"""Compiling one of this folder's C files, once for each content and kind of machine."""

import contextlib
import os
import sys
import zlib
from pathlib import Path

from torchrig._records.files import users_cache

_HERE = Path(__file__).parent
_FLAGS = ("-O2", "-shared", "-fPIC", "-fexceptions", "-static-libgcc", "-pthread")
_MOST_SECONDS = 60


class UnavailableError(Exception):
    """The library cannot be had here. The message says why."""


def _compile(source: Path, library: Path) -> None:
    import shlex
    import subprocess

    compiler = os.environ.get("CC") or "cc"
    unfinished = library.with_name(f"{library.name}.{os.getpid()}")
    # Under a preloaded AddressSanitizer, the compiler's own leaks would fail it.
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        command = [*shlex.split(compiler), *_FLAGS, "-o", str(unfinished), str(source), "-ldl"]
        subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_MOST_SECONDS,
            check=True,
        )
        unfinished.replace(library)
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UnavailableError(f"it needs a C compiler, and {compiler} failed: {said}") from None
    except (OSError, ValueError, subprocess.TimeoutExpired):
        why = f"it needs a C compiler, and {compiler} cannot be run; install one, or set $CC"
        raise UnavailableError(why) from None
    finally:
        unfinished.unlink(missing_ok=True)


def _c_library() -> str | None:
    """Name its version, since machines may share a home. Only glibc tells it."""
    with contextlib.suppress(OSError, ValueError):
        return os.confstr("CS_GNU_LIBC_VERSION")
    return None


def _folders() -> list[Path]:
    return [_HERE / "__pycache__", users_cache() / "native"]


def is_built_here(file: Path) -> bool:
    """Say whether a library is one of torchrig's own, and so none of a project's."""
    return any(file.parent == folder.resolve() for folder in _folders())


def library(name: str) -> Path:
    """Return the compiled `name`.c. It is kept as bytecode is, or else in the user's cache."""
    if sys.platform != "linux":
        raise UnavailableError("it needs Linux")
    source = _HERE / f"{name}.c"
    system = os.uname().machine, _c_library(), _FLAGS
    content = source.read_bytes() + ascii(system).encode()
    file_name = f"{name}-{zlib.crc32(content):08x}{zlib.adler32(content):08x}.so"
    folders = _folders()
    for folder in folders:
        if os.path.exists(folder / file_name):
            return folder / file_name
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
        if os.access(folder, os.W_OK):
            _compile(source, folder / file_name)
            return folder / file_name
    raise UnavailableError(f"it must compile a library, and {folders[-1]} cannot be written")
