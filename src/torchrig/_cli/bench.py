"""`torchrig bench`: its options. The work is in `bench_run`, which is loaded only when needed."""

from pathlib import Path
from typing import Any

import click

from torchrig._cli.options import CSV, JSON, XML, Parsed, margin_options, report_options
from torchrig._pytest.core_options import DEBUG_LOG_HELP
from torchrig._pytest.option_parsers import log_file, parse_shard, timings_file
from torchrig._records.files import output_folder
from torchrig._records.units import parse_duration, parse_memory_cap

FORMATS = ("table", "operator-benchmark", "github-action-benchmark", "pytorch-dashboard")
_YES = ("yes", "true", "t", "y", "1")
_NO = ("no", "false", "f", "n", "0")
_OPTIONAL_ANSWERS = ("--forward-only", "--use-jit", "--use-compile", "--report-aibench")


def _letters(ranges: str) -> frozenset[str]:
    letters: set[str] = set()
    for part in [] if ranges == "None" else ranges.lower().split(","):
        ends = part.strip().split("-")
        if len(ends) > 2 or any(len(end) != 1 for end in ends) or ends[0] > ends[-1]:
            raise ValueError(f"{ranges!r} is not a range of first letters such as a-c or b,e-g")
        letters.update(map(chr, range(ord(ends[0]), ord(ends[-1]) + 1)))
    return frozenset(letters)


_SECONDS = Parsed("seconds", parse_duration)
_TIMINGS = Parsed("file", lambda value: (Path(value), timings_file(value)))
_COUNT = click.IntRange(min=1)


class _Command(click.Command):
    """Takes operator_benchmark's spellings: underscores, and switches with optional answers."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                word = name.replace("_", "-") + equals + value
            if words and words[-1] in _OPTIONAL_ANSWERS and word.lower() in _YES + _NO:
                words[-1] += f"={word}"
            else:
                words.append(word)
        ctx.params["arguments"] = list(args)
        answered = [f"{word}=yes" if word in _OPTIONAL_ANSWERS else word for word in words]
        return super().parse_args(ctx, answered)


def _operator_options(command: Any) -> Any:
    kinds: dict[str, Any] = {
        **dict.fromkeys(_OPTIONAL_ANSWERS, click.BOOL),
        **dict.fromkeys(("--tag-filter", "--operators", "--test-name", "--benchmark-name"), str),
        **dict.fromkeys(("--num-runs", "--omp-num-threads", "--mkl-num-threads"), _COUNT),
        **dict.fromkeys(("--iterations", "--warmup-iterations"), click.IntRange(min=-1)),
        **dict.fromkeys(("--output-json", "--output-json-for-dashboard"), JSON),
        "--output-csv": CSV,
        "--operator-range": Parsed("letters", _letters),
        "--min-time-per-test": _SECONDS,
    }
    for name, kind in kinds.items():
        command = click.option(name, type=kind, hidden=True)(command)
    for name in ("--list-tests", "--list-ops"):
        command = click.option(name, is_flag=True, hidden=True)(command)
    return command


@click.command(cls=_Command)
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@click.option("-k", "keyword", default="", help="Only ids that match, such as 'conv and not n=1'.")
@click.option("--tag", "tags", multiple=True, help="Only benchmarks with one of these tags.")
@click.option("--device", "devices", multiple=True, help="Such as cpu, cuda or cuda:1.")
@click.option("--mode", "modes", multiple=True, help="forward, backward, eval or train.")
@click.option("--compiler", "compilers", multiple=True, help="eager, or a torch.compile backend.")
@click.option("--threads", type=_COUNT, metavar="N", help="CPU threads for each case.")
@click.option(
    "--budget",
    type=_SECONDS,
    help="Time for a case (default: 0.35; in comparisons, 2.7). However short it is, the case "
    "is timed in 3 processes, or 4 pairs.",
)
@click.option("--against", metavar="REF", help="Compare with the code at a git ref.")
@click.option("--against-python", metavar="PATH", help="Compare with another environment.")
@click.option("--build", metavar="COMMAND", help="Build the project in place, and each baseline.")
@click.option("--bisect/--no-bisect", help="With --against, find the commits that made it slower.")
@click.option("--noise/--no-noise", help="Find the smallest change that this machine can detect.")
@margin_options
@click.option("--shard", type=Parsed("I/N", parse_shard), help="Run the I-th of N parts.")
@click.option("--timings", type=_TIMINGS, help="Durations to split by.")
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster.")
@click.option("--list/--no-list", "listing", help="Print the cases; set nothing up.")
@click.option("--check/--no-check", help="Run each case once, as a test.")
@click.option("--sanitize", is_flag=True, help="With --check, fill and guard each fresh tensor.")
@click.option(
    "--timeout", type=_SECONDS, help="For each process (default: none; 300 with --check)."
)
@click.option("--max-memory", type=Parsed("size", parse_memory_cap), help="Such as 4GB.")
@click.option(
    "--format",
    "style",
    type=click.Choice(FORMATS),
    default="table",
    help="For the output, --json and --csv.",
)
@click.option("--json", "json_file", type=JSON, help="Write the run's record.")
@click.option("--csv", "csv_file", type=CSV, help="Write a row for each case.")
@report_options
@click.option("--junitxml", type=XML, help="Write a test for each case.")
@click.option("--traces", type=Parsed("dir", output_folder), help="Write a trace of each case.")
@click.option("--debug-log", type=Parsed("file", log_file), help=DEBUG_LOG_HELP)
@_operator_options
def bench(**options: Any) -> int:
    """Time benchmarks, each case in fresh processes.

    A folder is searched for bench_*.py and for pytest-benchmark files; the default is benchmarks/.
    A file of PyTorch's operator_benchmark runs as it is, and its flags, such as --tag-filter and
    --use-jit, work too.

    \b
    Example:
      torchrig bench benchmarks/ -k matmul --device cuda --csv times.csv
      torchrig bench benchmarks/ --against main --markdown comment.md
    """
    from torchrig._cli.bench_run import run_bench

    return run_bench(options)
