"""Threads that were left running."""

import sys
import threading
from collections.abc import Collection
from time import monotonic

_TIME_TO_FINISH = 0.1
# These libraries keep service threads for the life of a process, by design.
_SERVICES = ("torch.", "tqdm.", "multiprocessing.queues", "multiprocessing.resource_sharer")


def _is_service(thread: threading.Thread) -> bool:
    if type(thread).__name__ == "_DummyThread":  # Native, such as autograd's device threads.
        return True
    target = getattr(thread, "_target", None)
    module = getattr(target, "__module__", None) or type(thread).__module__
    if module == "concurrent.futures.thread":
        frame = sys._current_frames().get(thread.ident or 0)
        return frame is None or frame.f_code.co_name == "_worker"  # An idle pool does no harm.
    return module.startswith(_SERVICES)


def strays(known: Collection[threading.Thread]) -> list[threading.Thread]:
    """Return the threads beyond `known`, but for any that were just about to end."""
    new = [each for each in threading.enumerate() if each not in known and not _is_service(each)]
    deadline = monotonic() + _TIME_TO_FINISH
    for thread in new:
        if thread.is_alive():
            thread.join(max(0, deadline - monotonic()))
    return [thread for thread in new if thread.is_alive() and not _is_service(thread)]
