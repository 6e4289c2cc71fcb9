"""The value of each option for one run, which every process of the run gets."""

# ruff: noqa: RUF009 (`_given_by` returns dataclass fields)

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torchrig._pytest.core_options import CORE_OPTIONS
from torchrig._pytest.options import Key

if TYPE_CHECKING:
    from torchrig._records.shards import Shard
    from torchrig._records.timings import Timings

LONGEST_BY_DEFAULT = 1800.0
"""With no limit given, a test that keeps working may pass the default timeout, up to this."""

_Value = TypeVar("_Value")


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
