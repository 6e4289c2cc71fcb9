"""What the command asked for: which cases, and how to measure them."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from torchrig._probes import devices, machine
from torchrig._records.bench import DEFAULT_MARGIN

_OPERATORS = ("and", "or", "not", "(", ")")


class BadInputError(Exception):
    """A fault in a benchmark file or an argument; the message names the place and the cause."""

    importers: tuple[str, ...] = ()
    """Where an import failed: the other files that were running."""


@functools.cache
def keyword_matcher(expression: str) -> Callable[[str], bool]:
    """Read `-k`: pieces of an id, joined by and, or, not and parentheses, in any case."""
    tokens: list[str] = []
    for word in expression.split():
        closing = 0
        # Ids hold parentheses too, but always in pairs.
        while word.startswith("(") and word.count("(") > word.count(")"):
            tokens.append("(")
            word = word[1:]
        while word.endswith(")") and word.count(")") > word.count("("):
            word = word[:-1]
            closing = closing + 1
        if word:
            tokens.append(word)
        tokens += [")"] * closing
    code = " ".join(each if each in _OPERATORS else f"({each.lower()!r} in id)" for each in tokens)
    try:
        if re.search(r"\) \(|\( \)", re.sub(r"\((['\"]).*?\1 in id\)", "()", code)):
            raise SyntaxError
        matcher: Callable[[str], bool] = eval(f"lambda id: {code or True}")
    except SyntaxError:
        raise BadInputError(f"-k {expression!r}: join words with and, or and not") from None
    return lambda text: matcher(text.lower())


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which cases are wanted."""

    keyword: str = ""
    tags: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    compilers: tuple[str, ...] = ()
    only: str | None = None
    """One case's id."""
    # For operator_benchmark files alone.
    operators: tuple[str, ...] = ()
    first_letters: frozenset[str] = frozenset()
    test_name: str | None = None
    forward_only: bool = False
    jit: bool = False

    def wants_id(self, case_id: str) -> bool:
        return self.only in (None, case_id) and keyword_matcher(self.keyword)(case_id)

    def wants_device(self, device: str) -> bool:
        return not self.devices or bool({device, device.partition(":")[0]} & {*self.devices})


@dataclass(frozen=True, kw_only=True)
class Method:
    """How each case is measured."""

    check: bool = False
    sanitize: bool = False
    threads: int = 0
    mkl_threads: int = 0
    timeout: float = 0
    max_memory: int = 0
    budget: float = 0.35
    """Seconds after which a case starts no further process."""
    comparing_budget: float = 2.7
    """Seconds for a case that needs a verdict, on average."""
    margin: float = DEFAULT_MARGIN
    fewest_processes: int = 3
    block_length: int | None = None
    warmup_calls: int | None = None
    least_measured: float = 0
    traces: str | None = None
    bisects: bool = False

    def environment(self) -> dict[str, str]:
        # One hash seed, so that cases made from sets come in one order in every process.
        env = {"PYTHONHASHSEED": "0", **os.environ}
        cores = machine.usable_cores()
        if cores != os.cpu_count():
            env.setdefault("OMP_NUM_THREADS", str(cores))
        if self.threads:
            env["OMP_NUM_THREADS"] = str(self.threads)
        if self.mkl_threads:
            env["MKL_NUM_THREADS"] = str(self.mkl_threads)
        return env | devices.current.environment([])
