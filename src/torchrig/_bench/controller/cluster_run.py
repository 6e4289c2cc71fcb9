"""Benchmarks on a Ray cluster: parts of the run, each with a whole node to itself."""

import contextlib
import io
import tarfile
import tempfile
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec

from torchrig._baseline import versions
from torchrig._baseline.cache import compiler_variables
from torchrig._baseline.imports import CodePaths
from torchrig._baseline.limits import OffLimits
from torchrig._baseline.versions import RefusedError, Version
from torchrig._bench.controller.run import OnCase, Run, describe_machine
from torchrig._process import tasks
from torchrig._process.link import Link
from torchrig._process.process import CannotStartError, NodeLostError
from torchrig._process.ray.cluster import Cluster
from torchrig._records.bench import BenchRecord, Result
from torchrig._records.ending import Ending
from torchrig._records.files import printable, replace_file
from torchrig._records.shards import Shard
from torchrig._schedule.dispatcher import MOST_LOSSES

_PARTS_FOR_A_NODE = 2
_Part = tuple[BenchRecord, dict[str, bytes]]


def _on_this_node(ours: Version, theirs: Version, root: Path, copy: Path) -> list[Version]:
    """Return both versions, with the working tree at `root` and the ref's files at `copy`."""
    assert theirs.limits is not None
    places = {str(theirs.code.copy): copy, str(theirs.code.tree): root}

    def here(path: Path) -> Path:
        moved = (
            new / path.relative_to(old) for old, new in places.items() if path.is_relative_to(old)
        )
        return next(moved, path)

    limits = OffLimits(
        files=set(map(here, theirs.limits.files)),
        built={here(path): name for path, name in theirs.limits.built.items()},
        why_not_built_here=theirs.limits.why_not_built_here,
        shortfall=theirs.limits.shortfall,
    )
    current = CodePaths(str(root), caches=compiler_variables(copy.with_name("current")))
    baseline = CodePaths(
        str(root), str(copy), caches=compiler_variables(copy.with_name("baseline"))
    )
    return [replace(ours, code=current), Version(ours.env, baseline, theirs.label, limits=limits)]


def _unless_gits(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if Path(member.name).name == ".git" else member


def _portable(version: Version) -> Version:
    """A node has its own variables, and its own installed packages."""
    return replace(
        version, env={}, limits=version.limits and replace(version.limits, is_stray=None)
    )


def _run_part(run: Run, record: BenchRecord, root: str, refs_files: bytes, link: Link) -> None:
    """Run on a node, and send the part's record and its traces."""
    record.machine = describe_machine()
    record.shard = run.splits[-1]
    run.on_error, theirs = record.errors.append, run.versions[-1]
    with tempfile.TemporaryDirectory(prefix="torchrig-") as name:
        traces = Path(name, "traces")
        copy = Path(name, "code").resolve()
        run.method = replace(run.method, traces=run.method.traces and str(traces))
        run.versions = [ours := Version(run.method.environment())]
        try:
            if theirs.python is not None:
                run.versions = [ours, versions.against_python(theirs.python, ours, Path(name))]
            elif refs_files:
                with tarfile.open(fileobj=io.BytesIO(refs_files)) as archive:
                    archive.extractall(copy, filter="tar")
                run.versions = _on_this_node(ours, theirs, Path(root), copy)
            for result in run.results(record, lambda *_: None):
                record.results.append(result)
        except RefusedError as error:
            return link.send(error)
        found = {
            str(each.relative_to(traces)): each.read_bytes() for each in traces.rglob("*.json")
        }
    return link.send((record, found))


@dataclass
class ClusterRun(Run):
    """A run whose cases are split among the nodes of the cluster at `address`."""

    address: str
    _elsewhere: set[str] | None = None

    @property
    def elsewhere(self) -> list[str]:
        return sorted(self._elsewhere or ()) if self.splits else []

    def results(self, record: BenchRecord, on_case: OnCase) -> Generator[Result, None, None]:
        root = Path(self.versions[0].code.tree or Path.cwd())
        packed = io.BytesIO()
        outside = [file for file in self.files if not file.is_relative_to(root)]
        if outside:
            raise CannotStartError(f"--ray ships {root}, and {outside[0]} is not in it")
        copy = self.versions[-1].code.copy
        if copy is not None:
            with tarfile.open(fileobj=packed, mode="w:gz") as archive:
                archive.add(copy, ".", filter=_unless_gits)
        blank = msgspec.structs.replace(record, results=[], errors=[], notes=[])
        with contextlib.closing(Cluster(self.address, root)) as cluster:
            kind = "GPU" if cluster.total("GPU") else "CPU"
            cores = [node.get("CPU", 0) for node in cluster.nodes if node.get(kind)] or [1]
            count = _PARTS_FOR_A_NODE * len(cores)
            start = partial(self._part, cluster, min(cores), blank, packed.getvalue())
            parts = (start(Shard(index + 1, count)) for index in range(count))
            for part, traces in filter(None, tasks.as_finished(cast(Any, cluster), *parts)):
                self._take(part, record)
                for name, data in traces.items():
                    replace_file(Path(str(self.method.traces), name), data)
                for result in part.results:
                    on_case(result, len(record.results), None)
                    yield result
        if record.shard is not None:
            record.shard.elsewhere = self.elsewhere

    async def _part(
        self, cluster: Cluster, cores: float, record: BenchRecord, refs_files: bytes, shard: Shard
    ) -> _Part | None:
        bare = list(map(_portable, self.versions))
        run = Run([], self.selection, self.method, bare, id, [*self.splits, shard], self.timings)
        for _ in range(MOST_LOSSES):
            with contextlib.suppress(NodeLostError):
                site = await cluster.site_of(node := cluster.reserve(cores))
                assert site is not None
                run.files = [Path(cluster.project.moved(str(f), node.root)) for f in self.files]
                process = site.spawn("part")
                process.send(partial(_run_part, run, record, node.root, refs_files))
                outcome: _Part | RefusedError | Ending = await tasks.receive(process)
                cluster.release(node)
                if isinstance(outcome, RefusedError):
                    raise outcome
                if not isinstance(outcome, Ending):
                    return outcome
                if not outcome.was_killed:
                    raise CannotStartError(f"--ray: {outcome.in_full(f'part {shard}')}")
        self.on_error(f"part {shard} lost its node {MOST_LOSSES} times")
        return None

    def _take(self, part: BenchRecord, record: BenchRecord) -> None:
        others = set(part.shard.elsewhere if part.shard else ())
        self._elsewhere = others if self._elsewhere is None else self._elsewhere & others
        if part.results and not record.results:
            record.machine = part.machine
            record.comparison = part.comparison
        elif part.results and part.machine.processor != record.machine.processor:
            part.notes.append("warning: the parts ran on different processors")
        record.notes += [note for note in part.notes if note not in record.notes]
        for error in part.errors:
            if printable(error) not in record.errors:
                self.on_error(error)
