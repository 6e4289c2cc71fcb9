"""Keeping credentials that were given as arguments out of records, pages and commands."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial

from torchrig._records import shell

MASK = "***"
_SHORTEST_IN_A_TEXT = 8
_ALWAYS = re.compile(
    r"secret|passw(or)?d|passphrase|credential|api_?key|access_?key|authorization|cookie"
    r"|(^|_)(db|user|admin|proxy)_?pass$"
)
_AT_THE_END = re.compile(r"token$|(^|_)(key|auth|pat|pwd|sig|signature)$|(^|_)token_for_")
# In a model's tests, a token is as often a piece of text, and a key a dictionary's.
_INNOCENT = re.compile(
    r"(^|_)(pad|bos|eos|unk|sep|cls|mask|stop|start|end|first|last|next|per"
    r"|sort|cache|group|primary|config|state|dict|input|output|label|data)_?(token|key)$"
)
_IN_A_URL = re.compile(r"(?<=://)([^/\s:]*:(?!\d+/)\S+|[^/\s]+)(?=@)")
_IN_A_HEADER = re.compile(r"""\b(?:authorization|cookie): *([^"'\n]+)""", re.IGNORECASE)
_AFTER_A_SCHEME = re.compile(r"\b((?:Bearer|Basic) +)([\w.~+/=-]{8,})")
# A separator ends a value only if another name follows.
_NAMED_VALUE = re.compile(
    r"""([\w.-]+)(=["']?|["']: *["']|: +)(?=((?:[^\s"'&;,]|[&;,](?![\w.-]+=|\s|$))+))"""
)
_WELL_KNOWN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{30,}"
    r"|(AKIA|ASIA)[A-Z0-9]{16}|xox[a-z]-[\w-]{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
)

Hide = Callable[[str, str], str]
"""Gets a name for a credential, and its value. Returns what is to stand in its place."""


def _in_lower_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).strip("_").lower()


def names_a_credential(name: str) -> bool:
    name = _in_lower_case(name)
    if _ALWAYS.search(name):
        return True
    return bool(_AT_THE_END.search(name)) and not _INNOCENT.search(name)


def _is_a_path(word: str) -> bool:
    return os.path.exists(word.partition("::")[0])


def _in_variables() -> dict[str, str]:
    """Return the environment's credentials, each with its variable's name."""
    return {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_IN_A_TEXT
        and name.isidentifier()
        and names_a_credential(name)
        and not _is_a_path(value)
    }


def _spans(text: str) -> Iterable[tuple[int, int, str]]:
    """Yield where each credential inside a word begins and ends, and a name for it."""
    for found in _IN_A_URL.finditer(text):
        yield *found.span(), "url_credentials"
    for found in _IN_A_HEADER.finditer(text):
        yield *found.span(1), "authorization"
    for found in _AFTER_A_SCHEME.finditer(text):
        yield *found.span(2), "token"
    for found in _NAMED_VALUE.finditer(text):
        if names_a_credential(found[1]) and not _is_a_path(found[3]):
            yield *found.span(3), found[1]
    for found in _WELL_KNOWN.finditer(text):
        yield *found.span(), "token"
    for value, name in _in_variables().items():
        for found in re.finditer(re.escape(value), text):
            yield *found.span(), name


def masked_text(text: str, hide: Hide = lambda name, value: MASK) -> str:
    pieces = []
    position = 0
    for start, end, name in sorted(_spans(text), key=lambda span: (span[0], -span[1])):
        if start >= position:
            pieces += [text[position:start], hide(name, text[start:end])]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def masked(arguments: Iterable[str], hide: Hide = lambda name, value: MASK) -> list[str]:
    """Replace what looks like a credential, by its option's name or by its own shape."""
    words = []
    awaiting_value = ""
    for word in arguments:
        flag, has_value, value = word.partition("=")
        is_telling = flag.startswith("--") and names_a_credential(flag)
        if _is_a_path(word):
            words.append(word)
        elif awaiting_value and not word.startswith("-"):
            words.append(hide(awaiting_value, word))
        elif is_telling and value and not _is_a_path(value):
            words.append(f"{flag}={hide(flag, value)}")
        else:
            words.append(masked_text(word, hide))
        awaiting_value = flag if is_telling and not has_value else ""
    return words


def masking_those_in(arguments: Iterable[str]) -> Callable[[str], str] | None:
    """Return what masks these arguments' credentials in a text, such as a traceback's variables."""
    values: set[str] = set()

    def note(name: str, value: str) -> str:
        values.update([value, *re.split(r"[ :]", value)[-1:]])
        return MASK

    masked(arguments, note)
    telling = sorted((each for each in values if len(each) >= _SHORTEST_IN_A_TEXT), key=len)
    if not telling:
        return None
    return partial(re.compile("|".join(map(re.escape, reversed(telling)))).sub, MASK)


def for_a_shell(arguments: Iterable[str]) -> str:
    """Join arguments into a command that takes each credential from a variable, or fails."""
    variables = _in_variables()

    def mark(name: str, value: str) -> str:
        if value not in variables:
            variable = _in_lower_case(name).upper().lstrip("0123456789")
            while variable in variables.values():
                variable += "_2"
            variables[value] = variable
        return f"\0{variables[value]}\0"

    def quote(word: str) -> str:
        pieces = word.split("\0")
        if len(pieces) == 1:
            return shell.quote(word)
        return shell.with_variables(pieces[::2], pieces[1::2])

    return " ".join(map(quote, masked(arguments, mark)))
