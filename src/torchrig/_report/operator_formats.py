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
_MODEL = {"type": "micro-benchmark", "origins": ["pytorch"]}
_METRICS = {
    "latency": "us",
    "peak memory": "KB",
    "held memory": "KB",
    "memory gain": "KB",
    "memory bandwidth": "GB/s",
}


def header(tag: str | None) -> str:
    rule = "# " + "-" * 40
    return f"{rule}\n# PyTorch/Caffe2 Operator Micro-benchmarks\n{rule}\n# Tag : {tag}\n"


def _microseconds(result: Result, runs: int) -> list[float]:
    """One run is the whole estimate; several are one process each."""
    if runs == 1:
        return [(result.median_s or 0) * 1e6]
    return [statistics.median(each.times_s) * 1e6 for each in result.processes[:runs]]


def _entry(result: Result, runs: int) -> dict[str, Any]:
    """Return a result as operator_benchmark's JSON has it. Its other formats show the same."""
    inputs = ", ".join(f"{name}: {text}" for name, text in result.params.items())
    return {
        **result.params,
        "test_name": result.operator_case or result.label,
        "input_config": inputs.replace("'", ""),
        "runtime": {"eager": "Eager", "jit": "JIT"}.get(result.compiler, "Compile"),
        "run": "Backward" if result.mode in ("backward", "train") else "Forward",
        "latency": round(next(iter(_microseconds(result, runs)), 0), 3),
        "latency unit": "us",
        "peak memory": (result.peak_bytes or 0) / 1024,
        "held memory": (result.held_bytes or 0) / 1024 or None,
        "memory gain": (result.gain_bytes or 0) / 1024 or None,
        "memory unit": "KB",
        "memory bandwidth": result.bytes_per_s and result.bytes_per_s / 1e9,
        "memory bandwidth unit": "GB/s",
    }


def text(result: Result, runs: int, aibench: bool) -> Iterator[str]:
    entry = _entry(result, runs)
    yield f"# Benchmarking PyTorch: {result.name}"
    if aibench and result.median_s is not None:
        kind = "PyTorch_{test_name}_{runtime}".format_map(entry)
        for seconds in (each for process in result.processes for each in process.times_s):
            line = {"type": kind, "metric": "latency", "unit": "ms", "value": str(seconds * 1e3)}
            yield f"PyTorchObserver {json.dumps(line)}"
        return
    yield "# Mode: {runtime}\n# Name: {test_name}\n# Input: {input_config}".format_map(entry)
    if result.median_s is None:
        yield f"# Status: {result.status}"
    else:
        for run, time in enumerate(_microseconds(result, runs)):
            prefix = f"Run: {run}, " if runs > 1 else ""
            yield f"{prefix}{entry['run']} Execution Time (us) : {time:.3f}"
        yield f"Peak Memory (KB) : {entry['peak memory']}"
        if runs == 1 and entry["memory bandwidth"] is not None:
            yield f"Memory Bandwidth (GB/s) : {entry['memory bandwidth']:.2f}"
    yield ""


def csv_row(result: Result, runs: int) -> str:
    if result.median_s is None:
        return ""
    backward = (entry := _entry(result, runs))["run"] == "Backward"
    figures = (_microseconds(result, runs)[0], entry["peak memory"], entry["memory bandwidth"])
    name = entry["test_name"]
    if backward:
        name += "_BACKWARD"
    spelled = ("" if figure is None else f"{figure:.6f}" for figure in figures)
    return csv_line(["PyTorch", result.name, name, "_".join(result.tags), backward, *spelled])


def as_json(record: BenchRecord, runs: int) -> list[dict[str, Any]]:
    return [_entry(result, runs) for result in record.results if result.median_s is not None]


def dashboard(record: BenchRecord, name: str) -> list[dict[str, Any]]:
    entries = []
    devices = record.machine.devices
    for result in (each for each in record.results if each.median_s is not None):
        entry = _entry(result, 1)
        operator = {"operator_name": result.name}
        names = [each for place, each in devices.items() if place.startswith(result.device)]
        benchmark = {
            "name": name,
            "mode": "training" if entry["run"] == "Backward" else "inference",
            "dtype": result.params.get("dtype", "float32").removeprefix("torch."),
            "extra_info": {
                "input_config": entry["input_config"],
                "device": result.device,
                "arch": names[0] if names else record.machine.processor,
                "use_compile": entry["runtime"] == "Compile",
                **operator,
            },
        }
        model = {"name": entry["test_name"], **_MODEL, "extra_info": operator}
        entry["latency"] = _microseconds(result, 1)[0]
        for metric, unit in _METRICS.items():
            if entry[metric] is not None:
                values = {"benchmark_values": [entry[metric]], "target_value": None}
                figure = {"name": metric, "unit": unit, **values}
                entries.append({"benchmark": benchmark, "model": model, "metric": figure})
    return entries
