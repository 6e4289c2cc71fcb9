"""Putting reruns through the lanes, with results that no reporter hears of."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from torchrig._pytest.controller import lane
from torchrig._pytest.controller.results import Result, Results
from torchrig._pytest.controller.worker_handle import Shared
from torchrig._schedule import bundles
from torchrig._schedule.changes import Tried
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.events import Rerun, Test
from torchrig._schedule.queue import Queue

_LEAST_SECONDS = 0.01


def again(test: Test, rerun: Rerun, *, alone: bool = False) -> Test:
    """Each rerun of a file is scheduled as a file of its own."""
    file = f"{test.placement.file} {rerun}"
    bonds = tuple(
        b._replace(name=f"{b.name} {rerun}") if b.kind == "scope" else b
        for b in test.placement.bonds
    )
    placement = test.placement._replace(file=file, bonds=bonds, slow=False)
    return test._replace(
        rerun=rerun, placement=placement, isolate="test" if alone else test.isolate
    )


def apart(shared: Shared, tests: list[Test]) -> Shared:
    """A rerun cannot stop the run, and its faults and notes are its own."""
    main, settings, first = shared.results, shared.settings, shared.dispatcher
    record = msgspec.structs.replace(main.record, notes=[], faults=[], sequences=[])
    results = Results(main.config, tests, record, main.started, main.command)
    results.is_aside = True
    seconds = {test.id: test.duration_s for test in main.record.tests}
    costs = bundles.Costs([max(_LEAST_SECONDS, seconds.get(test.id, 0)) for test in tests], {})
    places = [test.placement for test in tests]
    queue = Queue(
        places, costs, bundles.pack(places, costs, settings.jobs, reorders=False), settings.jobs
    )
    dispatcher = Dispatcher(tests, queue, settings.retries, allow_leak=settings.allow_leak)
    dispatcher.has_devices, dispatcher.has_spare_ids = first.has_devices, first.has_spare_ids
    dispatcher.ends_together = first.ends_together
    for number in range(settings.jobs):
        shared.gpus.reservations.unpark(number)
    return replace(shared, results=results, dispatcher=dispatcher, stops=[], names={})


def run(shared: Shared, tests: list[Test], on_result: Callable[[int, Result], object]) -> Results:
    aside = apart(shared, tests)
    aside.results.hold = on_result
    if tests:
        lane.run_lanes(aside, shared.session.config.pluginmanager.get_plugin("terminalreporter"))
    return aside.results


def try_each(shared: Shared, tests: list[Test]) -> list[Tried]:
    found = [Tried(why_not_run="the run was stopped first")] * len(tests)
    run(shared, tests, lambda index, result: found.__setitem__(index, result.tried))
    return found
