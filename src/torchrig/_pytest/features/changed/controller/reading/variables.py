"""Digests of the environment's variables, from which no secret's value can be guessed."""

import contextlib
import functools
import hashlib
import mmap
import os
import re
import secrets
from collections.abc import Callable, Container
from pathlib import Path

from torchrig._pytest.features.changed.controller.reading import tables
from torchrig._pytest.features.changed.controller.reading.words import digest
from torchrig._records import credentials
from torchrig._records.files import users_cache
from torchrig._records.inputs import Input, Kind, is_ambient

_OF_TORCH = re.compile(
    r"(PY)?TORCH(?!RIG)|CUDA_(?!VISIBLE|HOME|PATH)|CUBLAS|CUDNN|NCCL|NVIDIA_TF32|TRITON|MKL|ATEN"
    r"|ONEDNN|DNNL|HIP_(?!VISIBLE)|MIOPEN|GLOO|LD_PRELOAD|LC_ALL$|TZ$"
    r"|PYTHON(HASHSEED|OPTIMIZE|WARNINGS|DEVMODE|UTF8)|PYTEST_(PLUGINS|DISABLE)"
)
_OF_A_SETTING = re.compile(
    r"^(LANG|LC_)|(^|_)(TIMEOUT|SIZE|PORT|SEED|THREADS|NUM|MAX|MIN|LIMIT|LEVEL|VERSION|ARCH)(_|$)"
)
_A_PLACE = re.compile(r"/|https?://")
_COMMON_VALUE = re.compile(r"\d{0,3}|true|false|yes|no|on|off|none|auto|cpu|cuda", re.IGNORECASE)
_KEY_BYTES = 32
_KEYED = "~"


@functools.cache
def _key() -> bytes:
    """Return this user's own key, which never leaves their cache folder."""
    path = users_cache() / ".key"
    key = secrets.token_bytes(_KEY_BYTES)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if len(stored) == _KEY_BYTES:
            return stored
    return key


def keyed(plain_digest: str) -> str:
    """Return a digest that can be checked only where it was made."""
    return _KEYED + hashlib.blake2b(plain_digest.encode(), digest_size=8, key=_key()).hexdigest()


def stands_for(stored: str, plain_digest: str) -> bool:
    return stored == (keyed(plain_digest) if stored.startswith(_KEYED) else plain_digest)


class Variables:
    """The environment as the run began. A value that a stranger could not know gets the key."""

    def __init__(self, root: Path, project_words: Callable[[], Container[str]]) -> None:
        self._values = dict(os.environ)
        self._root = root
        self._project_words = project_words

    def _plain(self, name: str) -> str:
        value = self._values.get(name)
        return "" if value is None else digest(value.replace(str(self._root), "<root>"))

    def _is_public(self, name: str) -> bool:
        """Say whether to guess it would tell nothing that the project's own files do not."""
        value = self._values.get(name)
        if value is None:
            return True
        if credentials.names_a_credential(name) or credentials.masked_text(value) != value:
            return False
        if _OF_TORCH.match(name) or _OF_A_SETTING.search(name) or _A_PLACE.match(value):
            return True
        rare = [each for each in re.split(r"\W+", value) if not _COMMON_VALUE.fullmatch(each)]
        return all(each in self._project_words() for each in rare)

    def _to_store(self, name: str) -> str:
        return self._plain(name) if self._is_public(name) else keyed(self._plain(name))

    def _named_in(self, library: str) -> list[str]:
        names = [name for name in self._values if not is_ambient(name)]
        with (
            contextlib.suppress(OSError, ValueError),
            (self._root / library).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            if content.find(b"getenv") >= 0:
                return [name for name in names if content.find(os.fsencode(name) + b"\0") >= 0]
        return []

    def _covered_by(self, what: Input) -> list[str]:
        if what.kind is Kind.VARIABLES and what.name:
            return [name for name in self._values if name.startswith(what.name)]
        if what.kind is Kind.VARIABLES:
            return [name for name in self._values if not is_ambient(name)]
        if what.name:
            return self._named_in(what.name)
        return list(filter(_OF_TORCH.match, self._values))

    def digest(self, what: Input) -> str:
        if what.kind is Kind.VARIABLE:
            return self._to_store(what.name)
        return tables.packed({name: self._to_store(name) for name in self._covered_by(what)})

    def changed(self, what: Input, then: str) -> list[str]:
        """List the variables that are not as they were."""
        if what.kind is Kind.VARIABLE:
            table = {what.name: then}
            names = {what.name}
        else:
            table = tables.unpacked(then)
            names = {*table, *self._covered_by(what)}
        return sorted(
            each for each in names if not stands_for(table.get(each, ""), self._plain(each))
        )
