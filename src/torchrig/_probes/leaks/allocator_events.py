"""The count of CPU tensor bytes from the profiler's memory events, where c10's is unproved."""

from torchrig._probes.allocator import UnprovedError
from torchrig._probes.profiling.profiler import Listener, ProfilerError

_DISPLACED = "it runs a profiler, and this torch needs one to count memory"


class EventCounter:
    """Counts the blocks allocated on this thread, from each reading until `pause`."""

    def __init__(self, why: str) -> None:
        self.caveat = (
            f"{why}, so CPU memory is counted from the profiler's events. They miss what other "
            "threads allocate in C++, and take what other threads free for kept"
        )
        self._listener: Listener | None = None
        self._blocks: dict[int, int] = {}

    def _catch_up(self, listener: Listener) -> None:
        for stretch in listener.take():
            for address, size in stretch.cpu_memory:
                if size > 0:
                    self._blocks[address] = size
                else:
                    self._blocks.pop(address, None)

    def pause(self) -> None:
        if (listener := self._listener) is not None:
            self._listener = None
            listener.stop()
            self._catch_up(listener)

    def blocks(self) -> dict[int, int]:
        try:
            if self._listener is None:
                self._listener = Listener(memory=True, yields=True)
                self._listener.start()
            else:
                self._catch_up(self._listener)
        except ProfilerError as error:
            self._listener = None
            raise UnprovedError(_DISPLACED) from error
        if self._listener.lost is not None:
            self.pause()
            raise UnprovedError(_DISPLACED)
        return dict(self._blocks)

    def bytes(self) -> int:
        return sum(self.blocks().values())
