"""The `torchrig` command's first step. A warm client gets no further, so it imports little."""

import gc
import sys

_NOT_HANDED_OVER = {"--no-warm", "--watch", "--pdb", "--trace", "-h", "--help"}


def _asks_for_a_warm_run(words: list[str]) -> bool:
    ours = words[: words.index("--")] if "--" in words else words
    return words[:1] == ["test"] and "--warm" in ours and _NOT_HANDED_OVER.isdisjoint(words)


def main() -> None:
    words = sys.argv[1:]
    status = None
    if _asks_for_a_warm_run(words):
        from torchrig._process.warm import client

        status = client.hand_over("torchrig._cli.commands:run", words)
    if status is None:
        from torchrig._cli import commands

        status = commands.run(words)
    gc.freeze()  # If a conftest imported torch, the collections at exit would take long.
    sys.exit(status)
