"""Run tests and benchmarks of PyTorch code in warm, disposable processes.

PYTEST_DONT_REWRITE: the `torchrig` command imports this package before pytest starts.
"""

TYPE_CHECKING = False  # A warm run's client would wait for `typing`.
if TYPE_CHECKING:
    from torchrig._bench.api import Model, Workload, benchmark, grid
    from torchrig._probes.leaks.api import LeakError, check_leaks, no_leaks
    from torchrig._probes.profiling.counting import count
    from torchrig._probes.profiling.reported import Backend, Counter
    from torchrig._probes.profiling.tracing import trace
    from torchrig._worker.errors import WorkerCrashed, WorkerError, WorkerOutOfMemory, WorkerTimeout
    from torchrig._worker.worker import Worker, isolated

__version__ = "0.2.0"
__all__ = [
    "Backend",
    "Counter",
    "LeakError",
    "Model",
    "Worker",
    "WorkerCrashed",
    "WorkerError",
    "WorkerOutOfMemory",
    "WorkerTimeout",
    "Workload",
    "benchmark",
    "check_leaks",
    "count",
    "grid",
    "isolated",
    "no_leaks",
    "trace",
]

_HOMES = {
    "_bench.api": ("Model", "Workload", "benchmark", "grid"),
    "_probes.leaks.api": ("LeakError", "check_leaks", "no_leaks"),
    "_probes.profiling.counting": ("count",),
    "_probes.profiling.reported": ("Backend", "Counter"),
    "_probes.profiling.tracing": ("trace",),
    "_worker.errors": ("WorkerCrashed", "WorkerError", "WorkerOutOfMemory", "WorkerTimeout"),
    "_worker.worker": ("Worker", "isolated"),
}


def __getattr__(name: str) -> object:
    import importlib

    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
