"""Putting reruns through the lanes, with results that no reporter hears of."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from torchrig._pytest.controller import lane
from torchrig._pytest.controller.results import Result, Results
from torchrig._pytest.controller.worker_handle import Shared
from torchrig._schedule import bundles
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.events import Test
from torchrig._schedule.queue import Queue
from torchrig._schedule.reruns.rerun import Rerun, RerunResult, as_tests

_LEAST_SECONDS = 0.01


def _apart(shared: Shared, tests: list[Test]) -> Shared:
    """A rerun cannot stop the run, and its faults and notes are its own."""
    main, settings, first = shared.results, shared.settings, shared.dispatcher
    record = msgspec.structs.replace(main.record, notes=[], faults=[], sequences=[])
    results = Results(main.config, tests, record, main.started, main.command)
    results.is_aside = results.keeps_symptoms = True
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


def run(
    shared: Shared, reruns: Sequence[Rerun], on_result: Callable[[int, Result], object]
) -> Results:
    """`on_result` hears of each as it ends, by its position among `reruns`."""
    tests, positions = as_tests(reruns)
    asking: dict[int, list[int]] = defaultdict(list)
    for number, position in enumerate(positions):
        asking[position].append(number)

    def hear(position: int, result: Result) -> None:
        for number in asking[position]:
            on_result(number, result)

    aside = _apart(shared, tests)
    aside.results.hold = hear
    if tests:
        lane.run_lanes(aside, shared.session.config.pluginmanager.get_plugin("terminalreporter"))
    return aside.results


def results_of(shared: Shared, reruns: Sequence[Rerun]) -> list[RerunResult]:
    found = [RerunResult(why_not_run="the run was stopped first")] * len(reruns)
    run(shared, reruns, lambda number, result: found.__setitem__(number, result.in_brief))
    return found
