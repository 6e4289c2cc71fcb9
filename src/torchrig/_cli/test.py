"""`torchrig test`: pytest with `--rig`, and shorter names for its options."""

import os
import re
import sys
from collections.abc import Iterator

import click

from torchrig._cli.helping import Command, Row
from torchrig._pytest.core_options import ONLY_HELP
from torchrig._pytest.options import Heading
from torchrig._pytest.registry import all_options

_NAMES = {f"--{option.name}" for option in all_options() if option.metavar}
_SWITCHES = {
    f"--{prefix}{option.name}"
    for option in all_options()
    if not option.metavar
    for prefix in ("", "no-")
}
_ATTACHED_JOBS = re.compile(r"(-[qvxsl]*)j=?(.*)")


def pytest_arguments(words: list[str]) -> Iterator[str]:
    """Respell our options for pytest. click would take apart pytest's own, such as `-kjit`."""
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            yield from remaining
            return
        short = _ATTACHED_JOBS.fullmatch(word)
        if short:
            if short[1] != "-":
                yield short[1]
            word = f"--jobs={short[2]}" if short[2] else "--jobs"
        name, has_value, value = word.partition("=")
        if name not in _NAMES:
            yield f"--rig-{word[2:]}" if word in _SWITCHES else word
            continue
        following = value if has_value else next(remaining, None)
        if following is None or (not has_value and following.startswith("--")):
            raise click.UsageError(f"{name} needs a value")
        # In one word, or pytest might take the value for a test path.
        yield f"--rig-{name[2:]}={following}"


class PassThrough(Command):
    """A command that reads only `--help`, and leaves every other word to pytest."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ours = args[: args.index("--")] if "--" in args else args
        ctx.params["words"] = args
        return super().parse_args(ctx, [word for word in ours if word in ("-h", "--help")])


class _TestCommand(PassThrough):
    """Its help lists the options that pytest will read."""

    def option_rows(self, ctx: click.Context) -> Iterator[tuple[Heading, Row]]:
        yield Heading.CHOOSING, ("--rig-only ID", ONLY_HELP)
        for option in all_options():
            short = "-j, " if option.name == "jobs" else ""
            typed = f"{short}--{option.name} {option.metavar}".rstrip()
            yield option.heading, (typed, option.help)
        yield from super().option_rows(ctx)


def _fix_hash_seed(words: list[str], seed: int | None) -> None:
    """Start again with a worker's hash seed, which Python takes only as it starts."""
    if seed is None or "PYTHONHASHSEED" in os.environ or sys.platform == "win32":
        return
    from torchrig._probes.hash_seeds import hash_seed

    if sys.orig_argv[-len(words) :] == words:  # Or some other program has called this one.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": hash_seed(seed)})


@click.command(cls=_TestCommand, options_metavar="[OPTIONS] [PYTEST ARGS]")
def test(words: list[str]) -> int:
    """Run a pytest suite in worker processes, so that a crash or a hang fails only one test.

    Arguments that are not listed here go to pytest, as does everything after `--`. Each switch
    has a negative, such as --no-leaks. `pytest --rig` does the same, but there --max-memory is
    --rig-max-memory, and in pytest's configuration file it is rig_max_memory.

    \b
    Example:
      torchrig test tests/ -k "not slow" -j4 --timeout 60 --max-memory 8GB
    """
    arguments = ["-ptorchrig", "--rig", *pytest_arguments(words)]
    flags = dict(word.partition("=")[::2] for word in arguments)
    typed = flags.get("--rig-seed", "0" if "--rig-shard" in flags else "")
    seed = int(typed) if typed.isdecimal() else None
    is_debugging = "--pdb" in flags or "--trace" in flags
    if is_debugging:
        _fix_hash_seed(words, seed)
    elif "--rig-watch" in flags and "--rig-no-watch" not in flags:
        from torchrig._pytest.watch.watcher import watch

        return watch(arguments, seed)
    if "--rig-ray" not in flags and not is_debugging:
        from torchrig._pytest.head_start import run_with_a_head_start

        return run_with_a_head_start(arguments, seed)
    from torchrig._pytest import plugin  # noqa: F401 (before pytest would rewrite it)
    from torchrig._pytest.controller.main import run_controller

    return run_controller(arguments)
