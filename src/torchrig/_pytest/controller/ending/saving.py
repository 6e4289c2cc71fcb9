"""Saving the run's record, and again if a hook changes the outcome after that."""

import contextlib
import time

import pytest

from torchrig._pytest.controller.repeating.place import RecordPlace
from torchrig._pytest.settings import Settings
from torchrig._records import credentials
from torchrig._records.files import printable
from torchrig._records.run import RunRecord
from torchrig._records.status import (
    FAILED,
    FINE,
    WRONG_USAGE,
)
from torchrig._report import outputs


class RecordSaver:
    """Writes the record where the run keeps it, and the reports that the user has asked for."""

    def __init__(
        self, config: pytest.Config, settings: Settings, record: RunRecord, started: float
    ) -> None:
        self._config = config
        self._outputs = {"json": settings.json, "html": settings.html}
        self._record = record
        self._started = started
        self.place: RecordPlace | None = None
        """It is None until the tests have been collected."""
        self.has_ended = False

    def save(self, status: int) -> None:
        record = self._record
        record.exit_status = status
        record.duration_s = round(time.time() - self._started, 3)
        mask = credentials.masking_those_in(map(str, self._config.invocation_params.args))
        if mask:
            record.rewrite_evidence(mask)
        if self.place is not None:
            self.place.keep(record)
        failures = []
        for kind, path in self._outputs.items():
            try:
                outputs.write(record, {kind: path})
            except OSError as error:
                failures.append(f"could not write {path}: {error.strerror}")
        if failures:
            pytest.exit("; ".join(failures), pytest.ExitCode.INTERNAL_ERROR)

    def take_last_status(self, status: int) -> int:
        """Return the run's status, which a hook may have changed after the record was saved."""
        if not self.has_ended:
            return status
        if status == FINE and self._record.faults:
            return self._record.exit_status or FAILED
        if status != self._record.exit_status:
            with contextlib.suppress(pytest.exit.Exception):
                self.save(status)
        return status

    def add_late_error(self, error: Exception) -> None:
        """Mend the record of a run that is about to end with a hook's exception."""
        if self.has_ended and not isinstance(error, OSError):
            self._record.faults.append(printable(f"A hook raised {error!r} as the session ended."))
            with contextlib.suppress(pytest.exit.Exception):
                self.save(WRONG_USAGE if isinstance(error, pytest.UsageError) else FAILED)
