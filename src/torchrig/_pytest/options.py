"""What an option says of itself, and the core's own options.

An option is declared once. The command, pytest's flags, the configuration file, the printed
commands, replays, baselines and the refusals of pairs all go by that declaration. Each of its
traits defaults to the cautious answer, so one that is forgotten costs time and never a wrong pass.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from torchrig._records.files import output_file
from torchrig._records.units import parse_duration, parse_memory_cap

if TYPE_CHECKING:
    import pytest

    from torchrig._records.shards import Shard
    from torchrig._records.timings import Timings

DEFAULT_TIMEOUT = 300.0
LONGEST_BY_DEFAULT = 1800.0
"""With no limit given, a test that keeps working may pass the first of these, up to the second."""
MOST_RANKS = 64
_MOST_SHARDS = 10_000
ISOLATIONS = ("worker", "file", "test")
_STARTS = ("auto", "fork", "spawn")
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")
DEBUG_LOG_HELP = "Write a line for each start, order, reply, exit and decision."

# The names of plugins that tell a pytest process what it is.
CHILD = "torchrig-child"
HEAD_START = "torchrig-head-start"
WATCHER = "torchrig-watcher"
REPLAY = "torchrig-replay"

_Value = TypeVar("_Value")


def parse_switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in (*_TRUE_WORDS, *_FALSE_WORDS):
        raise ValueError(f"{value!r} is not true or false")
    return text in _TRUE_WORDS


def strict_switch(value: object) -> bool:
    """Parse a marker's argument, where a string such as "no" would be a mistake."""
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not True or False")
    return value


class Need(Enum):
    """Something that the core does only if an option asks for it."""

    COMPARED_FAILURES = auto()
    """Keep each failure's whole message and frames, to set it beside another run's."""
    EXCUSED_FAILURES = auto()
    """A test's failure may yet be excused, so it must not mask a hook that fails the session."""
    INQUIRIES = auto()
    """Call `LanePart.rig_inquire` for each failure."""
    REPEATS = auto()
    """Have a second worker for each lane ready soon, with room for it on the device."""
    SINGLE_FILE_WORKERS = auto()
    """Keep a fork server that has torch, and nothing of the project."""


@dataclass(frozen=True)
class Key(Generic[_Value]):
    """Names a value of a feature's in `Settings`, which every process of the run gets."""

    name: str
    default: _Value


@dataclass(frozen=True)
class Option(Key[_Value]):
    """One option, under the name that `torchrig test` gives it."""

    _: KW_ONLY
    help: str
    metavar: str = ""
    """A switch has none. A FILE or a DIR is relative to where it was typed or configured."""
    parse: Callable[[Any], object] = parse_switch
    """Turns what was given into its value, or raises ValueError with the reason."""
    without_workers: Literal["refused", "idle", "works"] = "refused"
    """What becomes of it under `--pdb`. An idle one is allowed there, and said to do nothing."""
    changes_outcomes: bool = True
    """A pass with one value says nothing of a run with another."""
    in_commands: bool = True
    """A command that reproduces a failure keeps it."""
    is_harmless: bool = False
    """It writes no file and runs no program, so a replay may take it from anyone's record."""
    in_repeats: Literal["always", "if typed", "refused"] = "always"
    """Whether it counts in a replay, or with `--after`."""
    on_baselines: Literal["kept", "dropped", "must agree"] = "kept"
    """With the last, a baseline whose own configuration has another value is refused."""
    path: Literal["input", "output"] | None = None
    affects_listing: bool = False
    """With it, `--collect-only` cannot be left to plain pytest."""
    is_on_in_a_watch: bool = False
    conflicts: tuple[str, ...] = ()
    """The names of the options that it cannot be used with."""
    requires: tuple[str, str] | None = None
    """The name of an option that it cannot be used without, and the message if that is absent."""
    needs: tuple[Need, ...] = ()

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")

    @property
    def flag(self) -> str:
        """How pytest spells it."""
        return f"--rig-{self.name}"

    @property
    def negations(self) -> tuple[str, ...]:
        if self.metavar:
            return ()
        return f"--rig-no-{self.name}", f"--no-rig-{self.name}"

    @property
    def key(self) -> str:
        """Its name in the configuration file, and among pytest's parsed options."""
        return f"rig_{self.field}"

    @property
    def repeats(self) -> bool:
        return self.default == ()

    def configured(self, config: "pytest.Config") -> object:
        """Return what pytest's configuration gives it, before any parsing."""
        import pytest

        try:
            return config.getini(self.key)
        except (TypeError, pytest.UsageError):  # It is one of TOML's own numbers or booleans.
            return config._inicfg[self.key].value

    def is_set(self, settings: "Settings") -> bool:
        return settings[self] != self.default


def typed_flags(words: Iterable[object]) -> set[str]:
    """Return the flags among these arguments, without any value that is attached to them."""
    return {str(word).partition("=")[0] for word in words}


def whole_number(least: int, most: int | None = None) -> Callable[[object], int]:
    def parse(value: object) -> int:
        text = str(value).strip()
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"{value!r} is not a whole number of at least {least}")
        if most is not None and int(text) > most:
            raise ValueError(f"{value!r} is more than the limit of {most}")
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return str(value)

    return parse


number_of_ranks = whole_number(1, MOST_RANKS)
log_file = partial(output_file, suffix=".log")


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
    if value == "auto":
        return 0
    return whole_number(1)(value)


_CORE: list[Option[Any]] = [
    Option(
        "jobs",
        0,
        help="Workers at a time (default: by cores, memory and GPUs).",
        metavar="N",
        parse=_jobs,
        without_workers="works",
        changes_outcomes=False,
        is_harmless=True,
    ),
    Option(
        "isolate",
        ISOLATIONS[0],
        help="The most that one process runs (default: worker).",
        metavar="|".join(ISOLATIONS),
        parse=one_of(*ISOLATIONS),
        without_workers="idle",
        is_harmless=True,
        on_baselines="must agree",
    ),
    Option(
        "start",
        _STARTS[0],
        help="How workers start (default: auto, the fastest safe way).",
        metavar="|".join(_STARTS),
        parse=one_of(*_STARTS),
        without_workers="works",
        changes_outcomes=False,
        is_harmless=True,
        on_baselines="must agree",
    ),
    Option(
        "devices",
        None,
        help="Give lanes different first GPUs (default), or not.",
        metavar="spread|all",
        parse=one_of("spread", "all"),
        without_workers="works",
        is_harmless=True,
    ),
    Option(
        "ranks",
        0,
        help="Run each test on N ranks, as torchrun would.",
        metavar="N",
        parse=number_of_ranks,
        is_harmless=True,
        on_baselines="must agree",
        affects_listing=True,
        conflicts=("ray",),
    ),
    Option(
        "timeout",
        DEFAULT_TIMEOUT,
        help="Limit per test, or 0 for none (default: 300 s with no work, 30 minutes in all).",
        metavar="SECONDS",
        parse=parse_duration,
        without_workers="idle",
        is_harmless=True,
        on_baselines="must agree",
    ),
    Option(
        "max-memory",
        0,
        help="Cap on the memory of a worker and its children, such as 4GB.",
        metavar="SIZE",
        parse=parse_memory_cap,
        without_workers="idle",
        is_harmless=True,
        on_baselines="must agree",
    ),
    Option(
        "retries",
        0,
        help="Rerun a failure in a fresh worker, up to N times.",
        metavar="N",
        parse=whole_number(0),
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
    ),
    Option(
        "seed",
        0,
        help="Each test's seed derives from it (default: random).",
        metavar="N",
        parse=whole_number(0),
        without_workers="works",
        in_commands=False,
    ),
    Option(
        "hungriest",
        0,
        help="List the N tests with the highest peak memory.",
        metavar="N",
        parse=whole_number(0),
        changes_outcomes=False,
        is_harmless=True,
    ),
    Option(
        "after",
        None,
        help="If the tests pass, replay their failures in this record.",
        metavar="FILE",
        parse=Path,
        without_workers="idle",
        in_commands=False,
        path="input",
    ),
    Option(
        "shard",
        None,
        help="Run the I-th of N parts, I from 1.",
        metavar="I/N",
        parse=parse_shard,
        changes_outcomes=False,
        in_commands=False,
        in_repeats="refused",
        on_baselines="dropped",
        affects_listing=True,
    ),
    Option(
        "timings",
        None,
        help="Durations to split and schedule by.",
        metavar="FILE",
        parse=timings_file,
        without_workers="works",
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
        path="input",
    ),
    Option(
        "plan",
        False,
        help="Print the schedule and its predicted time; run nothing.",
        changes_outcomes=False,
        in_repeats="refused",
        affects_listing=True,
    ),
    Option(
        "watch",
        False,
        help="Run again whenever a file is saved, last failures first.",
        changes_outcomes=False,
        in_commands=False,
        in_repeats="refused",
    ),
    Option(
        "warm",
        False,
        help="Start from a server that keeps installed packages imported between runs.",
        without_workers="works",
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
        on_baselines="dropped",
    ),
    Option(
        "ray",
        None,
        help="Run on a Ray cluster.",
        metavar="ADDRESS",
        parse=str,
        in_repeats="refused",
        affects_listing=True,
    ),
    Option(
        "json",
        None,
        help="Write the run's record.",
        metavar="FILE",
        parse=output_file,
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
        path="output",
        affects_listing=True,
    ),
    Option(
        "html",
        None,
        help="Write the run's report page.",
        metavar="FILE",
        parse=partial(output_file, suffix=".html"),
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
        path="output",
        affects_listing=True,
    ),
    Option(
        "debug-log",
        None,
        help=DEBUG_LOG_HELP,
        metavar="FILE",
        parse=log_file,
        without_workers="works",
        changes_outcomes=False,
        in_commands=False,
        path="output",
    ),
]
CORE_OPTIONS = {option.field: option for option in _CORE}


def _given_by(name: str) -> Any:
    """Return a field of `Settings` that defaults as the core's option of this name does."""
    return field(default=CORE_OPTIONS[name].default)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The value of each option for one run. A feature reads its own as `settings[OPTION]`."""

    jobs: int = _given_by("jobs")
    isolate: str = _given_by("isolate")
    start: str = _given_by("start")
    devices: str | None = _given_by("devices")
    ranks: int = _given_by("ranks")
    timeout: float = _given_by("timeout")
    max_memory: int = _given_by("max_memory")
    retries: int = _given_by("retries")
    seed: int = _given_by("seed")
    hungriest: int = _given_by("hungriest")
    after: Path | None = _given_by("after")
    shard: "Shard | None" = _given_by("shard")
    timings: "Timings | None" = _given_by("timings")
    plan: bool = _given_by("plan")
    watch: bool = _given_by("watch")
    warm: bool = _given_by("warm")
    ray: str | None = _given_by("ray")
    json: Path | None = _given_by("json")
    html: Path | None = _given_by("html")
    debug_log: Path | None = _given_by("debug_log")
    threads: int
    """For each worker; 0 leaves the libraries to choose."""
    most_jobs: int
    """Where no number of jobs was asked for, the most that GPUs with room may raise it to."""
    timeout_is_ours: bool
    """It was given to torchrig, and so comes before pytest-timeout's configuration."""
    of_features: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, key: Key[_Value]) -> _Value:
        name = key.name.replace("-", "_")
        values = vars(self) if name in CORE_OPTIONS else self.of_features
        value: _Value = values.get(name, key.default)
        return value

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """Return a copy with these values, which may be the core's or the features'."""
        of_core: dict[str, Any] = {}
        of_features = dict(self.of_features)
        for name, value in values.items():
            owner = of_core if name in CORE_OPTIONS else of_features
            owner[name.replace("-", "_")] = value
        return replace(self, of_features=of_features, **of_core)

    @property
    def longest(self) -> float:
        """How long an import or a test may go on while it works, or 0 if `timeout` is exact."""
        return 0 if self.timeout_is_ours else LONGEST_BY_DEFAULT
