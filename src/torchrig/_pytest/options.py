"""The options, described once for the command, pytest's flags and its configuration file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrig._records.files import output_file, output_folder
from torchrig._records.units import parse_duration, parse_memory_cap

if TYPE_CHECKING:
    from torchrig._records.shards import Shard
    from torchrig._records.timings import Timings

DEFAULT_TIMEOUT = 300.0
ISOLATIONS = ("worker", "file", "test")
# The names of plugins that tell a pytest process what it is.
CHILD, HEAD_START, WATCHER = "torchrig-child", "torchrig-head-start", "torchrig-watcher"
DEBUG_LOG_HELP = "Write a line for each start, order, reply, exit and decision."
log_file = partial(output_file, suffix=".log")


def whole_number(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        text = str(value).strip()
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"{value!r} is not a whole number of at least {least}")
        return int(text)

    return parse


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


def shard(value: object) -> "Shard":
    from torchrig._records.shards import parse_shard  # The idle plugin loads no msgspec.

    return parse_shard(value)


def timings_file(value: object) -> "Timings":
    from torchrig._records import reading, timings

    if not Path(str(value)).exists():
        raise ValueError(
            f"there is no {value}. Run once with --json in place of --timings, and then "
            "`torchrig show RECORD... --timings FILE`"
        )
    try:
        return timings.read(Path(str(value)))
    except reading.UnreadableError as error:
        raise ValueError(error) from None


def _jobs(value: object) -> int:
    return 0 if value == "auto" else whole_number(1)(value)


@dataclass(frozen=True)
class Option:
    """One option, under the name that `torchrig test` gives it."""

    name: str
    metavar: str
    parse: Callable[[object], Any]
    help: str
    repeats: bool = False

    @property
    def is_switch(self) -> bool:
        return not self.metavar

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")


OPTIONS = (
    Option("jobs", "N", _jobs, "Workers at a time (default: by cores, memory and GPUs, up to 8)."),
    Option(
        "isolate",
        "|".join(ISOLATIONS),
        one_of(*ISOLATIONS),
        "The most that one process runs (default: worker).",
    ),
    Option(
        "start",
        "auto|fork|spawn",
        one_of("auto", "fork", "spawn"),
        "How workers start (default: auto, the fastest way that is safe).",
    ),
    Option(
        "timeout",
        "SECONDS",
        parse_duration,
        "Limit per test, and per file being collected (default: 300; 0 is none).",
    ),
    Option(
        "max-memory",
        "SIZE",
        parse_memory_cap,
        "Cap on the resident memory of a worker and its descendants, such as 4GB.",
    ),
    Option("retries", "N", whole_number(0), "Rerun a failure in a fresh worker, up to N times."),
    Option("seed", "N", whole_number(0), "Each test's seed derives from it (default: random)."),
    Option("leaks", "", _switch, "Fail tests that keep more tensor memory each time they run."),
    Option(
        "allow-leak",
        "GLOB",
        str,
        "Let a leak pass if its test's id or its holder matches. May be repeated.",
        repeats=True,
    ),
    Option("hungriest", "N", whole_number(0), "List the N tests with the highest peak memory."),
    Option("blame", "", _switch, "Find the earlier test that makes a test fail."),
    Option("shard", "I/N", shard, "Run the I-th of N parts of the suite, I from 1."),
    Option("timings", "FILE", timings_file, "Durations to split and schedule by."),
    Option("plan", "", _switch, "Print the schedule and its predicted time; run nothing."),
    Option("watch", "", _switch, "Run again whenever a file is saved, last failures first."),
    Option("ray", "ADDRESS", str, "Run on a Ray cluster."),
    Option("traces", "DIR", output_folder, "Write a trace of each test's call."),
    Option("json", "FILE", output_file, "Write the run's record."),
    Option("html", "FILE", partial(output_file, suffix=".html"), "Write the run's report page."),
    Option("debug-log", "FILE", log_file, DEBUG_LOG_HELP),
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The value of each option for one run."""

    jobs: int
    seed: int
    threads: int
    """For each worker; 0 leaves the libraries to choose."""
    isolate: str = "worker"
    start: str = "auto"
    timeout: float = DEFAULT_TIMEOUT
    timeout_is_ours: bool = False
    """It was given to torchrig, and so comes before pytest-timeout's configuration."""
    max_memory: int = 0
    retries: int = 0
    leaks: bool = False
    allow_leak: tuple[str, ...] = ()
    hungriest: int = 0
    blame: bool = False
    shard: "Shard | None" = None
    timings: "Timings | None" = None
    plan: bool = False
    watch: bool = False
    ray: str | None = None
    traces: Path | None = None
    json: Path | None = None
    html: Path | None = None
    debug_log: Path | None = None
