"""Where the record lies that this run's printed commands name."""

import contextlib
import os
import zlib
from pathlib import Path

import pytest

from torchrig._pytest.compat import private
from torchrig._pytest.plugin_names import REPLAY
from torchrig._pytest.settings import Settings
from torchrig._records import writing
from torchrig._records.files import printable
from torchrig._records.run import RunRecord

_NAME = "last-failed-run.json"


def _own_file(config: pytest.Config) -> Path | None:
    """Choose pytest's cache folder or, where that is off or cannot be made, its temporary one."""
    with contextlib.suppress(OSError):
        if hasattr(config, "cache"):
            return config.cache.mkdir("torchrig") / _NAME
    with contextlib.suppress(OSError):
        folder = private.basetemp(config)
        if folder is not None:
            if config.option.basetemp:
                return folder / _NAME
            # pytest removes each run's own folder three runs later.
            return folder.with_name(f"{zlib.crc32(os.fsencode(config.rootpath)):x}-{_NAME}")
    return None


class RecordPlace:
    """The record that is being repeated, or that of `--json`, or else one of torchrig's own."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        replay = config.pluginmanager.get_plugin(REPLAY)
        path = settings.after or settings.json
        if replay is not None:
            path = replay.path.absolute()
        self._own = None
        if path is None or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
            path = self._own = _own_file(config)
        here = config.invocation_params.dir
        if path is not None and path.is_relative_to(here):
            path = path.relative_to(here)
        self.name = None if path is None else printable(str(path))

    def keep(self, record: RunRecord) -> None:
        """Write torchrig's own record, if some command will need it."""
        has_commands = record.collection_errors or any(test.reproduce for test in record.tests)
        if self._own is not None and has_commands:
            with contextlib.suppress(OSError):
                writing.write(record, self._own)
