"""`torchrig trace`."""

import contextlib
import importlib.util
import os
import re
import runpy
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import click

from torchrig._cli.helping import Command, options_under
from torchrig._cli.options import JSON, Parsed, keep_inputs, output_option, warn
from torchrig._pytest.options import Heading
from torchrig._records.status import FAILED, INTERRUPTED

_OUTPUT = ("-o", "--output")
_RANKS_AND_SIZES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_TERMINATED = 128 + signal.SIGTERM
_choosing_option = options_under(Heading.CHOOSING)


class _Command(Command):
    """Takes the first -o, before the script or after it. All else after it is the script's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = args[: args.index("--")] if "--" in args else list(args)
        rest = args[len(words) + 1 :]
        ours = []
        for position, word in enumerate(words):
            if word.partition("=")[0] in _OUTPUT:
                taken = slice(position, position + (1 if "=" in word else 2))
                ours = words[taken]
                words[taken] = []
                if position and not ours[-1].endswith((".json", ".gz")):
                    raise click.UsageError(
                        f"{' '.join(ours)} names no .json or .gz file. If it is the script's "
                        "flag, put -- before it; if it is torchrig's, put it before the script"
                    )
                break
        return super().parse_args(ctx, [*ours, *words, *rest])


class _Terminated(BaseException):
    """SIGTERM has come, and the script has no handler of its own."""


def _parse_steps(text: str) -> range:
    found = re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{1,18})\s*", text)
    if found is None or int(found[1] or 0) >= int(found[2]):
        raise ValueError(f"{text!r} is no range of steps such as 10:13, which is 10, 11 and 12")
    return range(int(found[1] or 0), int(found[2]))


def _of_this_rank(output: Path) -> Path:
    """Put the rank in the name, where a launcher has started several."""
    for rank, size in _RANKS_AND_SIZES:
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "1") != "1":
            stem, dot, suffixes = output.name.partition(".json")
            if not dot:
                stem = output.stem
                suffixes = output.suffix
            return output.with_name(f"{stem}.rank{os.environ[rank]}{dot}{suffixes}")
    return output


@contextlib.contextmanager
def _unwinding_at_sigterm(mark: Callable[[str], object]) -> Iterator[None]:
    own_pid = os.getpid()

    def on_sigterm(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != own_pid:  # A fork has inherited this.
            signal.raise_signal(number)
        mark("SIGTERM")
        raise _Terminated

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _stamp(path: Path) -> tuple[int, int] | None:
    return (
        (path.stat().st_mtime_ns, size)
        if path.is_file() and (size := path.stat().st_size)
        else None
    )


def _run_script(script: Path) -> None:
    """As Python would. runpy would take `__main__` away before the script's exit handlers run."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(script)
    exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(main))


def _program(target: str, is_module: bool) -> Callable[[], object]:
    """Return what runs it, with the import path as Python would have it."""
    if not is_module:
        if not os.path.isfile(target):
            raise click.UsageError(f"{target}: no such script. For a module, use -m")
        sys.path[:1] = [os.path.dirname(os.path.realpath(target))]
        return partial(_run_script, Path(target).absolute())
    sys.path[:1] = [os.getcwd()]
    package = target.partition(".")[0]
    if not (package.isidentifier() and importlib.util.find_spec(package)):
        raise click.UsageError(f"-m: there is no module {target!r}")
    return partial(runpy.run_module, target, run_name="__main__", alter_sys=True)


def _status_of(program: Callable[[], object]) -> int:
    import traceback

    try:
        program()
        return 0
    except _Terminated:
        return _TERMINATED
    except SystemExit as stop:
        if isinstance(stop.code, str):
            click.echo(stop.code, err=True)
        return (stop.code or 0) if isinstance(stop.code, int | None) else 1
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else FAILED


@click.command(cls=_Command, context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@_choosing_option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@_choosing_option(
    "--steps",
    type=Parsed("A:B", _parse_steps),
    help="Keep only the optimizer steps from A to just before B, counting from 0.",
)
@output_option(
    *_OUTPUT,
    type=JSON,
    default="trace.json",
    help="Write the trace here (default: trace.json). A name that ends in .gz is compressed.",
)
def trace(
    script: str, args: tuple[str, ...], is_module: bool, steps: range | None, output: Path
) -> int:
    """Run a script, and record its operators, modules and memory.

    The trace opens in Perfetto and in `torchrig show`. Words after `--` are all the script's.

    \b
    Example:
      torchrig trace -o step.json train.py --flag-of-the-script
      torchrig trace --steps 10:13 -m package.train
    """
    from torchrig._probes.profiling import steps as some_steps
    from torchrig._probes.profiling import tracing
    from torchrig._records.traces import trace_file
    from torchrig._report.terminal import trace_summary

    output = _of_this_rank(output)
    program = _program(script, is_module)
    keep_inputs([] if is_module else [Path(script)], {"output": output})
    if _stamp(output) and not trace_file.looks_like_one(output):
        raise click.UsageError(
            f"{output} is not a trace, and would be overwritten. Name another file with -o, and "
            "put -- before the script's own flags"
        )
    ours = _stamp(output)
    sys.argv = [script, *args]
    troubles: list[str] = []

    def keep_out_of_the_way() -> None:
        nonlocal output, ours
        if _stamp(output) != ours:
            warn(f"the script wrote {output} itself, so the trace goes beside it")
            output = recorded._write_to(output.with_name(f"torchrig-{output.name}"))
            ours = _stamp(output)

    @contextlib.contextmanager
    def writing_early() -> Iterator[None]:
        nonlocal ours
        keep_out_of_the_way()
        yield
        ours = _stamp(output)
        click.echo(f"torchrig: the steps are in {output}, and the script goes on", err=True)

    recording = tracing.quietly(output, troubles.append, yields=False)
    if steps is not None:
        recording = some_steps.only(steps, output, troubles.append, warn, writing_early)
    with recording as recorded:
        with _unwinding_at_sigterm(recorded._mark_signal):
            status = _status_of(program)
        keep_out_of_the_way()
    if troubles:
        click.echo(f"ERROR: no trace was written: {troubles[0]}", err=True)
    elif output.is_file():
        print("\n".join(trace_summary.summary(*recorded._found, is_part=steps is not None)))
        click.echo(f"\nWritten to {output}; open it in Perfetto, or with torchrig show --html.")
    if status == _TERMINATED and recorded._signal is not None:
        signal.raise_signal(signal.SIGTERM)  # Without it, Python would wait for threads.
    if status and not troubles:
        click.echo(f"ERROR: {script} exited with status {status}", err=True)
    return status or (FAILED if troubles else 0)
