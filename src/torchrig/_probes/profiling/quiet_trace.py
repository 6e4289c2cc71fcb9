"""Tracing code that did not ask for it, and must not be disturbed by it."""

import contextlib
import hashlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from torchrig._probes.imports import after_import
from torchrig._probes.profiling.tracing import Trace

_LONGEST_STEM = 120


def file_name(label: str, distinction: object = "") -> str:
    """Labels that differ, if only in case or in what is left out here, get different names."""
    stem = re.sub(r"[^A-Za-z0-9_=,]+", "-", label).strip("-")[-_LONGEST_STEM:].lstrip("-")
    digest = hashlib.sha256(ascii((label, distinction)).encode()).hexdigest()
    return f"{stem or 'trace'}-{digest[:10]}.json"


@contextlib.contextmanager
def tracing(
    path: Path, dropped: Callable[[str], object], *, yields: bool = True
) -> Iterator[Trace]:
    """Trace from the moment that torch is imported. `dropped` is told why no file was written."""
    trace, thread = Trace(path, None, yields=yields), threading.get_ident()
    trouble: str | None = "torch was not imported on its thread"
    is_over = False

    def begin() -> None:
        nonlocal trouble
        if not is_over and thread == threading.get_ident():
            try:
                trace.__enter__()
                trouble = None
            except RuntimeError as error:
                trouble = str(error)

    after_import("torch", begin)
    try:
        yield trace
    finally:
        is_over = True
        try:
            if trouble is None:
                trace.__exit__(None)
        except Exception as error:
            trouble = trace._listener.lost or str(error)
        if trouble is not None:
            dropped(trouble if "torch" in sys.modules else "torch was not imported")
