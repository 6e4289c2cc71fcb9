"""Running the lanes together, naming slow tests meanwhile, and stopping on Ctrl-C."""

import time
from typing import Any

from torchrig._process import tasks
from torchrig._pytest.controller.lane import Lane
from torchrig._pytest.controller.worker_handle import Shared
from torchrig._pytest.messages import Retire

SLOW_NOTICE_SECONDS = 60.0
_TIME_TO_TEAR_DOWN = 0.4


def run_lanes(shared: Shared, reporter: Any) -> None:
    lanes = [Lane(number, shared) for number in range(shared.settings.jobs)]
    try:
        slow_notices = _name_slow_tests(lanes, shared, reporter)
        tasks.run(shared.machines.hub, *(lane.run() for lane in lanes), slow_notices)
    except KeyboardInterrupt:
        _interrupt(lanes, shared)
        raise KeyboardInterrupt from None


async def _name_slow_tests(lanes: list[Lane], shared: Shared, reporter: Any) -> None:
    def finished() -> bool:
        return all(lane.finished for lane in lanes)

    due: dict[tuple[str, float], float] = {}
    while not finished():
        now = time.monotonic()
        running = [(test.id, since) for test, since in shared.running.values()]
        due = {each: due.get(each, each[1] + SLOW_NOTICE_SECONDS) for each in running}
        for (test_id, since), when in due.items():
            if now >= when:
                due[test_id, since] = since + 2 * (when - since)
                if reporter is not None:
                    line = f"\ntorchrig: still running after {when - since:g} s: {test_id}"
                    reporter.write_line(line, yellow=True)
                    reporter.flush()
        await tasks.until(finished, min([now + SLOW_NOTICE_SECONDS, *due.values()]))


def _interrupt(lanes: list[Lane], shared: Shared) -> None:
    """Give fixtures a moment to clean up, as Ctrl-C does under plain pytest."""
    for lane in lanes:
        lane.abandon()
    for test, _ in shared.running.values():
        shared.replay.note(f"Interrupted while running {test.id}")
    for worker in shared.workers:
        worker.interrupt()
        worker.send(Retire())
    latest = time.monotonic() + _TIME_TO_TEAR_DOWN
    while any(each.ending is None for each in shared.workers) and time.monotonic() < latest:
        shared.machines.hub.wait(latest)
