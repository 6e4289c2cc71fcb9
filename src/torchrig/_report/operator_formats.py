"""Results in the shapes that PyTorch's operator_benchmark and its dashboard use."""

import json
import statistics
from collections.abc import Iterator
from typing import Any

from torchrig._records.bench import BenchRecord, Result
from torchrig._report.bench_formats import csv_line

CSV_COLUMNS = (
    *("Benchmarking Framework", "Benchmarking Module Name", "Case Name", "tag", "run_backward"),
    *("Execution Time", "Peak Memory (KB)", "Memory Bandwidth (GB/s)"),
)


def header(tag: str | None) -> str:
    rule = "# " + "-" * 40
    return f"{rule}\n# PyTorch/Caffe2 Operator Micro-benchmarks\n{rule}\n# Tag : {tag}\n"


def _name(result: Result) -> str:
    return result.operator_case or result.label


def _inputs(result: Result) -> str:
    return ", ".join(f"{name}: {text}" for name, text in result.params.items()).replace("'", "")


def _runtime(result: Result) -> str:
    return {"eager": "Eager", "jit": "JIT"}.get(result.compiler, "Compile")


def _is_backward(result: Result) -> bool:
    return result.mode in ("backward", "train")


def _microseconds(result: Result, runs: int) -> list[float]:
    """One run is the whole estimate; several are one process each."""
    if runs == 1:
        return [(result.median_s or 0) * 1e6]
    return [statistics.median(each.times_s) * 1e6 for each in result.processes[:runs]]


def _kilobytes(result: Result) -> float:
    return (result.peak_bytes or 0) / 1024


def _bandwidth(result: Result) -> float | None:
    return None if result.bytes_per_s is None else result.bytes_per_s / 1e9


def text(result: Result, runs: int, aibench: bool) -> Iterator[str]:
    yield f"# Benchmarking PyTorch: {result.name}"
    if aibench and result.median_s is not None:
        kind = f"PyTorch_{_name(result)}_{_runtime(result)}"
        for seconds in (each for process in result.processes for each in process.times_s):
            entry = {"type": kind, "metric": "latency", "unit": "ms", "value": str(seconds * 1e3)}
            yield f"PyTorchObserver {json.dumps(entry)}"
        return
    yield f"# Mode: {_runtime(result)}\n# Name: {_name(result)}\n# Input: {_inputs(result)}"
    if result.median_s is None:
        yield f"# Status: {result.status}"
    else:
        direction = "Backward" if _is_backward(result) else "Forward"
        for run, time in enumerate(_microseconds(result, runs)):
            prefix = f"Run: {run}, " if runs > 1 else ""
            yield f"{prefix}{direction} Execution Time (us) : {time:.3f}"
        yield f"Peak Memory (KB) : {_kilobytes(result)}"
        if runs == 1 and (bandwidth := _bandwidth(result)) is not None:
            yield f"Memory Bandwidth (GB/s) : {bandwidth:.2f}"
    yield ""


def csv_row(result: Result, runs: int) -> str:
    if result.median_s is None:
        return ""
    backward = _is_backward(result)
    figures = (_microseconds(result, runs)[0], _kilobytes(result), _bandwidth(result))
    name = _name(result) + "_BACKWARD" * backward
    spelled = ("" if figure is None else f"{figure:.6f}" for figure in figures)
    return csv_line(["PyTorch", result.name, name, "_".join(result.tags), backward, *spelled])


def as_json(record: BenchRecord, runs: int) -> list[dict[str, Any]]:
    return [
        {
            **result.params,
            "test_name": _name(result),
            "input_config": _inputs(result),
            "runtime": _runtime(result),
            "run": "Backward" if _is_backward(result) else "Forward",
            "latency": round(_microseconds(result, runs)[0], 3),
            "latency unit": "us",
            "peak memory": _kilobytes(result),
            "memory unit": "KB",
            "memory bandwidth": _bandwidth(result),
            "memory bandwidth unit": "GB/s",
        }
        for result in record.results
        if result.median_s is not None
    ]


def dashboard(record: BenchRecord, name: str) -> list[dict[str, Any]]:
    entries, devices = [], record.machine.devices
    for result in record.results:
        if result.median_s is None:
            continue
        names = [each for place, each in devices.items() if place.startswith(result.device)]
        benchmark = {
            "name": name,
            "mode": "training" if _is_backward(result) else "inference",
            "dtype": result.params.get("dtype", "float32").removeprefix("torch."),
            "extra_info": {
                "input_config": _inputs(result),
                "device": result.device,
                "arch": names[0] if names else record.machine.processor,
                "use_compile": _runtime(result) == "Compile",
                "operator_name": result.name,
            },
        }
        model = {
            "name": _name(result),
            "type": "micro-benchmark",
            "origins": ["pytorch"],
            "extra_info": {"operator_name": result.name},
        }
        for metric, unit, value in (
            ("latency", "us", result.median_s * 1e6),
            ("peak memory", "KB", _kilobytes(result)),
            ("memory bandwidth", "GB/s", _bandwidth(result)),
        ):
            if value is not None:
                figure = {
                    "name": metric,
                    "unit": unit,
                    "benchmark_values": [value],
                    "target_value": None,
                }
                entries.append({"benchmark": benchmark, "model": model, "metric": figure})
    return entries
