"""Spelling a command for the user's shell: a POSIX one, or on Windows PowerShell and cmd."""

import re
import shlex
import sys
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w./\\:=+-]+")
_DOTTED_FLAG = re.compile(r"-\w.*[.:]")
"""PowerShell would split such a word."""
_LIVE_IN_DOUBLE_QUOTES = re.compile(r"[$`\"%!\u201c-\u201e\r\n]|\\$")
_SINGLE_QUOTE = re.compile("['\u2018-\u201b]")


def quote_for_windows(word: str) -> str:
    """Double quotes suit both shells. A word that either would expand gets PowerShell's quotes."""
    if _PLAIN_ON_WINDOWS.fullmatch(word) and not _DOTTED_FLAG.match(word):
        return word
    if _LIVE_IN_DOUBLE_QUOTES.search(word):
        return "'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", word) + "'"
    return f'"{word}"'


def quote(word: str) -> str:
    return quote_for_windows(word) if sys.platform == "win32" else shlex.quote(word)


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def with_variables(texts: list[str], names: list[str]) -> str:
    """Spell one word that has a variable's value between each two of these texts."""
    if sys.platform == "win32":
        escaped = [re.sub('[$`"\u201c-\u201e]', r"`\g<0>", text) for text in texts]
        values = [f"${{env:{name}}}" for name in names]
        return '"' + "".join(map(str.__add__, escaped, [*values, ""])) + '"'
    quoted = [shlex.quote(text) if text else "" for text in texts]
    values = [f'"${{{name}:?}}"' for name in names]
    return "".join(map(str.__add__, quoted, [*values, ""]))
