"""`torchrig trace`."""

import os
import sys
from pathlib import Path
from types import ModuleType

import click

from torchrig._cli.options import JSON, keep_inputs, warn
from torchrig._records.status import FAILED, INTERRUPTED

_OUTPUT = ("-o", "--output")


class _Command(click.Command):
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


def _stamp(path: Path) -> tuple[int, int] | None:
    return (
        (path.stat().st_mtime_ns, size)
        if path.is_file() and (size := path.stat().st_size)
        else None
    )


def _run(script: Path) -> int:
    """As Python would. runpy would take `__main__` away before the script's exit handlers run."""
    import traceback

    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(script)
    try:
        exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(main))
        return 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            click.echo(stop.code, err=True)
        return (stop.code or 0) if isinstance(stop.code, int | None) else 1
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else FAILED


@click.command(cls=_Command, context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option(
    *_OUTPUT, type=JSON, default="trace.json", help="Default: trace.json; .gz compresses."
)
def trace(script: Path, args: tuple[str, ...], output: Path) -> int:
    """Run a script, and record its operators, modules and memory.

    The trace opens in Perfetto and in `torchrig show`. Words after `--` are all the script's.

    \b
    Example:
      torchrig trace -o step.json train.py --flag-of-the-script
    """
    from torchrig._probes.profiling import tracing
    from torchrig._records.traces import trace_file
    from torchrig._report.terminal import trace_summary

    keep_inputs([script], {"output": output})
    if _stamp(output) and not trace_file.looks_like_one(output):
        raise click.UsageError(
            f"{output} is not a trace, and would be overwritten. Name another file with -o, and "
            "put -- before the script's own flags"
        )
    before = _stamp(output)
    sys.argv = [str(script), *args]
    sys.path[:1] = [os.path.dirname(os.path.realpath(script))]
    troubles: list[str] = []
    with tracing.quietly(output, troubles.append, yields=False) as recorded:
        status = _run(script.absolute())
        if _stamp(output) != before:
            warn(f"the script wrote {output} itself, so the trace goes beside it")
            output = recorded._write_to(output.with_name(f"torchrig-{output.name}"))
    if troubles:
        click.echo(f"ERROR: no trace was written: {troubles[0]}", err=True)
        return status or FAILED
    if output.is_file():
        print("\n".join(trace_summary.summary(*recorded._found)))
        click.echo(f"\nWritten to {output}; open it in Perfetto, or with torchrig show --html.")
    if status:
        click.echo(f"ERROR: {script} exited with status {status}", err=True)
    return status
