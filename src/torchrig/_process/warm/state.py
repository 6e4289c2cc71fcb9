"""What a warm server is started with, and keeps when it starts again."""

from typing import Any, NamedTuple


class State(NamedTuple):
    """It holds only what `marshal` can write."""

    project: str
    identity: str
    fixed: dict[str, object]
    """What its first caller had that a fork cannot change."""
    variables: dict[str, str]
    search_path: list[str]
    family: int
    """That of the seeds which its runs draw."""
    seed: int | None
    """The one that it was started for, if its first caller gave one."""
    started_ns: int
    refusals: dict[str, str]
    suspect: tuple[str, int] | None
    """The module that the last server was replaced for, with a digest of that run's variables."""
    imports: list[Any]
    socket_file: tuple[int, int] | None
    runs_served: int = 0
    fresh_starts: int = 0
