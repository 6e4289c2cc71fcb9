"""Benchmarks on a Ray cluster: parts of the run, each with a whole node to itself."""

import contextlib
import io
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

import msgspec

from torchrig._baseline import versions
from torchrig._baseline.imports import Origin
from torchrig._baseline.versions import Side
from torchrig._bench.controller.run import Run, describe_machine
from torchrig._bench.plan import Method, RefusedError, Selection
from torchrig._process.process import ClusterError
from torchrig._process.ray.cluster import TIME_TO_PLACE, Cluster, Project
from torchrig._records.bench import BenchRecord, CaseInfo, Result
from torchrig._records.files import replace_file
from torchrig._records.shards import Shard

_PARTS_FOR_A_NODE = 2
_MOST_LOSSES = 3


@dataclass(frozen=True)
class _Job:
    project: Project
    files: list[str]
    selection: Selection
    method: Method
    sides: Sequence[Side]
    """With no variables: a node uses its own."""
    refs_files: bytes | None
    timings: Mapping[str, float]
    record: BenchRecord


def _sides_here(job: _Job, root: str, ours: Side, scratch: Path) -> list[Side]:
    theirs = job.sides[-1]
    if theirs.python is not None:
        return [ours, versions.against_python(theirs.python, ours, scratch)]
    if job.refs_files is None:
        return [ours]
    with tarfile.open(fileobj=io.BytesIO(job.refs_files)) as archive:
        archive.extractall(copy := scratch.resolve() / "code", filter="tar")
    origin = Origin(root, str(copy), extensions=str(scratch / "extensions"))
    return [replace(ours, origin=Origin(root)), replace(ours, origin=origin, label=theirs.label)]


def _run_part(
    job: _Job, splits: list[Shard]
) -> tuple[BenchRecord, dict[str, bytes]] | RefusedError:
    """Run on a node, and return the part's record and its traces."""
    root, cwd, path, env = job.project.on_this_node()
    record = msgspec.structs.replace(job.record, machine=describe_machine(), shard=splits[-1])
    with tempfile.TemporaryDirectory(prefix="torchrig-") as name:
        traces = Path(name, "traces")
        method = replace(job.method, traces=job.method.traces and str(traces))
        ours = Side(versions.environment(env, method), path=path, cwd=cwd)
        files = [Path(job.project.moved(file, root)) for file in job.files]
        try:
            both = _sides_here(job, root, ours, Path(name))
            run = Run(files, job.selection, method, both, record.errors.append, splits, job.timings)
            for result in run.results(record, lambda *_: None):
                record.results.append(result)
        except RefusedError as error:
            return error
        written = {
            str(each.relative_to(traces)): each.read_bytes() for each in traces.rglob("*.json")
        }
    return record, written


class RemoteRun(Run):
    def __init__(
        self,
        address: str,
        files: list[Path],
        selection: Selection,
        method: Method,
        both: Sequence[Side],
        on_error: Callable[[str], object],
        splits: Sequence[Shard],
        timings: Mapping[str, float],
    ) -> None:
        super().__init__(files, selection, method, both, on_error)
        self._address, self._files, self._selection = address, files, selection
        self._splits, self._timings = splits, timings
        self._elsewhere: set[str] | None = None
        self._errors: set[str] = set()

    @property
    def elsewhere(self) -> list[str]:
        return sorted(self._elsewhere or ()) if self._splits else []

    def _job(self, cluster: Cluster, record: BenchRecord) -> _Job:
        packed = None
        if (copy := self._sides[-1].origin.copy) is not None:
            with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
                archive.add(copy, ".")
            packed = buffer.getvalue()
        bare = [replace(side, env={}) for side in self._sides]
        what = list(map(str, self._files)), self._selection, self._method
        return _Job(cluster.project, *what, bare, packed, self._timings, record)

    def results(
        self, record: BenchRecord, on_case: Callable[[CaseInfo, int, int | None], object]
    ) -> Generator[Result, None, None]:
        root = Path(self._sides[0].origin.tree or Path.cwd())
        if outside := [file for file in self._files if not file.is_relative_to(root)]:
            raise ClusterError(f"--ray ships {root}, and {outside[0]} is not in it")
        with contextlib.closing(Cluster(self._address, root)) as cluster:
            for part, traces in self._parts(cluster, cluster.ray.put(self._job(cluster, record))):
                self._take(part, record)
                for name, data in traces.items():
                    replace_file(Path(str(self._method.traces), name), data)
                for result in part.results:
                    on_case(result, len(record.results), None)
                    yield result
        if record.shard is not None:
            record.shard.elsewhere = self.elsewhere

    def _parts(
        self, cluster: Cluster, job: object
    ) -> Generator[tuple[BenchRecord, dict[str, bytes]], None, None]:
        ray, has_gpus = cluster.ray, cluster.total("GPU") > 0
        nodes = [node for node in cluster.nodes if node.get("GPU" if has_gpus else "CPU")]
        count = _PARTS_FOR_A_NODE * max(1, len(nodes))
        cores = min((node.get("CPU", 0) for node in nodes), default=1)
        task = ray.remote(_run_part).options(num_cpus=cores, num_gpus=int(has_gpus), max_retries=0)
        losses: Counter[int] = Counter()

        def start(index: int) -> object:
            return task.remote(job, [*self._splits, Shard(index, count)])

        running, had_room = {start(index): index for index in range(1, count + 1)}, monotonic()
        while running:
            if ray.cluster_resources().get("CPU", 0) >= cores:
                had_room = monotonic()
            elif monotonic() - had_room > TIME_TO_PLACE:
                raise ClusterError(f"--ray: the cluster has had no room for {TIME_TO_PLACE:g} s")
            for ready in ray.wait(list(running), timeout=1)[0]:
                index = running.pop(ready)
                try:
                    outcome = ray.get(ready)
                except Exception as error:
                    if not cluster.is_loss(error):
                        raise cluster.refusal(error) from None
                    losses[index] += 1
                    if losses[index] < _MOST_LOSSES:
                        running[start(index)] = index
                    else:
                        self._on_error(f"part {index}/{count} lost its node {_MOST_LOSSES} times")
                    continue
                if isinstance(outcome, RefusedError):
                    raise outcome
                yield outcome

    def _take(self, part: BenchRecord, record: BenchRecord) -> None:
        assert part.shard is not None
        others = set(part.shard.elsewhere)
        self._elsewhere = others if self._elsewhere is None else self._elsewhere & others
        if part.results and not record.results:
            record.machine, record.comparison = part.machine, part.comparison
        elif part.results and part.machine.processor != record.machine.processor:
            part.notes.append("warning: the parts ran on different processors")
        record.notes += [note for note in part.notes if note not in record.notes]
        for error in part.errors:
            if error not in self._errors:
                self._errors.add(error)
                self._on_error(error)
