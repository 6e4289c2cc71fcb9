"""The `torchrig` command's subcommands, and how their errors become its exit status."""

import errno
import io
import os
import sys

import click

import torchrig
from torchrig._cli.bench import bench
from torchrig._cli.compare import compare
from torchrig._cli.helping import Group
from torchrig._cli.replay import replay
from torchrig._cli.show import show
from torchrig._cli.test import test
from torchrig._cli.trace import trace
from torchrig._cli.warm import warm
from torchrig._records.files import UnreadableError
from torchrig._records.status import INTERNAL_ERROR, INTERRUPTED, WRONG_USAGE

_COMMANDS = (test, replay, bench, compare, trace, show, warm)


@click.group(
    cls=Group, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(torchrig.__version__, prog_name="torchrig")
def cli() -> None:
    """Run tests and benchmarks of PyTorch code in disposable processes.

    `torchrig COMMAND --help` lists the options of a command.

    \b
    Example:
      torchrig test tests/ -j4 --timeout 60
      torchrig bench benchmarks/ -k matmul
    """


def _replace_closed_streams() -> None:
    """Or the first file to be opened would get a standard stream's number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := open(os.devnull, mode))  # noqa: SIM115
            setattr(sys, f"__{name}__", stream)


def _drop_unwritable_output() -> None:
    """Or Python would try again as it exits, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run(words: list[str]) -> int:
    _replace_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper) and words[:1] != ["test"]:
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = cli.main(words, prog_name="torchrig", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        click.echo(f"ERROR: {error.format_message()}" if words else error.message, err=True)
        status = WRONG_USAGE
    except UnreadableError as error:
        click.echo(f"ERROR: {error}", err=True)
        status = WRONG_USAGE
    except BrokenPipeError:
        _drop_unwritable_output()
        status = INTERNAL_ERROR
    except OSError as error:
        is_unnamed = error.errno in (errno.ENOSPC, errno.EDQUOT) and error.filename is None
        where = ", for the output or a plugin's report" if is_unnamed else ""
        click.echo(f"ERROR: {error}{where}", err=True)
        _drop_unwritable_output()
        status = INTERNAL_ERROR
    except click.Abort:
        status = INTERRUPTED
    return status
