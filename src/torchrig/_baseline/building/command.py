"""Running the user's build command, with its progress shown and its output kept in a log."""

import contextlib
import subprocess
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from torchrig._probes.opens import CannotWatchError, OpenWatch
from torchrig._process import tree
from torchrig._records import credentials
from torchrig._records.files import printable

_LAST_LINES = 15
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_NEWS = 10
_SECONDS_TO_STOP = 2


class BuildError(Exception):
    """A build has failed. The first line says which, and where its log is."""

    def __init__(self, message: str, opened: set[Path] | None = None) -> None:
        super().__init__(printable(message))
        self.opened = opened


def _last_lines(log: Path) -> list[str]:
    with log.open(encoding="utf-8", errors="replace") as lines:
        return list(deque(filter(None, map(str.rstrip, lines)), _LAST_LINES))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the shell and its compilers, which first get a moment to remove half-written files."""
    tree.ask_group_to_end(process, _SECONDS_TO_STOP)
    tree.kill_group(process.pid)
    process.wait()


class Builder(NamedTuple):
    """The command, the folder of the working tree that it runs in, and who hears of it."""

    command: str
    folder: Path
    say: Callable[[str], object]
    check_interrupt: Callable[[], object] = int
    """It raises KeyboardInterrupt, where Ctrl-C does not do that by itself."""

    def run(
        self, label: str, log: Path, env: Mapping[str, str], watched: Iterable[Path]
    ) -> set[Path] | None:
        """Build, and return those of `watched` that were opened, or None if that is unknown."""
        shown = " ".join(credentials.masked(self.command.split(" ")))
        self.say(printable(f"building {label}: {shown}"))
        started = monotonic()
        with contextlib.ExitStack() as stack:
            watch = None
            with contextlib.suppress(CannotWatchError):
                watch = stack.enter_context(contextlib.closing(OpenWatch(watched)))
            try:
                status = self._follow(log, env)
            except ValueError as error:  # A NUL, or a letter that the locale lacks.
                raise BuildError(f"the command cannot be given to a shell: {error}") from None
            opened = None if watch is None else watch.take()
        if status:
            headline = f"the build of {label} ended with status {status}; its log is {log}"
            raise BuildError("\n".join([headline, *_last_lines(log)]), opened)
        self.say(printable(f"built {label} in {monotonic() - started:.1f} s"))
        return opened

    def _follow(self, log: Path, env: Mapping[str, str]) -> int:
        """Return its status. A server that it leaves, such as sccache, is kept for the next."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            process = tree.start_group(
                self.command,
                shell=True,
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        started = last_news = monotonic()
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(_SECONDS_BETWEEN_LOOKS)
                self.check_interrupt()
                if monotonic() - last_news >= _SECONDS_BETWEEN_NEWS:
                    last_news = monotonic()
                    latest = "".join(_last_lines(log)[-1:])[:100]
                    self.say(f"  {last_news - started:.0f} s: {latest}")
        except BaseException:
            _stop(process)
            raise
