"""`--against`: saying of each failure whether the baseline has it too."""

from collections.abc import Mapping, Sequence

from torchrig._baseline import overlay
from torchrig._baseline.checkout import Checkout
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.features.against import BISECT
from torchrig._pytest.features.against.controller.baselines import Baselines
from torchrig._pytest.features.against.controller.bisecting import PASSES_ALONE, Search
from torchrig._pytest.features.against.controller.commits import Commits
from torchrig._pytest.features.against.controller.whole_baseline import WholeBaseline
from torchrig._records.files import printable
from torchrig._records.run import FAILURES, Change
from torchrig._report.text import first_line
from torchrig._schedule.reruns.alike import Likeness
from torchrig._schedule.reruns.rerun import RerunResult, Symptom

_WORST_FIRST = ("added", "newly-fails", "fails-differently", "unknown", "fails-alike")


def _part(symptom: Symptom) -> str:
    rank = "" if symptom.rank is None else f" on rank {symptom.rank}"
    if symptom.subtest:
        return f"subtest {symptom.subtest}{rank}"
    return f"{symptom.phase}{rank}"


def _difference(likeness: Likeness, today: RerunResult, there: RerunResult) -> str:
    """Say what the baseline has in the place of today's first failure that is new."""
    new = next(iter(likeness.new_symptoms(today, there)), there.symptoms[0])
    old = next((each for each in there.symptoms if _part(each) == _part(new)), None)
    if old is None:
        return f"{first_line(there.symptoms[0].headline)}, but nothing in {_part(new)}"
    line = likeness.differing_line(old, new)
    if line is None:
        place = f", at {old.line}" if old.line else ""
        return first_line(old.headline) + place
    is_first = old.message.lstrip().startswith(line)
    return first_line(old.headline if is_first else printable(f"... {line}"))


def _other_numbers(likeness: Likeness, today: RerunResult, there: RerunResult) -> str:
    """Quote the baseline's first line whose numbers are not today's, if there is one."""
    for new in likeness.new_symptoms(today, there, is_exact=True):
        for old in there.symptoms:
            if _part(old) == _part(new):
                line = likeness.differing_line(old, new, is_exact=True)
                if line is not None:
                    return first_line(printable(f"its numbers differ: {line}"))
    return ""


class Comparison:
    """The failures of one run, by their indices."""

    def __init__(self, run: LiveRun, baselines: Baselines) -> None:
        self._run = run
        self._baselines = baselines
        self._records = run.record.tests
        self._failures = run.failures
        self._commits = Commits(run, baselines)
        self._seeds: dict[int, int] = {}
        """For each test, the seed that its verdict rests on."""

    def judge(self) -> None:
        failed = [index for index, test in enumerate(self._records) if test.outcome in FAILURES]
        for index in failed:
            self._records[index].change = "unknown"
            self._seeds[index] = min(self._failures[index])
        if not failed:
            return
        if self._baselines.checkouts is None:
            self._judge_by_whole(None, failed)
            return
        checkout = self._commits.check_out(self._baselines.commit)
        if isinstance(checkout, str):
            for index in failed:
                self._records[index].on_baseline = checkout
            return
        if self._run.settings[BISECT]:
            failed = self._bisect_at_once(checkout, failed)
        self._judge_by_whole(checkout, failed)
        checkout.close()
        self._try_added(self._with_change("added", failed))
        if self._run.settings[BISECT]:
            new = self._with_change("newly-fails", failed)
            # Forks gave no answer, so today's suite may have left something in their fork server.
            self._bisect([n for n in new if not self._records[n].bisection], is_spawned=True)

    def _with_change(self, change: Change, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if self._records[index].change == change]

    def _bisect(self, indices: Sequence[int], **how: bool) -> None:
        seeds = {index: self._seeds[index] for index in indices}
        if seeds:
            Search(self._run, self._baselines, self._commits, seeds, **how).run()

    def _bisect_at_once(self, checkout: Checkout, failed: list[int]) -> list[int]:
        """Those that pass alone on the ref need no collection of it. Return the others."""
        runs = [(checkout.commit, index, self._seeds[index]) for index in failed]
        results = self._commits.try_on({checkout.commit: checkout}, runs)
        new = [index for index, result in zip(failed, results, strict=True) if result.has_passed]
        self._bisect(new)
        for index in new:
            if self._records[index].bisection != PASSES_ALONE:
                self._records[index].change = "newly-fails"
        return self._with_change("unknown", failed)

    def _judge_by_whole(self, checkout: Checkout | None, failed: Sequence[int]) -> None:
        questions = [(index, seed) for index in failed for seed in self._failures[index]]
        if not questions:
            return
        results = WholeBaseline(self._run, self._baselines, checkout).results(questions)
        found = dict(zip(questions, results, strict=True))
        for index in failed:
            self._conclude(index, {seed: found[index, seed] for seed in self._failures[index]})

    def _conclude(self, index: int, there: Mapping[int, RerunResult]) -> None:
        record = self._records[index]
        today = self._failures[index]
        likeness = self._commits.likeness
        changes = {seed: likeness.change(today[seed], there[seed]) for seed in today}
        seed = self._seeds[index] = min(changes, key=lambda n: _WORST_FIRST.index(changes[n]))
        record.change = changes[seed]
        record.on_baseline = ""
        if record.change == "unknown":
            record.on_baseline = there[seed].why_not_run
        elif record.change == "fails-differently":
            record.on_baseline = _difference(likeness, today[seed], there[seed])
        elif record.change == "newly-fails" and len(set(changes.values())) > 1:
            record.on_baseline = f"it fails too, but not under seed {seed}"
        elif record.change == "fails-alike":
            record.on_baseline = _other_numbers(likeness, today[seed], there[seed])
            record.bisection = ""

    def _try_added(self, added: Sequence[int]) -> None:
        """Say whether each new test would have failed on the old code. That excuses nothing."""
        tests = self._run.tests
        added = [index for index in added if overlay.is_a_test_file(tests[index].address.file)]
        runs = [(self._baselines.commit, index, self._seeds[index]) for index in added]
        results = self._commits.try_each(runs, with_todays_tests=True, is_spawned=False)
        for index, result in zip(added, results, strict=True):
            said = result.why_not_run or "it passes"
            if result.symptoms:
                said = f"it fails too: {first_line(result.symptoms[0].headline)}"
            self._records[index].on_baseline = f"with today's tests, {said}"
        if self._run.settings[BISECT]:
            passed = (n for n, result in zip(added, results, strict=True) if result.has_passed)
            self._bisect(list(passed), with_todays_tests=True)
