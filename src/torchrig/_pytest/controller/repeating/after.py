"""`--after`: replaying the failures that did not come back when their tests ran alone."""

import subprocess
import sys
from pathlib import Path

import pytest

from torchrig._pytest.controller.repeating.arguments import without_paths
from torchrig._pytest.controller.repeating.command import Command
from torchrig._pytest.controller.repeating.replay import failures_in
from torchrig._records import reading
from torchrig._records.files import UnreadableError
from torchrig._records.run import RunRecord
from torchrig._records.shards import steady
from torchrig._records.status import FINE
from torchrig._records.units import some_of
from torchrig._report.text import harmless


def _say(text: str) -> None:
    print(harmless(f"torchrig: {text}"), flush=True)


def replay_what_passed(config: pytest.Config, path: Path, alone: RunRecord, status: int) -> int:
    """Replay the record's failures that passed `alone` or were not found, and return the status."""
    outcome = "passed alone" if status == FINE else "could not be found alone"
    try:
        recorded = reading.read(path, _say, RunRecord)
    except UnreadableError as error:
        _say(f"it {outcome}, and what ran before it is not known: {error}")
        return status
    named = {*(steady(test.id) for test in alone.tests), *alone.imports_s}
    if status != FINE:  # Its parameter may come from what another file's import registers.
        named = set(map(steady, Command(config, alone.seed, None).paths.values()))
    ids = [name for name in dict.fromkeys(failures_in(recorded)) if steady(name) in named]
    if not ids:
        _say(f"it {outcome}, and {path} holds no failure of it")
        return status
    which = "it" if len(ids) == 1 else "each"
    _say(f"{some_of(ids)} {outcome}, so {which} will run again after what ran before it")
    typed = without_paths(map(str, config.invocation_params.args), config.option.file_or_dir)
    command = [sys.executable, "-m", "torchrig", "replay", str(path), *ids, "--", *typed]
    # pytest and the conftests can be loaded only once in a process.
    with subprocess.Popen(command, cwd=config.invocation_params.dir) as replay:
        try:
            return replay.wait()
        except KeyboardInterrupt:
            replay.terminate()
            return replay.wait()
