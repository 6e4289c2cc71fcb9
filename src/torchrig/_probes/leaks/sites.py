"""The line that allocated each tensor.

A dispatch mode sees the exact line, on any device and thread; the profiler names only the
function for `a * 2`, and only on one thread. A mode can change what runs, so it is used only
in an extra run, after the verdict.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torchrig import _patches
from torchrig._probes import thread_starts
from torchrig._probes.installed import short_path
from torchrig._probes.leaks.census import Address, Block, memory_of, unobserved
from torchrig._probes.profiling import reported
from torchrig._probes.tensors import tensors_in

_PLUMBING = frozenset({"torch", "torchrig", "pytest", "_pytest", "pluggy", "triton"})
AroundOperator = Callable[[str], contextlib.AbstractContextManager[object]]


class Site(NamedTuple):
    line: str | None
    block: Block


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_pythons = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return not (is_pythons or package in _PLUMBING)


def line_of(frame: FrameType) -> str:
    code = frame.f_code
    return f"{short_path(code.co_filename)}:{frame.f_lineno} in {code.co_name}"


def users_line(frame: FrameType | None) -> str | None:
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return None if frame is None else line_of(frame)


@contextlib.contextmanager
def recording(around: AroundOperator = contextlib.nullcontext) -> Iterator[dict[Address, Site]]:
    """`around` gets each operator's name, and ends once its results have their sites."""
    sites: dict[Address, Site] = {}

    def on_report(report: reported.Ran | reported.Moved) -> None:
        if isinstance(report, reported.Moved) and report.bytes > 0:
            address = reported.census_address(report.backend, report.address)
            sites[address] = Site(users_line(sys._getframe()), Block(report.bytes))

    torch = sys.modules.get("torch")
    with (
        reported.listening(on_report),
        _dispatching(torch, sites, around) if torch else contextlib.nullcontext(),
    ):
        yield sites


@contextlib.contextmanager
def _dispatching(torch: Any, sites: dict[Address, Site], around: AroundOperator) -> Iterator[None]:
    from torch.utils._python_dispatch import TorchDispatchMode

    def blocks_of(values: object) -> dict[Address, Block]:
        with unobserved():
            return dict(pair for tensor in tensors_in(values) for pair in memory_of(tensor))

    class Recorder(TorchDispatchMode):  # type: ignore[misc]
        """Notes the line of each operator that returns new memory."""

        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Or compiled functions would run eagerly, and stay so.

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return "torch._dynamo" in sys.modules  # Do not import it just to keep out of it.

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            # torch.tensor() and from_numpy() allocate first, then pass the result to this op.
            given = {} if op is torch.ops.aten.lift_fresh.default else blocks_of(args)
            with around(str(op)):
                result = op(*args, **kwargs or {})
                for address, block in blocks_of(result).items():
                    if address not in given:
                        sites[address] = Site(users_line(sys._getframe()), block)
            return result

    def record_on(thread: threading.Thread) -> None:
        run = thread.run
        patched = contextlib.ExitStack()

        def run_recorded() -> None:
            patched.close()
            with Recorder():
                run()

        patched.enter_context(_patches.THREAD.during(thread, run=run_recorded))

    with contextlib.ExitStack() as stack, Recorder():
        stack.callback(thread_starts.listen(record_on))
        yield
