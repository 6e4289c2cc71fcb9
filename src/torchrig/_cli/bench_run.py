"""Carrying out `torchrig bench`: from its options to a plan, a run and an exit status."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import click
from msgspec import UNSET

import torchrig
from torchrig._baseline import history, versions
from torchrig._baseline.building import in_place
from torchrig._baseline.building.command import Builder, BuildError
from torchrig._baseline.checkouts import Checkouts
from torchrig._baseline.versions import RefusedError, Version
from torchrig._bench.api import MODES
from torchrig._bench.controller.run import (
    OnCase,
    Run,
    commit_facts,
    commit_of,
    describe_machine,
    find_files,
)
from torchrig._bench.plan import BadInputError, Method, Selection, keyword_matcher
from torchrig._cli.bench_outputs import Outputs, outdate_reports
from torchrig._cli.options import keep_inputs
from torchrig._probes.native import building
from torchrig._process import debug_log
from torchrig._process.git import GitError
from torchrig._process.process import CannotStartError
from torchrig._process.signals import stop_at_sigterm
from torchrig._records import account, credentials
from torchrig._records.bench import BenchRecord, CaseInfo, Comparison
from torchrig._records.files import printable
from torchrig._records.shards import Shard
from torchrig._records.status import FAILED, FINE, INTERRUPTED, NOTHING_RAN
from torchrig._report import operator_formats
from torchrig._report.text import harmless

NOISE_CASES = Path(torchrig.__file__).parent / "_bench" / "child" / "noise_cases.py"
_USUAL_FOLDER = Path("benchmarks")
_CHECK_TIMEOUT = 300.0


def _split(*lists: str | None) -> tuple[str, ...]:
    names = map(str.strip, ",".join(each for each in lists if each and each != "None").split(","))
    return tuple(dict.fromkeys(filter(None, names)))


def _selection(options: dict[str, Any]) -> Selection:
    keyword_matcher(options["keyword"])
    unknown = set(modes := _split(*options["modes"])) - set(MODES)
    if unknown:
        raise BadInputError(f"--mode: {unknown.pop()!r} is not one of {', '.join(MODES)}")
    unfiltered = options["list_tests"] or options["list_ops"]
    return Selection(
        keyword=options["keyword"],
        tags=("all",) if unfiltered else _split(*options["tags"], options["tag_filter"]),
        devices=_split(*options["devices"]),
        modes=modes,
        compilers=_split(*options["compilers"], "inductor" if options["use_compile"] else None),
        operators=_split(options["operators"]),
        first_letters=options["operator_range"] or frozenset(),
        test_name=options["test_name"],
        forward_only=bool(options["forward_only"]),
        jit=bool(options["use_jit"]),
    )


def _method(options: dict[str, Any]) -> Method:
    usual = Method()
    timeout = options["timeout"]
    warmup = options["warmup_iterations"]
    budget = options["budget"]
    return Method(
        check=options["check"],
        sanitize=options["sanitize"],
        threads=options["threads"] or options["omp_num_threads"] or 0,
        mkl_threads=options["mkl_num_threads"] or options["threads"] or 0,
        timeout=_CHECK_TIMEOUT * options["check"] if timeout is None else timeout,
        max_memory=options["max_memory"] or 0,
        budget=usual.budget if budget is None else budget,
        comparing_budget=usual.comparing_budget if budget is None else budget,
        margin=options["margin"],
        traces=options["traces"] and str(options["traces"]),
        bisects=options["bisect"],
        fewest_processes=max(usual.fewest_processes, options["num_runs"] or 0),
        block_length=max(0, options["iterations"] or 0) or None,
        warmup_calls=None if warmup == -1 else warmup,
        least_measured=options["min_time_per_test"] or 0,
    )


def _prepare_to_sanitize(options: dict[str, Any]) -> None:
    if not options["check"]:
        raise BadInputError("--sanitize would distort the times; add --check")
    try:
        building.library("guards")
    except building.UnavailableError as error:
        raise BadInputError(f"--sanitize: {error}") from None


def _refuse_pairs(options: dict[str, Any]) -> None:
    asked = [name for name in ("against", "against_python") if options[name] is not None]
    asked += [name for name in ("noise", "check") if options[name]]
    if len(asked) > 1:
        first, second = (f"--{name.replace('_', '-')}" for name in asked[:2])
        raise BadInputError(f"{first} and {second} cannot be used together")
    if options["check"] and options["traces"]:
        raise BadInputError("--check and --traces cannot be used together")
    if options["sanitize"]:
        _prepare_to_sanitize(options)
    has_a_baseline = options["against"] is not None or options["against_python"] is not None
    if options["memory_margin"] is not None and not has_a_baseline:
        raise BadInputError("--memory-margin needs a baseline; add --against or --against-python")
    if options["bisect"] and options["against"] is None:
        raise BadInputError("--bisect needs a commit that was good; add --against REF")
    for name in ("bisect", "build"):
        if options[name] and options["ray"] is not None:
            raise BadInputError(f"--{name} and --ray cannot be used together")
    if options["build"] is not None and not options["build"].strip():
        raise BadInputError("--build: the command is empty")


def _say(text: str) -> None:
    click.echo(f"torchrig: {harmless(text)}", err=True)


def _versions(
    options: dict[str, Any], file: Path, ours: Version, held: contextlib.ExitStack
) -> tuple[list[Version], Comparison | None, Checkouts | None]:
    """Build what is to be built, and return the versions to run. `held` clears up after them."""
    builder = options["build"] and Builder(options["build"], Path.cwd(), _say)
    if options["against"] is not None:
        tree, commit = versions.find_ref(options["against"], file.parent)
        if options["bisect"]:  # A shallow clone is refused before any timing.
            history.since(tree, commit)
        checkouts = held.enter_context(contextlib.closing(Checkouts(tree, builder)))
        theirs = versions.of_checkout(checkouts.of(commit, options["against"]), ours.env)
        comparison = Comparison(kind="ref", baseline=printable(theirs.label), commit=commit)
        return [versions.of_working_tree(ours, checkouts), theirs], comparison, checkouts
    if builder is not None:
        in_place.build_alone(Path.cwd(), builder)
    if options["against_python"] is not None:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="torchrig-")))
        theirs = versions.against_python(options["against_python"], ours, scratch)
        label = printable(theirs.label)
        version = theirs.python_version
        return [ours, theirs], Comparison(kind="python", baseline=label, python=version), None
    return [ours], Comparison(kind="noise", baseline="itself") if options["noise"] else None, None


def _files(options: dict[str, Any]) -> dict[str, Path | None]:
    names = ("json_file", "csv_file", "markdown", "html", "junitxml", "debug_log", "output_csv")
    return {name: options[name] for name in (*names, "output_json", "output_json_for_dashboard")}


def run_bench(options: dict[str, Any]) -> int:
    if not (options["paths"] or options["noise"] or _USUAL_FOLDER.is_dir()):
        raise click.UsageError(
            "there is no benchmarks/ folder here; make one with a bench_*.py in it, "
            "or name the files or folders to run"
        )
    options["paths"] = options["paths"] or [NOISE_CASES if options["noise"] else _USUAL_FOLDER]
    stop_at_sigterm()
    keep_inputs([*options["paths"], options["timings"] and options["timings"][0]], _files(options))
    log = debug_log.writing(options["debug_log"], options["arguments"])
    with log, contextlib.ExitStack() as held:
        try:
            return _run(options, held)
        except (BadInputError, BuildError, RefusedError, CannotStartError, GitError) as error:
            flag = "--against: " if isinstance(error, GitError) else ""
            raise click.UsageError(harmless(printable(f"{flag}{error}"))) from None


def _run(options: dict[str, Any], held: contextlib.ExitStack) -> int:
    errors: list[str] = []

    def on_error(text: str) -> None:
        errors.append(printable(text))
        click.echo(f"ERROR: {harmless(errors[-1])}", err=True)

    only_lists = options["listing"] or options["list_tests"] or options["list_ops"]
    if not only_lists:
        outdate_reports(options)
    files = find_files(options["paths"])
    method = _method(options)
    selection = _selection(options)
    _refuse_pairs(options)
    both, comparison, checkouts = _versions(options, files[0], Version(method.environment()), held)
    shard = options["shard"]
    timings = options["timings"][1].benchmarks if options["timings"] else {}
    plan = files, selection, method, both, on_error, [shard] if shard else [], timings
    run = Run(*plan, checkouts=checkouts)
    if options["ray"] is not None and not only_lists:
        from torchrig._bench.controller.cluster_run import ClusterRun

        run = ClusterRun(*plan, options["ray"])
    if only_lists:
        found = _list(run, options)
        status = FAILED if errors else FINE
    else:
        record = BenchRecord(
            torchrig=torchrig.__version__,
            arguments=list(map(printable, credentials.masked(options["arguments"]))),
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            commit=commit_of(files[0].parent),
            commit_facts=commit_facts(files[0].parent) or UNSET,
            check=method.check,
            margin=method.margin,
            memory_margin=options["memory_margin"],
            machine=describe_machine(),
            comparison=comparison,
            shard=shard and Shard(shard.index, shard.count),
        )
        record.errors = errors
        _measure(run, record, Outputs(record, options))
        status = account.status_of_benchmarks(record)
        if status == INTERRUPTED:
            return status
        _refuse_a_useless_environment(record)
        found = bool(record.results)
        if found and (gap := account.gap(record)):
            click.echo(f"ERROR: {gap}", err=True)
    if not found and not errors and not run.elsewhere:
        where = ", ".join(map(str, options["paths"]))
        no_filters = {"--list", *map(str, options["paths"])}
        typed = (word for word in options["arguments"] if word not in no_filters)
        cause = f"matches {' '.join(typed)}"
        if not selection.wants_device("cpu"):
            cause += "; a benchmark with no `device` parameter runs only on the CPU"
        if selection == Selection():
            cause = "is declared with @torchrig.benchmark, uses the benchmark fixture, "
            cause += "or is tagged short for operator_benchmark"
        click.echo(f"ERROR: no case in {where} {cause}", err=True)
        return NOTHING_RAN
    return status


def _refuse_a_useless_environment(record: BenchRecord) -> None:
    """One that imports the files, yet fails every case, must not pass for a clean comparison."""
    if record.comparison is not None and record.comparison.kind == "python":
        olds = [each.baseline for each in record.results if each.baseline and each.status == "ok"]
        if olds and all(old.status not in ("ok", "skipped") for old in olds):
            label = record.comparison.baseline
            why = olds[0].message.partition("\n")[0]
            raise RefusedError(f"--against-python: {label} cannot run the cases: {why}")


def _list(run: Run, options: dict[str, Any]) -> bool:
    found = False
    operators: set[str] = set()
    if options["list_tests"] or options["list_ops"]:
        print(operator_formats.header(options["tag_filter"] or "short"))
        print("# List of tests:" if options["list_tests"] else "# List of Operators to run:")
    with contextlib.closing(run.listing()) as batches:
        for infos in batches:
            found = True
            if options["list_tests"]:
                lines = [f"# {each.operator_case or each.id}" for each in infos]
            elif options["list_ops"]:
                lines = [*dict.fromkeys(f"# {e.name}" for e in infos if e.name not in operators)]
                operators.update(each.name for each in infos)
            else:
                lines = [each.id if each.operator_case else each.label for each in infos]
            sys.stdout.write(harmless("".join(f"{line}\n" for line in lines)))
            sys.stdout.flush()
    return found


def _measure(run: Run, record: BenchRecord, outputs: Outputs) -> None:
    with contextlib.closing(outputs), contextlib.suppress(KeyboardInterrupt):
        with _progress() as on_case, contextlib.closing(run.results(record, on_case)) as results:
            for result in results:
                outputs.add(result)
        record.complete = True


@contextlib.contextmanager
def _progress() -> Iterator[OnCase]:
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # Drawn between cases only: a refresh thread would compete with what is being timed.
    with progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("importing", total=None)

        def on_case(info: CaseInfo, number: int, count: int | None) -> None:
            bar.tasks[0].total = count
            bar.update(task, description=harmless(info.label), completed=number, refresh=True)

        bar.refresh()
        yield on_case
