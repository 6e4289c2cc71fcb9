"""What an option says of itself.

An option is declared once. The command, pytest's flags, the configuration file, the printed
commands, replays, baselines and the refusals of pairs all go by that declaration. Each of its
traits defaults to the cautious answer, so one that is forgotten costs time and never a wrong pass.
"""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from torchrig._pytest.option_parsers import parse_switch

if TYPE_CHECKING:
    import pytest

    from torchrig._pytest.settings import Settings

_Value = TypeVar("_Value")


class Heading(Enum):
    """A heading in `--help`. They are printed in this order."""

    CHOOSING = "Choosing what runs"
    WORKERS = "Worker processes"
    MEASURING = "Measuring"
    LIMITS = "Limits"
    CHECKS = "Memory checks"
    FLAKY = "Flaky tests"
    COMPARING = "Comparing versions"
    EDITING = "Quick runs after an edit"
    SPLITTING = "Splitting a run between machines"
    OUTPUT = "Output"
    OTHER = "General options"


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
    """It is for someone who has not read the manual, and names flags as `torchrig test` does."""
    heading: Heading = Heading.OTHER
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
