"""A whole `torchrig bench` run, over all its files."""

import contextlib
import fnmatch
import os
import platform
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import monotonic

import msgspec
import psutil

from torchrig._baseline.checkouts import Checkouts
from torchrig._baseline.imports import CodePaths
from torchrig._baseline.versions import Version
from torchrig._bench import cases
from torchrig._bench.adapters import pytest_source
from torchrig._bench.controller.bisecting import Bisector
from torchrig._bench.controller.collectors import Collectors, WarmStarts
from torchrig._bench.controller.sharding import Share
from torchrig._bench.controller.sweep import Sweep
from torchrig._bench.messages import BenchFile
from torchrig._bench.plan import BadInputError, Method, Selection
from torchrig._bench.stats import looks
from torchrig._probes.machine import usable_cores
from torchrig._process.git import GitError, git
from torchrig._process.hub import Hub
from torchrig._records.bench import BenchRecord, CaseInfo, CommitFacts, Machine, Result
from torchrig._records.files import printable
from torchrig._records.shards import Shard

OnCase = Callable[[CaseInfo, int, int | None], object]
"""Hears of each case as it starts, with its number and its file's count."""


def _holds_benchmarks(path: Path) -> bool:
    return fnmatch.fnmatch(path.name, "bench_*.py") or pytest_source.may_hold_cases(path)


def find_files(paths: Sequence[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise BadInputError(f"no such file or folder: {path}")
        found = [] if path.is_dir() else [path]
        for folder, below, names in os.walk(path):
            visible = (name for name in below if not name.startswith("."))
            below[:] = sorted(n for n in visible if not Path(folder, n, "pyvenv.cfg").exists())
            found += filter(_holds_benchmarks, (Path(folder, name) for name in sorted(names)))
        if not found:
            raise BadInputError(
                f"{path} holds no bench_*.py or pytest-benchmark file; name other files one by one"
            )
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


def commit_facts(folder: Path) -> CommitFacts | None:
    """Describe the checked-out commit, from its object: `git log` hides a shallow one's parents."""
    try:
        header, _, message = git(folder, "cat-file", "commit", "HEAD").partition("\n\n")
    except GitError:
        return None
    fields = [line.split(" ") for line in header.splitlines()]
    return CommitFacts(
        time=next(int(words[-2]) for words in fields if words[0] == "committer"),
        parents=[words[1] for words in fields if words[0] == "parent"],
        title=printable(message.partition("\n")[0]),
    )


def _timed(results: Iterator[Result]) -> Iterator[Result]:
    since = monotonic()
    for result in results:
        result.elapsed_s = round(monotonic() - since, 6)
        yield result
        since = monotonic()


@dataclass
class Run:
    """The files of one run. A fault in one goes to `on_error`, and the others still run."""

    files: list[Path]
    selection: Selection
    method: Method
    versions: Sequence[Version]
    """Ours, and then the baseline if there is one."""
    on_error: Callable[[str], object]
    splits: Sequence[Shard]
    timings: Mapping[str, float]
    checkouts: Checkouts | None = field(default=None, kw_only=True)
    """For `--bisect`."""

    def __post_init__(self) -> None:
        self._seen: dict[object, str] = {}

    def _file(self, path: Path) -> BenchFile:
        return BenchFile(str(path), self.selection, self.method, CodePaths())

    def _listing(self, on_error: Callable[[str], object]) -> Iterator[tuple[str, list[CaseInfo]]]:
        ours = [replace(self.versions[0], code=CodePaths())]
        with contextlib.closing(Hub()) as hub:
            for file in map(self._file, self.files):
                try:
                    for infos in Collectors(WarmStarts(hub), ours, file).listing():
                        yield file.path, [*map(self._unique, infos)] if self.splits else infos
                except BadInputError as error:
                    on_error(str(error))
        self._seen.clear()

    @cached_property
    def _share(self) -> Share | None:
        """A split needs every case. Faults are met again, and reported, when their file runs."""
        listed = ((file, info) for file, infos in self._listing(id) for info in infos)
        return Share(listed, self.splits, self.timings) if self.splits else None

    @property
    def elsewhere(self) -> list[str]:
        return [] if self._share is None else self._share.elsewhere

    def listing(self) -> Generator[list[CaseInfo], None, None]:
        share = self._share
        for _, infos in self._listing(self.on_error):
            yield list(filter(share.has, infos)) if share else infos

    def results(self, record: BenchRecord, on_case: OnCase) -> Generator[Result, None, None]:
        share = self._share
        kind = record.comparison and record.comparison.kind
        if record.shard is not None:
            record.shard.elsewhere = self.elsewhere
        versions = [self.versions[0], self.versions[-1]] if kind else self.versions
        budget = looks.Budget(self.method.comparing_budget, saves=kind != "noise")
        with contextlib.closing(Hub()) as hub:
            warm = WarmStarts(hub)
            for file in map(self._file, self.files):
                if share is not None and not share.needs(file.path):
                    self._seen |= share.taken_by(file.path)
                    continue
                sweep = Sweep(collectors := Collectors(warm, versions, file), file, record, budget)
                bisector = None
                if self.method.bisects and self.checkouts is not None:
                    bisector = Bisector(warm, self.checkouts, versions, file, record)
                try:
                    count = collectors.open(record)
                    for number, info in enumerate(map(self._unique, collectors.cases())):
                        if share is None or share.has(info):
                            on_case(info, number, count)
                            part = looks.share_of_case(number, count) / len(self.files)
                            budget.cases_to_come = (count or 0) and count - number - 1
                            found = _timed(sweep.measure(info, part))
                            yield from map(bisector.blame, found) if bisector else found
                except BadInputError as error:
                    self.on_error(str(error))
                collectors.close()
                sweep.look_for_other_processes()

    def _unique(self, info: CaseInfo) -> CaseInfo:
        plain = info.id
        number = 1
        while (first := self._seen.get(cases.key(info))) is not None:
            if info.operator_case is None:
                raise cases.duplicate(info, first)
            number += 1
            info = msgspec.structs.replace(info, id=f"{plain}#{number}")
        self._seen[cases.key(info)] = info.location
        return info
