"""The `torchrig` command."""

import gc
import sys

import click

import torchrig
from torchrig._cli.test import test

WRONG_USAGE = 4
INTERRUPTED = 2


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(torchrig.__version__, prog_name="torchrig")
def cli() -> None:
    """Run tests of PyTorch code in warm, disposable processes.

    \b
    Example:
      torchrig test tests/ -j4 --timeout 60
    """


cli.add_command(test)


def main() -> None:
    try:
        status = cli.main(prog_name="torchrig", standalone_mode=False)
    except click.ClickException as error:
        click.echo(f"ERROR: {error.format_message()}" if sys.argv[1:] else error.message, err=True)
        status = WRONG_USAGE
    except click.Abort:
        status = INTERRUPTED
    gc.freeze()  # If a conftest imported torch, the collections at exit would take long.
    sys.exit(status)
