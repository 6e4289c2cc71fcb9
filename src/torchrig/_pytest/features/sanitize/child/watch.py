"""Guarding a process's tensors while it imports, tests and tears down."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from torchrig._probes.native.guards import guards
from torchrig._probes.native.overruns import Origins, Vigil
from torchrig._pytest.features.sanitize import Fault
from torchrig._pytest.features.sanitize.findings import (
    FailedWhenFilled,
    Filling,
    Overran,
    PartlyFilled,
    Unsanitized,
    WatchGuards,
)
from torchrig._pytest.hooks import ChildContext
from torchrig._pytest.messages import News
from torchrig._records.overruns import Allocation, Overrun, explanation
from torchrig._schedule.findings import Check, Finding, first_of


class GuardWatch:
    """Has the guards on only within its blocks, so a leak check's repeats go without them."""

    def __init__(self, context: ChildContext) -> None:
        self._link = context.link
        self._guards = guards()
        self._origins = Origins(self._guards)
        self._importing = contextlib.ExitStack()
        self._findings: list[Finding] = []
        self._first_new_block: int | None = None
        """It is None unless a sanitized test is running."""
        self._fill: PartlyFilled | None = None
        context.config.pluginmanager.register(self)

    def _fault(self, text: str) -> None:
        self._link.post(News(Fault(text)))

    @contextlib.contextmanager
    def _switched_on(self) -> Iterator[None]:
        self._guards.switch(is_on=True)
        try:
            yield
            why = self._guards.trouble or self._guards.why_devices_are_unguarded
            if why is not None:
                self._fault(f"Some tensors were not sanitized: {why}.")
        finally:
            self._guards.switch(is_on=False)

    def _overruns(self, *, waits_for_devices: bool = True) -> list[Overrun]:
        damage = self._guards.take_damage(waits_for_devices=waits_for_devices)
        return list(map(self._origins.overrun, damage))

    @contextlib.contextmanager
    def _outside_tests(self, what: str) -> Iterator[None]:
        with self._switched_on(), self._origins.listening():
            yield
        overruns = self._overruns()
        if overruns:
            self._fault(f"{what} {explanation(overruns)}")

    def importing(self) -> contextlib.AbstractContextManager[None]:
        return self._outside_tests("Code that ran as the tests were imported")

    def begin_importing(self) -> None:
        self._importing.enter_context(self.importing())

    def end_importing(self) -> None:
        self._importing.close()

    def tearing_down(self, test_id: str) -> contextlib.AbstractContextManager[None]:
        return self._outside_tests(f"The teardown of a shared fixture, after {test_id},")

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """Mend what a test that has opted out does to older tensors' guards."""
        yield
        self._guards.take_damage()

    def testing(
        self, checks: Sequence[Check], *, is_a_rank: bool
    ) -> contextlib.AbstractContextManager[None]:
        if first_of(Unsanitized, checks) is not None:
            return contextlib.nullcontext()
        if (watched := first_of(WatchGuards, checks)) is not None:
            return self._watching(watched.size)
        self._fill = first_of(PartlyFilled, checks)
        return self._checking(is_a_rank) if self._fill is None else self._partly(self._fill)

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        self._first_new_block = self._guards.blocks_made
        with self._switched_on():
            yield
        self._first_new_block = None

    @contextlib.contextmanager
    def _checking(self, is_a_rank: bool) -> Iterator[None]:
        self._link.post(Filling())
        with self._filling():
            yield
        # A rank that has failed may have work queued that the others will never join.
        overruns = self._overruns(waits_for_devices=not (is_a_rank and self._findings))
        if overruns:
            self._findings.append(Overran(overruns))

    def _tell_at_once(self, overruns: list[Overrun]) -> None:
        self._link.send(Overran(overruns))

    @contextlib.contextmanager
    def _watching(self, size: int) -> Iterator[None]:
        vigil = Vigil(self._guards, self._origins, size, self._tell_at_once)
        with self._switched_on(), vigil.watching():
            yield

    @contextlib.contextmanager
    def _partly(self, fill: PartlyFilled) -> Iterator[None]:
        regions = fill.old_regions, fill.new_regions
        self._guards.fill_only(*regions, zeroes_the_rest=fill.zeroes_the_rest)
        listening = self._origins.listening() if fill.names_the_last else contextlib.nullcontext()
        with self._filling(), listening:
            yield

    def _last_filled(self, first_new_block: int) -> Allocation | None:
        fill = self._fill
        if fill is None or not fill.names_the_last:
            return None
        if fill.new_regions:
            return self._origins.allocation(first_new_block + (fill.new_regions - 1) // 2)
        return self._origins.allocation((fill.old_regions - 1) // 2)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        """Look while the failure's frames still hold their tensors."""
        report = yield
        first = self._first_new_block
        if report.failed and first is not None and not self._findings:
            made = self._guards.blocks_made - first
            finding = FailedWhenFilled(first, made, self._last_filled(first))
            self._findings.append(finding)
            self._link.post(finding)  # The other ranks may have to be ended.
        return report

    def take_findings(self) -> list[Finding]:
        findings = self._findings
        self._findings = []
        return findings
