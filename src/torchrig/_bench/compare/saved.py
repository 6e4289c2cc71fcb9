"""Comparing two saved runs.

Nothing is paired, so the machine may have drifted between them, by more than either run's own
spread shows. The interval allows for that twice: it spans what the yardstick says the machine
did, and it is widened by how far the cases disagree with each other.
"""

import math
import statistics
from collections.abc import Iterator

import msgspec

from torchrig._bench.compare.changes import beside
from torchrig._bench.stats import device_time
from torchrig._bench.stats.estimates import (
    DEVIATIONS_IN_A_SIGMA,
    ERROR_RATE,
    LEAST_DRIFT,
    Estimate,
    Mean,
    median_of_logs,
    verdict,
)
from torchrig._records.bench import BenchRecord, Comparison, Machine, Result
from torchrig._records.units import format_size

_CASES_TO_MEASURE_DRIFT = 10
_WEAKER = (
    "Saved runs cannot be paired, so this is the weaker test: its intervals allow for drift "
    "between the runs. For small changes, use torchrig bench --against."
)


def _time(result: Result) -> Mean:
    return median_of_logs([statistics.median(each.times_s) for each in result.processes])


def _device_time(result: Result) -> Mean:
    return median_of_logs([statistics.median(each.device_times_s) for each in result.processes])


def _is_timed(result: Result | None) -> bool:
    if result is None or len(result.processes) < 2 or result.status != "ok":
        return False
    return all(min(each.times_s, default=0) > 0 for each in result.processes)


def _machines_change(new: Result, old: Result) -> float:
    ours, theirs = (
        statistics.median(each.yardstick_s for each in result.processes) for result in (new, old)
    )
    return math.log(ours / theirs) if ours > 0 and theirs > 0 else 0.0


def _drift(changes: list[float]) -> float:
    if len(changes) < _CASES_TO_MEASURE_DRIFT:
        return LEAST_DRIFT
    middle = statistics.median(changes)
    deviation = statistics.median(abs(each - middle) for each in changes)
    return max(LEAST_DRIFT, DEVIATIONS_IN_A_SIGMA * deviation)


def _ratio(
    ours: Mean, theirs: Mean, machines_change: float, drift: float, share: float
) -> Estimate:
    variance = ours.error**2 + theirs.error**2 + drift**2
    # Welch and Satterthwaite's degrees of freedom.
    freedom = variance**2 / (sum(each.error**4 / each.freedom for each in (ours, theirs)) + 1e-12)
    change = Mean(ours.value - theirs.value, math.sqrt(variance), freedom)
    ends = change.value, change.value - machines_change
    reach = change.reach(ERROR_RATE)
    strict = change.reach(ERROR_RATE * share)
    low = min(ends) - reach
    high = max(ends) + reach
    if min(ends) - strict <= 0 <= max(ends) + strict:
        low = min(low, 0)
        high = max(high, 0)
    return Estimate.of_logs(change.value, low, high)


def _judge(result: Result, old: Result, drift: float, share: float, margin: float) -> None:
    """Enter the ratio and the verdict: of the wall time, or of the device's if that decides."""
    has_device_time = device_time.can_be_compared(result.processes, old.processes)
    share /= 2 if has_device_time else 1
    ratio = _ratio(_time(result), _time(old), _machines_change(result, old), drift, share)
    if has_device_time:
        ours = _device_time(result)
        theirs = _device_time(old)
        if not device_time.log_ratio([math.exp(ours.value)], [math.exp(theirs.value)]):
            ours = ours._replace(value=theirs.value)
        of_device = _ratio(ours, theirs, 0.0, drift, share)
        if device_time.decides(verdict(of_device, margin), verdict(ratio, margin)):
            ratio = of_device
            result.ratio_of = "device"
    result.ratio, result.ratio_low, result.ratio_high = ratio
    result.verdict = verdict(ratio, margin)


def _facts(machine: Machine) -> dict[str, object]:
    torch = machine.torch
    return {
        "processor": machine.processor,
        "number of cores": machine.cores,
        "memory": format_size(machine.memory_bytes),
        "platform": machine.platform,
        "device": ", ".join(sorted(set(machine.devices.values()))) or "none",
        "Python": machine.python,
        "torch": torch and f"{torch.version} ({torch.commit[:9]})",
        "number of threads": torch and torch.threads,
    }


def _differences(new: Machine, old: Machine) -> Iterator[str]:
    for (name, ours), theirs in zip(_facts(new).items(), _facts(old).values(), strict=True):
        if ours != theirs:
            yield f"warning: the {name} differs between the runs: {theirs}, then {ours}"


def compare(
    old: BenchRecord,
    new: BenchRecord,
    label: str,
    margin: float,
    memory_margin: float | None = None,
) -> BenchRecord:
    new = msgspec.structs.replace(new, margin=margin, memory_margin=memory_margin)
    olds, news = (
        {each.identity: each for each in record.results if each.change != "removed"}
        for record in (old, new)
    )
    timed = [key for key in news if _is_timed(news[key]) and _is_timed(olds.get(key))]
    drift = _drift([_time(news[key]).value - _time(olds[key]).value for key in timed])
    results = {key: beside(news.get(key), olds.get(key), new) for key in news | olds}
    for key in timed:
        _judge(results[key], olds[key], drift, 1 / len(timed), margin)
    notes = [_WEAKER, *_differences(new.machine, old.machine)]
    for record, which in ((old, "old"), (new, "new")):
        if not record.complete:
            notes.append(f"warning: the {which} run is not whole, so cases may be missing from it")
    return msgspec.structs.replace(
        new,
        comparison=Comparison(kind="saved", baseline=label, commit=old.commit),
        results=list(results.values()),
        notes=notes,
        complete=old.complete and new.complete,
    )
