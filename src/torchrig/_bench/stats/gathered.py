"""Gathering one case's samples from process after process, and knowing when to stop."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from torchrig._baseline.loaded import Loaded
from torchrig._bench.messages import Order, Profile, Sample, Tried, Trying
from torchrig._bench.plan import Method
from torchrig._bench.stats import device_time, looks, work
from torchrig._bench.stats.estimates import estimate
from torchrig._bench.stats.looks import Budget, Judgement
from torchrig._records.bench import CaseInfo, Result
from torchrig._records.ending import Ending
from torchrig._records.files import printable
from torchrig._report.terminal.bench_table import NOISY
from torchrig._report.text import first_line

_TIGHT = 0.01
_NOISY = 0.15
_MOST_PROCESSES = 100
_NOT_WEIGHED = "the memory that it holds and gains was not counted"
_KEPT_OFF = "its threads waited for a core for much of the time; try fewer --threads"


def _died(ending: Ending) -> Sample:
    headline, _, details = ending.in_full("its process").partition("\n\n")
    return Sample(ending.outcome, headline, details)


def _peak(peaks: dict[str, int], device: str) -> int | None:
    """A case that names no device is called a CPU case, even if all its work is on a GPU."""
    on_accelerators = [size for place, size in peaks.items() if place != "cpu"]
    if device == "cpu":
        return max(peaks.values()) if "cpu" in peaks or any(on_accelerators) else None
    return max(on_accelerators, default=None if device.startswith("cuda") else peaks.get("cpu"))


class Gathered:
    """All that the workers have found of one case, in one version."""

    def __init__(self, info: CaseInfo, method: Method) -> None:
        self._info = info
        self._method = method
        self._mode = info.mode
        self._good: dict[str, list[Sample]] = defaultdict(list)
        self._ended: dict[str, Sample] = {}
        """The variants that failed or skipped, which later processes leave out."""
        self._weighed: dict[str, Sample] = {}
        self.variants: list[str] = []
        self.also_trains = False
        self.loaded: Loaded | None = None

    @property
    def running(self) -> list[str]:
        if "" in self._ended:
            return []
        return [name for name in self.variants or [""] if name not in self._ended]

    @property
    def rivals(self) -> list[str]:
        """The variants that can be set against the first."""
        running = [] if self._method.check else self.running
        return running[1:] if running[:1] == self.variants[:1] else []

    @property
    def processes(self) -> int:
        return min((len(self._good.get(name, ())) for name in self.running), default=0)

    @property
    def slowest_call_s(self) -> float:
        blocks = (sample.timings.times_s for each in self._good.values() for sample in each)
        return max(map(statistics.median, filter(None, blocks)), default=0.0)

    def order(self, mode: str, *, paced: bool = False) -> Order:
        known = {name: each[-1].settling_s for name, each in self._good.items() if each}
        return Order(mode, not self._good, frozenset(self._ended), paced, known or None)

    def take(
        self, trying: Trying | None, outcome: Tried | Ending, mode: str, timings: bool
    ) -> None:
        """Add what a worker found, or how it died while `trying` something.

        Its `timings` are not wanted if its partner died, or the pairs would fall out of step.
        """
        self.variants = self.variants or (trying.variants if trying else [])
        self._mode = (trying and trying.mode) or mode
        if isinstance(outcome, Ending):
            guilty = self.running if trying is None or trying.variant is None else [trying.variant]
            self._ended |= dict.fromkeys(guilty, _died(outcome))
            return
        self.also_trains |= outcome.also_trains
        self.loaded = self.loaded or outcome.loaded
        samples = outcome.samples
        if samples.keys() != set(self.running) and samples.get("", Sample()).status == "ok":
            samples = {"": Sample("failed", "its variants differ from process to process")}
        for name, sample in samples.items():
            if sample.status != "ok":
                self._ended[name] = sample
            elif timings:
                self._good[name].append(sample)

    def take_weights(self, outcome: Tried | Ending) -> None:
        """Add what the untimed process found. Whatever befell it, the times stand."""
        samples = {"": _died(outcome)} if isinstance(outcome, Ending) else outcome.samples
        absent = samples.get("", Sample("failed", "its variants differ from process to process"))
        self._weighed = {name: samples.get(name, absent) for name in self.running}

    def profiles(self, name: str) -> list[Profile]:
        """Return the operators of a variant's second and third calls, if they were listed."""
        return self._weighed.get(name, Sample()).profiles

    def _times(self, name: str) -> list[list[float]]:
        return [sample.timings.times_s for sample in self._good[name]]

    def _medians(self, name: str) -> list[float]:
        return list(map(statistics.median, self._times(name)))

    def _held_up(self, name: str) -> float:
        """The share of its time that the usual block waited for a core."""
        return statistics.median(share for each in self._good[name] for share in each.held_up)

    def judge(
        self, old: "Gathered", pairs: dict[str, str], share: float, families: int | None = None
    ) -> dict[str, Judgement]:
        """Set each of our variants in `pairs` against the one of `old` that it names."""
        judgements = {}
        margin = self._method.margin
        for name, other in pairs.items():
            ours = [sample.timings for sample in self._good[name]]
            theirs = [sample.timings for sample in old._good[other]]
            has_device_time = device_time.can_be_compared(ours, theirs)
            own_share = share / len(pairs) / (2 if has_device_time else 1)
            figures = list(map(looks.log_ratio, self._times(name), old._times(other)))
            wall = looks.judge(figures, own_share, margin, families)
            judgements[name] = wall.unless_held_up(self._held_up(name), old._held_up(other))
            if has_device_time:
                figures = [
                    device_time.log_ratio(new.device_times_s, earlier.device_times_s)
                    for new, earlier in zip(ours, theirs, strict=False)
                ]
                device = looks.judge(figures, own_share, margin, families)
                if device_time.decides(device.verdict, judgements[name].verdict):
                    judgements[name] = device._replace(is_of_device_time=True)
            if work.change(self.profiles(name), old.profiles(other)):
                judgements[name] = judgements[name]._replace(looks_changed=True)
        return judgements

    def _judge_rivals(self, share: float) -> dict[str, Judgement]:
        """Each process holds every variant, and so is a pair."""
        return self.judge(self, dict.fromkeys(self.rivals, *self.variants[:1]), share)

    def wants_more(self, spent: float, share: float, budget: Budget) -> bool:
        method = self._method
        processes = self.processes
        if not processes:
            return bool(self.running)
        if method.check or processes >= max(_MOST_PROCESSES, method.fewest_processes):
            return False
        if processes < method.fewest_processes:
            return True
        if self.rivals:
            return processes not in looks.LOOKS or budget.buys_another_look(
                list(self._judge_rivals(share).values()), processes, spent
            )
        return spent < method.budget and any(
            estimate(self._medians(name)).spread > _TIGHT for name in self.running
        )

    def results(self, share: float) -> Iterator[Result]:
        judgements = self._judge_rivals(share)
        for name in self.variants or [""]:
            result = self.result(name)
            assert result is not None
            judgement = judgements.get(name)
            if judgement is not None:
                judgement.enter_in(result)
            elif result.low_s and estimate(self._medians(name)).spread > _NOISY and not judgements:
                result.warnings.append(NOISY)
            yield result

    def result(self, name: str) -> Result | None:
        """Return None if the case has no such variant. A failed set-up fails every name."""
        if self.variants and name not in self.variants:
            return None
        result = Result(**msgspec.structs.asdict(self._info), variant=printable(name), status="ok")
        result.mode = self._mode or "forward"
        ended = self._ended.get(name, self._ended.get(""))
        if ended is not None:
            result.status = ended.status
            result.message = printable(ended.message)
            result.details = printable(ended.details)
        elif self._method.check:
            result.warnings = [text for each in self._good[name] for text in each.warnings]
        else:
            self._add_figures(result, name)
        return result

    def _add_figures(self, result: Result, name: str) -> None:
        samples = self._good[name]
        first = samples[0]
        time = estimate(self._medians(name))
        result.median_s, result.low_s, result.high_s = time
        result.processes = processes = [each.timings for each in samples]
        if all(each.device_times_s for each in processes):
            cold = estimate([statistics.median(each.device_times_s) for each in processes])
            result.device_median_s, result.device_low_s, result.device_high_s = cold
        if first.compiled:
            result.compile_s = max(0.0, first.first_call - time.middle)
        weighed = self._weighed.get(name, Sample())
        observed = weighed if weighed.peak_bytes else first
        result.path = observed.path
        result.peak_bytes_by_device = observed.peak_bytes
        result.peak_bytes = _peak(observed.peak_bytes, self._info.device)
        result.flops_per_s = first.flops and float(first.flops) / time.middle
        result.bytes_per_s = first.bytes and float(first.bytes) / time.middle
        result.warnings = list(dict.fromkeys(text for each in samples for text in each.warnings))
        if self._held_up(name) > looks.HELD_UP:
            result.warnings.append(_KEPT_OFF)
        result.held_bytes = weighed.held_bytes
        result.gain_bytes = weighed.gain_bytes
        if weighed.status != "ok":
            result.warnings.append(printable(f"{_NOT_WEIGHED}: {first_line(weighed.message)}"))
        if first.extra_info:
            result.extra_info = first.extra_info
