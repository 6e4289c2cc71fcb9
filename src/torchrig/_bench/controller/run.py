"""A whole `torchrig bench` run, over all its files."""

import contextlib
import os
import platform
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic

import msgspec
import psutil

from torchrig._baseline.imports import Origin
from torchrig._baseline.versions import Side
from torchrig._bench import cases
from torchrig._bench.child import collector
from torchrig._bench.controller import sweep
from torchrig._bench.controller.ancestry import Ancestry
from torchrig._bench.controller.sharding import Share
from torchrig._bench.plan import BadInputError, Method, Selection
from torchrig._probes.machine import usable_cores
from torchrig._process.git import GitError, git
from torchrig._process.hub import Hub
from torchrig._records.bench import BenchRecord, CaseInfo, Machine, Result
from torchrig._records.shards import Shard


def find_files(paths: Sequence[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise BadInputError(f"no such file or folder: {path}")
        found = [] if path.is_dir() else [path]
        for folder, below, names in os.walk(path):
            below[:] = sorted(
                name
                for name in below
                if not name.startswith(".") and not Path(folder, name, "pyvenv.cfg").exists()
            )
            found += [
                Path(folder, name) for name in sorted(names) if Path(name).match("bench_*.py")
            ]
        if not found:
            raise BadInputError(f"{path} holds no bench_*.py; name other files one by one")
        files += found
    return list(dict.fromkeys(file.resolve() for file in files))


def describe_machine() -> Machine:
    processor = platform.machine()
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        processor = next(line for line in lines if line.startswith("model name")).split(":")[1]
    return Machine(
        platform=platform.platform(),
        processor=processor.strip(),
        cores=usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
        python=platform.python_version(),
    )


def commit_of(folder: Path) -> str | None:
    """Return the checked-out commit, with "-dirty" if tracked files differ from it."""
    with contextlib.suppress(GitError):
        # Not `describe --dirty`, which rewrites the index.
        changes = git(folder, "status", "--porcelain", "--untracked-files=no")
        return git(folder, "rev-parse", "--verify", "HEAD") + ("-dirty" if changes else "")
    return None


def _timed(results: Iterator[Result]) -> Iterator[Result]:
    since = monotonic()
    for result in results:
        result.elapsed_s = round(monotonic() - since, 6)
        yield result
        since = monotonic()


class Run:
    """A fault in one file goes to `on_error`, and the other files still run."""

    def __init__(
        self,
        files: list[Path],
        selection: Selection,
        method: Method,
        sides: Sequence[Side],
        on_error: Callable[[str], object],
        splits: Sequence[Shard] = (),
        timings: Mapping[str, float] = {},
    ) -> None:
        """`sides` is ours, and then the baseline if there is one."""
        self._sources = [collector.Source(str(file), selection, method, Origin()) for file in files]
        self._method = method
        self._sides = sides
        self._on_error = on_error
        self._seen: dict[object, str] = {}
        self._share = Share(self._list_all(), splits, timings) if splits else None

    def _list_all(self) -> Iterator[tuple[str, CaseInfo]]:
        """A split needs every case. Faults are met again, and reported, when their file runs."""
        with contextlib.closing(Hub()) as hub:
            for source in self._sources:
                with contextlib.suppress(BadInputError):
                    for infos in sweep.listing(hub, source, self._sides[0]):
                        yield from ((source.path, self._unique(info)) for info in infos)
        self._seen.clear()

    @property
    def elsewhere(self) -> list[str]:
        return [] if self._share is None else self._share.elsewhere

    @contextlib.contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except BadInputError as error:
            self._on_error(str(error))

    def listing(self) -> Generator[list[CaseInfo], None, None]:
        with contextlib.closing(Hub()) as hub:
            for source in self._sources:
                with self._guarding():
                    for infos in sweep.listing(hub, source, self._sides[0]):
                        share = self._share
                        yield list(filter(share.has, map(self._unique, infos))) if share else infos

    def results(
        self, record: BenchRecord, on_case: Callable[[CaseInfo, int, int | None], object]
    ) -> Generator[Result, None, None]:
        """`on_case` hears of each case as it starts, with its number and its file's count."""
        from torchrig._bench.compare import paired  # Listing needs no SciPy.
        from torchrig._bench.controller import collectors  # Listing needs no SciPy.
        from torchrig._bench.stats import looks  # Listing needs no SciPy.

        ours, method = self._sides[0], self._method
        if record.shard is not None:
            record.shard.elsewhere = self.elsewhere
        against_itself = record.comparison is not None and record.comparison.kind == "noise"
        purse = looks.Purse(method.comparing_budget, saves=not against_itself)
        with contextlib.closing(Hub()) as hub:
            contest = collectors.Contest(
                hub, Ancestry(hub), (ours, self._sides[-1]), against_itself
            )
            for source in self._sources:
                if self._share is not None and not self._share.needs(source.path):
                    self._seen |= self._share.taken_by(source.path)
                    continue
                file = (
                    sweep.FileSweep(hub, source, ours, record)
                    if record.comparison is None
                    else paired.PairedSweep(contest, source, record)
                )
                with self._guarding():
                    count = file.open()
                    for number, info in enumerate(file.cases()):
                        info = self._unique(info)
                        if self._share is not None and not self._share.has(info):
                            continue
                        on_case(info, number, count)
                        share = looks.share_of_case(number, count) / len(self._sources)
                        yield from _timed(file.measure(info, share, purse))
                file.close()

    def _unique(self, info: CaseInfo) -> CaseInfo:
        plain, number = info.id, 1
        while (first := self._seen.get(cases.key(info))) is not None:
            if info.operator_case is None:
                raise cases.duplicate(info, first)
            number += 1
            info = msgspec.structs.replace(info, id=f"{plain}#{number}")
        self._seen[cases.key(info)] = info.location
        return info
