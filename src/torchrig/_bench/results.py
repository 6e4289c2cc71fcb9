"""Gathering one case's samples from process after process, and knowing when to stop."""

import statistics
from collections import defaultdict
from typing import Any

import msgspec

from torchrig._bench.estimates import Estimate, estimate, verdict
from torchrig._bench.plan import Method
from torchrig._bench.trial import Sample
from torchrig._records.bench import CaseInfo, ProcessSamples, Result
from torchrig._records.files import printable

_TIGHT = 0.01
_NOISY = 0.15
_MOST_PROCESSES = 100


class Gathered:
    def __init__(self, info: CaseInfo, method: Method) -> None:
        self._info = info
        self._method = method
        self.mode = info.mode
        self.variants: list[str] = []
        self._good: dict[str, list[Sample]] = defaultdict(list)
        self.ended: dict[str, Sample] = {}
        """The variants that failed or skipped, which later processes leave out."""

    @property
    def has_samples(self) -> bool:
        return bool(self._good)

    @property
    def running(self) -> list[str]:
        if "" in self.ended:
            return []
        return [name for name in self.variants or [""] if name not in self.ended]

    def add(self, samples: dict[str, Sample]) -> None:
        for name, sample in samples.items():
            if sample.status == "ok":
                self._good[name].append(sample)
            else:
                self.ended[name] = sample

    def _medians(self, name: str) -> list[float]:
        return [statistics.median(sample.times) for sample in self._good[name]]

    def is_enough(self, spent: float) -> bool:
        running, method = self.running, self._method
        if not running or not self._good:
            return not running
        processes = len(self._good[running[0]])
        if method.check or processes >= max(_MOST_PROCESSES, method.fewest_processes):
            return True
        if processes < method.fewest_processes:
            return False
        return spent >= method.budget or all(
            estimate(self._medians(name)).spread <= _TIGHT for name in running
        )

    def results(self) -> list[Result]:
        return [self._result(name) for name in self.variants or [""]]

    def _result(self, name: str) -> Result:
        fields: dict[str, Any] = msgspec.structs.asdict(self._info) | {
            "mode": self.mode or "forward"
        }
        result = Result(**fields, variant=printable(name), status="ok")
        if (ended := self.ended.get(name, self.ended.get(""))) is not None:
            result.status = ended.status
            result.message, result.details = printable(ended.message), printable(ended.details)
        elif not self._method.check:
            self._add_figures(result, name)
        return result

    def _add_figures(self, result: Result, name: str) -> None:
        samples = self._good[name]
        first, time = samples[0], estimate(self._medians(name))
        result.median_s, result.low_s, result.high_s = time
        result.processes = [
            ProcessSamples(each.block_length, each.times, each.device_times) for each in samples
        ]
        if all(each.device_times for each in samples):
            cold = estimate([statistics.median(each.device_times) for each in samples])
            result.device_median_s, result.device_low_s, result.device_high_s = cold
        if first.compiled:
            result.compile_s = max(0.0, first.first_call - time.middle)
        result.peak_bytes_by_device = first.peak_bytes
        on_accelerators = [size for place, size in first.peak_bytes.items() if place != "cpu"]
        result.peak_bytes = max(on_accelerators, default=first.peak_bytes.get("cpu"))
        result.flops_per_s = first.flops and float(first.flops) / time.middle
        result.bytes_per_s = first.bytes and float(first.bytes) / time.middle
        result.warnings = list(dict.fromkeys(text for each in samples for text in each.warnings))
        if time.spread > _NOISY:
            result.warnings.append(
                "noisy; raise --budget, try --threads 1, or stop other work on the machine"
            )
        if (ratio := self._ratio(name)) is not None:
            result.ratio, result.ratio_low, result.ratio_high = ratio
            result.verdict = verdict(ratio)

    def _ratio(self, name: str) -> Estimate | None:
        """Pair each process's figure with the baseline's from the same process."""
        if not self.variants or name == self.variants[0] or self.variants[0] in self.ended:
            return None
        pairs = zip(self._medians(name), self._medians(self.variants[0]), strict=True)
        return estimate([ours / baseline for ours, baseline in pairs])
