"""The names by which a function's code could reach a variable or an attribute."""

import dis
from collections.abc import Iterator
from types import CodeType

STORED = "="
"""It stands before each name that the code may assign to."""
RUNS = ">"
"""It stands before the code's own name."""
_LONGEST_NAME = 80
_STORES = (dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"])
_SETTERS = frozenset({"setattr", "delattr", "patch", "__dict__", "vars"})


def _stored(code: CodeType) -> Iterator[str]:
    """`dis` would take several times as long as the function's first run."""
    operations = code.co_code[::2]
    arguments = code.co_code[1::2]
    for store in _STORES:
        position = -1
        while (position := operations.find(store, position + 1)) >= 0:
            is_extended = operations[position - 1] == dis.EXTENDED_ARG
            high = arguments[position - 1] << 8 if is_extended else 0
            yield code.co_names[high + arguments[position]]


def names_in(code: CodeType) -> frozenset[str]:
    texts = [each for each in code.co_consts if type(each) is str and len(each) <= _LONGEST_NAME]
    quoted = [part for each in texts for part in each.split(".")]
    stored = [*_stored(code), *([] if _SETTERS.isdisjoint(code.co_names) else quoted)]
    marked = [RUNS + code.co_name, *(STORED + each for each in stored)]
    return frozenset([*code.co_names, *quoted, *marked])
