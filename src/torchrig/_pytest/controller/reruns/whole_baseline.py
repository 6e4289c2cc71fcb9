"""The baseline as pytest would run it: collected whole, with its own conftests and order."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import pytest

from torchrig._baseline.checkout import Checkout
from torchrig._baseline.limits import Witness
from torchrig._baseline.versions import RefusedError
from torchrig._process import tasks
from torchrig._process.process import CannotStartError
from torchrig._pytest import wire
from torchrig._pytest.controller.machines import Local
from torchrig._pytest.controller.reruns import aside
from torchrig._pytest.controller.reruns.baselines import Baselines
from torchrig._pytest.controller.reruns.proving import proven_results
from torchrig._pytest.controller.results import last_words
from torchrig._pytest.controller.worker_handle import Shared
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

    def __init__(self, shared: Shared, baselines: Baselines, checkout: Checkout | None) -> None:
        self._shared, self._baselines, self._checkout = shared, baselines, checkout
        self._todays = shared.dispatcher.tests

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
            found = self._run(machines, questions)
        except (CannotStartError, RefusedError, pytest.UsageError, pytest.exit.Exception) as error:
            return [RerunResult(why_not_run=_why_it_did_not_start(error))] * len(questions)
        tasks.run(machines.hub, machines.finish())
        return found

    def _collect(self) -> Local:
        checkout = self._checkout
        with contextlib.closing(Witness(checkout.limits.paths() if checkout else ())) as witness:
            machines = self._baselines.whole(checkout, self._shared.settings)
            start = self._shared.results.record.start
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
        config = self._shared.session.config
        for data in machines.of(0).collected.reports:
            holder = data["nodeid"].removeprefix(".")
            holds_it = not holder or f"{test.id}::".startswith((f"{holder}::", f"{holder}/"))
            if holds_it and data["outcome"] != "passed":
                report = wire.unpack_report(config, data)
                is_skip = isinstance(report.longrepr, tuple)
                return last_words(report.longrepr[2] if is_skip else report.longreprtext)
        return ABSENT

    def _may_come_first(self, test: Test, ran_today: set[_Key], left_out: set[str]) -> bool:
        """One that today's version has lost may have prepared the way for a later one."""
        if self._shared.settings.isolate == "test" or test.isolate == "test":
            return False
        names_tests = any("::" in each for each in self._shared.session.config.option.file_or_dir)
        return self._key(test) in ran_today or not (names_tests or test.id in left_out)

    def _rerun(self, test: Test, index: int, seed: int, earlier: Sequence[Test]) -> Rerun:
        has_leaked = self._shared.results.record.tests[index].outcome == "leaked"
        test = test._replace(leaks=self._todays[index].leaks if has_leaked else ())
        if seed == self._shared.settings.seed:
            return Rerun(test, Circumstances(seed), earlier)
        imports_again = any(each.drawn_at_import is Draws.VARYING for each in self._todays)
        after = earlier if test.seeded_by_suite else ()
        return Rerun(test, Circumstances(seed, imports_again), after)

    def _run(self, machines: Local, questions: Sequence[Question]) -> list[RerunResult]:
        record, own = self._shared.results.record, machines.of(0).collected.tests
        ran_today = set(map(self._key, self._todays))
        left_out = {*record.unchanged, *(record.shard.elsewhere if record.shard else ())}
        wanted: dict[_Key, list[Question]] = {}
        for question in questions:
            wanted.setdefault(self._key(self._todays[question[0]]), []).append(question)
        reruns: dict[Question, Rerun] = {}
        earlier: dict[str, list[Test]] = {}
        for test in own:
            in_file = earlier.setdefault(test.address.file, [])
            for question in wanted.get(self._key(test), ()):
                reruns[question] = self._rerun(test, *question, list(in_file))
            if self._may_come_first(test, ran_today, left_out):
                in_file.append(test)
        shared = replace(self._shared, machines=machines, remembered=[], recorded=[])
        if (checkout := self._checkout) is None:
            results = aside.results_of(shared, [*reruns.values()])
        else:
            results = proven_results(shared, [(checkout, each) for each in reruns.values()])
        found = dict(zip(reruns, results, strict=True))
        return [
            found.get(each)
            or RerunResult(why_not_run=self._why_lacking(machines, self._todays[each[0]]))
            for each in questions
        ]
