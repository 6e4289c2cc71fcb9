"""`torchrig bench`: its options. The work is in `bench_run`, which is loaded only when needed."""

from pathlib import Path
from typing import Any

import click

from torchrig._cli.helping import Command, options_under
from torchrig._cli.options import (
    CSV,
    JSON,
    XML,
    Parsed,
    comparing_option,
    margin_options,
    output_option,
    report_options,
)
from torchrig._pytest.core_options import DEBUG_LOG_HELP
from torchrig._pytest.option_parsers import log_file, parse_shard, timings_file, whole_number
from torchrig._pytest.options import Heading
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
_COUNT = Parsed("n", whole_number(1))
_choosing_option = options_under(Heading.CHOOSING)
_measuring_option = options_under(Heading.MEASURING)
_limiting_option = options_under(Heading.LIMITS)
_splitting_option = options_under(Heading.SPLITTING)


class _Command(Command):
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
@_choosing_option(
    "-k",
    "keyword",
    default="",
    metavar="EXPRESSION",
    help="Run only the cases whose ids match, such as 'conv and not n=1'.",
)
@_choosing_option(
    "--tag",
    "tags",
    multiple=True,
    metavar="TAG",
    help="Run only the benchmarks that have one of these tags. This and the next three may be "
    "repeated, or take a list with commas.",
)
@_choosing_option(
    "--device",
    "devices",
    multiple=True,
    metavar="DEVICE",
    help="Run on this device, such as cpu, cuda or cuda:1.",
)
@_choosing_option(
    "--mode",
    "modes",
    multiple=True,
    metavar="MODE",
    help="Time forward or backward for a function, and eval or train for a model.",
)
@_choosing_option(
    "--compiler",
    "compilers",
    multiple=True,
    metavar="NAME",
    help="Run as eager, or under this torch.compile backend, such as inductor.",
)
@_choosing_option("--list/--no-list", "listing", help="Print the cases, and run none.")
@_measuring_option("--threads", type=_COUNT, help="Give each case N CPU threads.")
@_measuring_option(
    "--budget",
    type=_SECONDS,
    help="Spend about this long on each case; more gives narrower intervals (default: 0.35, or "
    "2.7 in a comparison). A case always gets 3 processes, or 4 for each version.",
)
@_measuring_option(
    "--noise/--no-noise",
    help="Compare cases with themselves, to find the smallest change that this machine can "
    "detect. With no path, it uses five cases of its own.",
)
@_measuring_option(
    "--check/--no-check", help="Time nothing. Run each case once, to test that it works."
)
@_measuring_option(
    "--sanitize",
    is_flag=True,
    help="With --check, fail cases that write out of a tensor's bounds, and fill new tensors with "
    "NaN.",
)
@_limiting_option(
    "--timeout",
    type=_SECONDS,
    help="Fail a case if one of its processes takes longer than this (default: no limit, or 300 "
    "with --check).",
)
@_limiting_option(
    "--max-memory",
    type=Parsed("size", parse_memory_cap),
    help="Fail a case whose process holds more memory than this, such as 4GB.",
)
@comparing_option(
    "--against",
    metavar="REF",
    help="Compare with the code at this git branch, tag or commit. The exit status is 1 if a case "
    "is slower or newly fails.",
)
@comparing_option(
    "--against-python",
    metavar="PATH",
    help="As --against, but with another Python or virtual environment, such as one with an older "
    "torch.",
)
@comparing_option(
    "--bisect/--no-bisect", help="With --against, find the commits that made each case slower."
)
@comparing_option(
    "--build",
    metavar="COMMAND",
    help="A shell command that builds the project in place. It runs when the sources have "
    "changed, and for each commit that is compared.",
)
@margin_options
@_splitting_option(
    "--shard",
    type=Parsed("I/N", parse_shard),
    help="Split the cases into N parts and run the I-th, from 1/N to N/N. `torchrig show` merges "
    "the parts' results.",
)
@_splitting_option(
    "--timings",
    type=_TIMINGS,
    help="Balance the shards by the durations in this file, which `torchrig show --timings` "
    "writes.",
)
@_splitting_option(
    "--ray",
    metavar="ADDRESS",
    help="Run on the Ray cluster at HOST:PORT, or give auto for the one that this machine is in.",
)
@output_option(
    "--format",
    "style",
    type=click.Choice(FORMATS),
    default="table",
    help="Use another tool's layout for the output and --json, and operator_benchmark's for "
    "--csv too (default: table).",
)
@output_option(
    "--json",
    "json_file",
    type=JSON,
    help="Save the results, for `torchrig show`, `torchrig compare` or your own scripts.",
)
@output_option("--csv", "csv_file", type=CSV, help="Write a table with a row for each case.")
@report_options
@output_option(
    "--junitxml", type=XML, help="Write a JUnit report for CI, with each case as a test."
)
@output_option(
    "--traces",
    type=Parsed("dir", output_folder),
    help="Write a trace of each case's operators and memory to this folder, for `torchrig show` "
    "or Perfetto.",
)
@output_option("--debug-log", type=Parsed("file", log_file), help=DEBUG_LOG_HELP)
@_operator_options
def bench(**options: Any) -> int:
    """Time benchmarks in fresh processes, or compare them with another version.

    A case is a benchmark with one set of parameters. A folder is searched for bench_*.py and for
    pytest-benchmark files; the default is benchmarks/.
    A file of PyTorch's operator_benchmark runs as it is, and its flags, such as --tag-filter and
    --use-jit, work too.

    \b
    Example:
      torchrig bench benchmarks/ -k matmul --device cuda --csv times.csv
      torchrig bench benchmarks/ --against main --markdown comment.md
    """
    from torchrig._cli.bench_run import run_bench

    return run_bench(options)
