"""The count of CPU tensor bytes from the profiler's memory events, where c10's is unproved."""

import os
from typing import Any

from torchrig._probes.allocator import UnprovedError


class EventCounter:
    """Counts the blocks allocated on this thread, from each reading until `pause`."""

    def __init__(self, torch: Any, why: str) -> None:
        self.caveat = (
            f"{why}, so CPU memory is counted from the profiler's events. They miss what other "
            "threads allocate in C++, and take what other threads free for kept"
        )
        self._profile_type = torch.autograd.profiler.profile
        self._prepare = self._profile_type._prepare_trace
        self._profiler_is_on = torch.autograd._profiler_enabled
        self._profile: Any = None
        self._blocks: dict[int, int] = {}
        self._displaced = False
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each start and stop prints a line.

    def _start(self) -> None:
        def give_way(profile: object) -> object:
            """Profilers do not nest, and the user's comes first."""
            self.pause()
            self._displaced = True
            return self._prepare(profile)

        self._profile = self._profile_type(use_kineto=True, profile_memory=True)
        self._profile.__enter__()
        self._profile_type._prepare_trace = give_way

    def pause(self) -> None:
        if self._profile is None:
            return
        profile, self._profile = self._profile, None
        self._profile_type._prepare_trace = self._prepare
        profile.__exit__(None, None, None)
        changes, pending = [], list(profile.kineto_results.experimental_event_tree())
        while pending:
            event = pending.pop()
            pending += event.children
            fields = event.extra_fields if event.name == "[memory]" else None
            if fields is not None and fields.device.type == "cpu":
                changes.append((event.start_time_ns, fields.alloc_size, fields.ptr))
        for _, size, address in sorted(changes):
            if size > 0:
                self._blocks[address] = size
            else:
                self._blocks.pop(address, None)

    def blocks(self) -> dict[int, int]:
        self.pause()
        if self._displaced or self._profiler_is_on():
            self._displaced = False
            raise UnprovedError("it runs a profiler, and this torch needs one to count memory")
        self._start()
        return dict(self._blocks)

    def bytes(self) -> int:
        return sum(self.blocks().values())
