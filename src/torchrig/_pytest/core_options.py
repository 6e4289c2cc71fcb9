"""The options of the core. Each feature declares its own."""

from functools import partial
from pathlib import Path
from typing import Any

from torchrig._pytest.option_parsers import (
    log_file,
    number_of_jobs,
    number_of_ranks,
    one_of,
    parse_shard,
    timings_file,
    whole_number,
)
from torchrig._pytest.options import Heading, Option
from torchrig._records.files import output_file
from torchrig._records.units import parse_duration, parse_memory_cap

DEFAULT_TIMEOUT = 300.0
ISOLATIONS = ("worker", "file", "test")
_STARTS = ("auto", "fork", "spawn")
ONLY_HELP = "Run only the test with exactly this id, even if its name holds `::`. May be repeated."
DEBUG_LOG_HELP = "Log what torchrig's own processes do, to see why a run hangs or starts slowly."

_CORE: list[Option[Any]] = [
    Option(
        "jobs",
        0,
        help="Run N worker processes at a time (default: as the cores, memory and GPUs allow).",
        heading=Heading.WORKERS,
        metavar="N",
        parse=number_of_jobs,
        without_workers="works",
        changes_outcomes=False,
        is_harmless=True,
    ),
    Option(
        "isolate",
        ISOLATIONS[0],
        help="Give each file or each test a process of its own (default: worker, where a process "
        "runs as many tests as it can).",
        heading=Heading.WORKERS,
        metavar="|".join(ISOLATIONS),
        parse=one_of(*ISOLATIONS),
        without_workers="idle",
        is_harmless=True,
        on_baselines="must agree",
    ),
    Option(
        "start",
        _STARTS[0],
        help="Fork workers from a process that has done the imports, or spawn fresh interpreters "
        "(default: auto, which forks where that is safe).",
        heading=Heading.WORKERS,
        metavar="|".join(_STARTS),
        parse=one_of(*_STARTS),
        without_workers="works",
        changes_outcomes=False,
        is_harmless=True,
        on_baselines="must agree",
    ),
    Option(
        "devices",
        None,
        help="With spread (the default), cuda:0 is another GPU in each worker. With all, every "
        "worker sees the GPUs in the same order.",
        heading=Heading.WORKERS,
        metavar="spread|all",
        parse=one_of("spread", "all"),
        without_workers="works",
        is_harmless=True,
    ),
    Option(
        "ranks",
        0,
        help="Run each test in N processes at once, as torchrun would.",
        heading=Heading.WORKERS,
        metavar="N",
        parse=number_of_ranks,
        is_harmless=True,
        on_baselines="must agree",
        affects_listing=True,
        conflicts=("ray",),
    ),
    Option(
        "timeout",
        DEFAULT_TIMEOUT,
        help="Fail a test that takes longer than this, such as 60 or 5m; 0 is no limit (default: "
        "300 s of doing no work, or 30 minutes in all).",
        heading=Heading.LIMITS,
        metavar="SECONDS",
        parse=parse_duration,
        without_workers="idle",
        is_harmless=True,
        on_baselines="must agree",
    ),
    Option(
        "max-memory",
        0,
        help="Fail a test whose process, with its children, holds more memory than this, such as "
        "4GB.",
        heading=Heading.LIMITS,
        metavar="SIZE",
        parse=parse_memory_cap,
        without_workers="idle",
        is_harmless=True,
        on_baselines="must agree",
    ),
    Option(
        "retries",
        0,
        help="Run a failed test again in a fresh process, up to N times. If it then passes, it is "
        "reported as flaky.",
        heading=Heading.FLAKY,
        metavar="N",
        parse=whole_number(0),
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
    ),
    Option(
        "seed",
        0,
        help="Derive each test's random seed from N, to repeat a run (default: a random N, which "
        "the header prints).",
        heading=Heading.FLAKY,
        metavar="N",
        parse=whole_number(0),
        without_workers="works",
        in_commands=False,
    ),
    Option(
        "hungriest",
        0,
        help="List the N tests with the highest peak memory.",
        heading=Heading.CHECKS,
        metavar="N",
        parse=whole_number(0),
        changes_outcomes=False,
        is_harmless=True,
    ),
    Option(
        "after",
        None,
        help="If the chosen tests pass alone, run them again after the tests that came before "
        "them in the run that --json saved to FILE.",
        heading=Heading.FLAKY,
        metavar="FILE",
        parse=Path,
        without_workers="idle",
        in_commands=False,
        path="input",
    ),
    Option(
        "shard",
        None,
        help="Split the tests into N parts and run the I-th, from 1/N to N/N. `torchrig show` "
        "merges the parts' results.",
        heading=Heading.SPLITTING,
        metavar="I/N",
        parse=parse_shard,
        changes_outcomes=False,
        in_commands=False,
        in_repeats="refused",
        on_baselines="dropped",
        affects_listing=True,
    ),
    Option(
        "timings",
        None,
        help="Balance shards and workers by the durations in this file, which `torchrig show "
        "--timings` writes.",
        heading=Heading.SPLITTING,
        metavar="FILE",
        parse=timings_file,
        without_workers="works",
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
        path="input",
    ),
    Option(
        "plan",
        False,
        help="Print the order that tests would run in and the predicted time, and run nothing.",
        heading=Heading.CHOOSING,
        changes_outcomes=False,
        in_repeats="refused",
        affects_listing=True,
    ),
    Option(
        "watch",
        False,
        help="Whenever a file is saved, run the tests that it affects, with the last failures "
        "first.",
        heading=Heading.EDITING,
        changes_outcomes=False,
        in_commands=False,
        in_repeats="refused",
    ),
    Option(
        "warm",
        False,
        help="Start sooner, from a background server that keeps torch and other installed "
        "packages imported. `torchrig warm stop` ends it.",
        heading=Heading.EDITING,
        without_workers="works",
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
        on_baselines="dropped",
    ),
    Option(
        "ray",
        None,
        help="Run the workers on the Ray cluster at HOST:PORT, or give auto for the one that this "
        "machine is in.",
        heading=Heading.SPLITTING,
        metavar="ADDRESS",
        parse=str,
        in_repeats="refused",
        affects_listing=True,
    ),
    Option(
        "json",
        None,
        help="Save the results, for `torchrig show`, `torchrig replay` or your own scripts.",
        heading=Heading.OUTPUT,
        metavar="FILE",
        parse=output_file,
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
        path="output",
        affects_listing=True,
    ),
    Option(
        "html",
        None,
        help="Write the results as one web page that works offline.",
        heading=Heading.OUTPUT,
        metavar="FILE",
        parse=partial(output_file, suffix=".html"),
        changes_outcomes=False,
        in_commands=False,
        in_repeats="if typed",
        path="output",
        affects_listing=True,
    ),
    Option(
        "debug-log",
        None,
        help=DEBUG_LOG_HELP,
        heading=Heading.OUTPUT,
        metavar="FILE",
        parse=log_file,
        without_workers="works",
        changes_outcomes=False,
        in_commands=False,
        path="output",
    ),
]
CORE_OPTIONS = {option.field: option for option in _CORE}
