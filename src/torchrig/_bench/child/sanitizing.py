"""`--check --sanitize`: filling and guarding a case's tensors, from its file's import on."""

import contextlib
import functools
from collections.abc import Iterator

from torchrig._bench.child.outputs import WrongError
from torchrig._probes.native.guards import guards
from torchrig._probes.native.overruns import Origins
from torchrig._records.overruns import explanation

_to_the_end = contextlib.ExitStack()


@functools.cache
def start() -> Origins:
    """Guard all that this process and its forks allocate from now on."""
    origins = Origins(guards())
    guards().switch(is_on=True)
    _to_the_end.enter_context(origins.listening())
    return origins


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Raise if a guard is broken by the end. That outranks any error that it may have caused."""
    try:
        yield
    finally:
        overruns = list(map(start().overrun, guards().take_damage()))
        if overruns:
            raise WrongError(explanation(overruns))
    why = guards().trouble or guards().why_devices_are_unguarded
    if why is not None:
        raise WrongError(f"it could not be sanitized: {why}")
