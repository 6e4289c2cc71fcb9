"""The baseline as pytest would run it: collected whole, with its own conftests and order."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import pytest

from torchrig._baseline.checkout import Checkout
from torchrig._baseline.limits import Witness
from torchrig._baseline.versions import RefusedError
from torchrig._process import tasks
from torchrig._process.process import CannotStartError
from torchrig._pytest import wire
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.controller.machines import Local
from torchrig._pytest.controller.results import last_words
from torchrig._pytest.features.against.controller.baselines import Baselines
from torchrig._pytest.features.against.controller.company import Company
from torchrig._pytest.features.against.controller.proving import proven_results
from torchrig._records.shards import steady
from torchrig._records.status import FORKS, Draws, StartMethod
from torchrig._schedule.events import Circumstances, Test
from torchrig._schedule.reruns.rerun import ABSENT, Rerun, RerunResult
from torchrig._schedule.starting import Unsafe

Question = tuple[int, int]
"""The index of one of today's tests, and a seed that it failed under."""
_Key = tuple[str, str, int]


def _why_it_did_not_start(error: Exception) -> str:
    if isinstance(error, CannotStartError) and error.ending is not None:
        said = error.ending.stderr.partition("\n  inifile:")[0]
        return last_words(said) or error.ending.headline("collection")
    return last_words(str(getattr(error, "msg", error)))


class WholeBaseline:
    """Only this can excuse a failure. With no checkout, it is the other environment."""

    def __init__(self, run: LiveRun, baselines: Baselines, checkout: Checkout | None) -> None:
        self._run = run
        self._baselines = baselines
        self._checkout = checkout
        self._todays = run.tests
        self._imports_draw = any(each.drawn_at_import is Draws.VARYING for each in self._todays)

    def _key(self, test: Test) -> _Key:
        name = test.id
        if self._checkout is not None:  # A parameter may be a path.
            name = name.replace(str(self._checkout.copy), str(self._baselines.tree))
        return test.address.file, steady(name), test.address.occurrence

    def results(self, questions: Sequence[Question]) -> list[RerunResult]:
        checkout = self._checkout
        files = {self._todays[index].address.file for index, _ in questions}
        if checkout and not any(self._baselines.has_file(checkout, file) for file in files):
            return [RerunResult(why_not_run=ABSENT)] * len(questions)
        try:
            machines = self._collect()
            found = self._answer(machines, questions)
        except (CannotStartError, RefusedError, pytest.UsageError, pytest.exit.Exception) as error:
            return [RerunResult(why_not_run=_why_it_did_not_start(error))] * len(questions)
        tasks.run(machines.hub, machines.finish())
        return found

    def _collect(self) -> Local:
        checkout = self._checkout
        if checkout is not None:
            self._baselines.refuse_other_settings(checkout)
        with contextlib.closing(Witness(checkout.limits.paths() if checkout else ())) as witness:
            machines = self._baselines.whole(checkout, self._run.settings)
            start = self._run.record.start
            if start is not StartMethod.AFTER_COLLECTION:  # A fork may be what breaks a test.
                slower = FORKS if start is StartMethod.SPAWN else FORKS[:1]
                machines.of(0).starter.tell(Unsafe(slower, "today's suite needs that"))
            try:
                tasks.run(machines.hub, machines.ready(0, bool))
            finally:
                witness.end()
                if checkout and (why := checkout.limits.breach(witness.heard)):
                    tasks.run(machines.hub, machines.finish())
                    raise RefusedError(why)
        return machines

    def _why_lacking(self, machines: Local, test: Test) -> str:
        """Say why the baseline has not collected a test."""
        config = self._run.config
        for data in machines.of(0).collected.reports.packed:
            holder = data["nodeid"].removeprefix(".")
            holds_it = not holder or f"{test.id}::".startswith((f"{holder}::", f"{holder}/"))
            if holds_it and data["outcome"] != "passed":
                report = wire.unpack_report(config, data)
                is_skip = isinstance(report.longrepr, tuple)
                return last_words(report.longrepr[2] if is_skip else report.longreprtext)
        return ABSENT

    def _rerun(self, test: Test, question: Question, after: Sequence[Test] = ()) -> Rerun:
        """Ask a question of the baseline's own test."""
        index, seed = question
        has_failed_a_check = self._run.failures[index][seed].has_failed_a_check
        test = test._replace(checks=self._todays[index].checks if has_failed_a_check else ())
        is_other_seed = seed != self._run.settings.seed
        circumstances = Circumstances(seed, is_other_seed and self._imports_draw)
        return Rerun(test, circumstances, after, is_isolated=not after and not is_other_seed)

    def _ask(
        self, machines: Local, reruns: Mapping[Question, Rerun]
    ) -> dict[Question, RerunResult]:
        run = self._run.on(machines)
        checkout = self._checkout
        if checkout is None:
            results = run.results_of([*reruns.values()])
        else:
            results = proven_results(run, [(checkout, each) for each in reruns.values()])
        return dict(zip(reruns, results, strict=True))

    def _in_order(
        self, own: Sequence[Test], questions: Iterable[Question], company: Company | None
    ) -> dict[Question, Rerun]:
        """Put each question to its test, alone or after those of its company that come first."""
        asked: dict[_Key, list[Question]] = defaultdict(list)
        for question in questions:
            asked[self._key(self._todays[question[0]])].append(question)
        reruns: dict[Question, Rerun] = {}
        waiting: dict[str, list[Test]] = defaultdict(list)
        in_file: dict[str, list[Test]] = defaultdict(list)
        for test in own:
            key = self._key(test)
            file = test.address.file
            # Where a suite seeds itself, a test continues the numbers of those before it.
            needed = list(in_file[file]) if test.seeded_by_suite and key in asked else []
            home = None
            for question in asked.get(key, ()):
                group = company.of_failed(question[0]) if company else None
                if group is None or question[1] != self._run.settings.seed:
                    reruns[question] = self._rerun(test, question, needed)
                    continue
                placed = test._replace(placement=test.placement._replace(file=group))
                after = [*waiting.pop(group, ()), *needed]
                rerun = self._rerun(placed, question, after)
                reruns[question] = rerun._replace(is_isolated=False)
                home = group
            for group in company.that_need(test, key) - {home} if company else ():
                waiting[group].append(test)
            in_file[file].append(test)
        return reruns

    def _answer(self, machines: Local, questions: Sequence[Question]) -> list[RerunResult]:
        own = machines.of(0).collected.tests
        found = self._ask(machines, self._in_order(own, questions, None))
        for question in set(questions) - found.keys():
            why = self._why_lacking(machines, self._todays[question[0]])
            found[question] = RerunResult(why_not_run=why)
        passed = [question for question in questions if found[question].has_passed]
        new = self._failing_alone_today(passed)
        first_seed = self._run.settings.seed
        open_questions = [
            question
            for question in questions
            if question[1] == first_seed and question not in new
            if found[question].has_passed or found[question].symptoms
        ]
        reruns = self._in_order(own, open_questions, Company(self._run, self._key))
        if any(rerun.after for rerun in reruns.values()):
            found |= self._ask(machines, reruns)
        return [found[question] for question in questions]

    def _failing_alone_today(self, questions: Sequence[Question]) -> set[Question]:
        reruns = [self._rerun(self._todays[each[0]], each) for each in questions]
        results = self._run.results_of(reruns)
        return {each for each, result in zip(questions, results, strict=True) if result.symptoms}
