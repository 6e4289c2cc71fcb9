"""The options, described once for the command, pytest's flags and its configuration file."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torchrig._records.files import output_file, output_folder
from torchrig._records.units import parse_duration, parse_memory_cap

if TYPE_CHECKING:
    from torchrig._records.shards import Shard
    from torchrig._records.timings import Timings

DEFAULT_TIMEOUT = 300.0
LONGEST_BY_DEFAULT = 1800.0
"""With no limit given, a test that keeps working may pass the first of these, up to the second."""
_MOST_SHARDS = _MOST_SEEDS = 10_000
MOST_RANKS = 64
ISOLATIONS = ("worker", "file", "test")
_STARTS = ("auto", "fork", "spawn")
# The names of plugins that tell a pytest process what it is.
CHILD, HEAD_START, WATCHER = "torchrig-child", "torchrig-head-start", "torchrig-watcher"
REPLAY = "torchrig-replay"
DEBUG_LOG_HELP = "Write a line for each start, order, reply, exit and decision."
log_file = partial(output_file, suffix=".log")


def whole_number(least: int, most: int | None = None) -> Callable[[object], int]:
    def parse(value: object) -> int:
        text = str(value).strip()
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"{value!r} is not a whole number of at least {least}")
        if most is not None and int(text) > most:
            raise ValueError(f"{value!r} is more than the limit of {most}")
        return int(text)

    return parse


number_of_ranks = whole_number(1, MOST_RANKS)


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return str(value)

    return parse


def _switch(value: object) -> bool:
    words = {"true": True, "yes": True, "on": True, "1": True}
    words |= {"false": False, "no": False, "off": False, "0": False}
    if (text := str(value).strip().lower()) not in words:
        raise ValueError(f"{value!r} is not true or false")
    return words[text]


def parse_shard(value: object) -> "Shard":
    from torchrig._records.shards import Shard  # The idle plugin loads no msgspec.

    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(value))
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"{value!r} is not I/N with I from 1 to N, such as 1/4")
    if int(match[2]) > _MOST_SHARDS:
        raise ValueError(f"{value!r} asks for more than the limit of {_MOST_SHARDS} shards")
    return Shard(int(match[1]), int(match[2]))


def timings_file(value: object) -> "Timings":
    from torchrig._records import timings

    if not Path(str(value)).exists():
        raise ValueError(
            f"there is no {value}. Run once with --json in place of --timings, and then "
            "`torchrig show RECORD... --timings FILE`"
        )
    return timings.read(Path(str(value)))


def _jobs(value: object) -> int:
    return 0 if value == "auto" else whole_number(1)(value)


def _pattern(value: object) -> str:
    if not (text := str(value).strip()):
        raise ValueError("it is empty. Put a variable in single quotes, as in '$NAME'")
    return text


def _command(value: Any) -> tuple[str, Path]:
    command, folder = value
    if not isinstance(command, str) or not command.strip():
        raise ValueError(f"{command!r} is not a shell command")
    return command.strip(), folder


class Option(NamedTuple):
    """One option, under the name that `torchrig test` gives it. A switch has no `metavar`."""

    name: str
    field: str
    repeats: bool
    metavar: str
    parse: Callable[[object], Any]
    help: str


def _option(default: object, metavar: str, parse: Callable[[object], Any], text: str) -> Any:
    return field(default=default, metadata={"option": (default == (), metavar, parse, text)})


def _choice(choices: tuple[str, ...], text: str) -> Any:
    return _option(choices[0], "|".join(choices), one_of(*choices), text)


_count = partial(_option, 0, "N", whole_number(0))
_flag = partial(_option, False, "", _switch)
_file = partial(_option, None, "FILE")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The value of each option for one run."""

    jobs: int = _option(0, "N", _jobs, "Workers at a time (default: by cores, memory and GPUs).")
    isolate: str = _choice(ISOLATIONS, "The most that one process runs (default: worker).")
    start: str = _choice(_STARTS, "How workers start (default: auto, the fastest safe way).")
    devices: str | None = _option(
        None,
        "spread|all",
        one_of("spread", "all"),
        "Give lanes different first GPUs (default), or not.",
    )
    ranks: int = _option(0, "N", number_of_ranks, "Run each test on N ranks, as torchrun would.")
    timeout: float = _option(
        DEFAULT_TIMEOUT,
        "SECONDS",
        parse_duration,
        "Limit per test, or 0 for none (default: 300 s with no work, 30 minutes in all).",
    )
    max_memory: int = _option(
        0, "SIZE", parse_memory_cap, "Cap on the memory of a worker and its children, such as 4GB."
    )
    retries: int = _count("Rerun a failure in a fresh worker, up to N times.")
    seed: int = _count("Each test's seed derives from it (default: random).")
    seeds: int = _option(0, "N", whole_number(1, _MOST_SEEDS), "Run each test under N seeds.")
    tolerances: bool = _flag("Say how much of its tolerance each numeric assertion used.")
    against: str | None = _option(None, "REF", str, "Try each failure on this git ref too.")
    against_python: str | None = _option(None, "PATH", str, "Or try it in this other environment.")
    bisect: bool = _flag("With --against, find the first bad commit of each new failure.")
    build: tuple[str, Path] | None = _option(
        None, "COMMAND", _command, "Build the project in place when need be, and each baseline."
    )
    """With the folder that it was typed or configured in."""
    leaks: bool = _flag("Fail tests that keep more tensor memory each time they run.")
    allow_leak: tuple[str, ...] = _option(
        (), "GLOB", str, "Let a leak pass if its test's id or its holder matches. May be repeated."
    )
    hungriest: int = _count("List the N tests with the highest peak memory.")
    blame: bool = _flag("Find the earlier test that makes a test fail.")
    after: Path | None = _file(
        lambda value: Path(str(value)), "If the tests pass, replay their failures in this record."
    )
    shard: "Shard | None" = _option(None, "I/N", parse_shard, "Run the I-th of N parts, I from 1.")
    timings: "Timings | None" = _file(timings_file, "Durations to split and schedule by.")
    plan: bool = _flag("Print the schedule and its predicted time; run nothing.")
    changed: bool = _flag("Leave out the tests that passed, and whose inputs are as they were.")
    changed_ignore: tuple[str, ...] = _option(
        (), "PATTERN", _pattern, "A path, $VARIABLE or program that is no input. May be repeated."
    )
    store: Path | None = _file(output_file, "Where --changed keeps those inputs.")
    watch: bool = _flag("Run again whenever a file is saved, last failures first.")
    ray: str | None = _option(None, "ADDRESS", str, "Run on a Ray cluster.")
    traces: Path | None = _option(None, "DIR", output_folder, "Write a trace of each test's call.")
    json: Path | None = _file(output_file, "Write the run's record.")
    html: Path | None = _file(partial(output_file, suffix=".html"), "Write the run's report page.")
    debug_log: Path | None = _file(log_file, DEBUG_LOG_HELP)
    threads: int
    """For each worker; 0 leaves the libraries to choose."""
    most_jobs: int
    """Where no number of jobs was asked for, the most that GPUs with room may raise it to."""
    timeout_is_ours: bool
    """It was given to torchrig, and so comes before pytest-timeout's configuration."""
    logs_of_inputs: Path | None = None
    """Under `--changed`, the folder where the children of tests log what they run and read."""

    @property
    def longest(self) -> float:
        """How long an import or a test may go on while it works, or 0 if `timeout` is exact."""
        return 0 if self.timeout_is_ours else LONGEST_BY_DEFAULT


OPTIONS = [
    Option(each.name.replace("_", "-"), each.name, *each.metadata["option"])
    for each in fields(Settings)
    if each.metadata
]
