"""Finding out whether a crash or a hang came of forking, by trying the test in fresh workers."""

from torchrig._process import tasks
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.worker_handle import LaneContext, rerun_in_lane
from torchrig._schedule import attempts
from torchrig._schedule.starting import Unsafe


async def is_the_forks_fault(context: LaneContext, lane: int, first: Attempt) -> bool:
    """Say whether a crash or a hang came of forking, and if so give up that start method.

    A fresh interpreter is slow to start, so only the first of each symptom is looked into.
    """
    workers = context.machines.of(lane)
    method = first.start_method
    if context.settings.start == "fork":
        return False
    inquiries = workers.fork_inquiries
    question = method, attempts.symptom(first.facts)
    if question in inquiries:
        await tasks.until(lambda: inquiries[question])
    elif method not in workers.harmful_forks:
        inquiries[question] = False
        try:
            if await _happens_only_in_forks(context, lane, first):
                workers.harmful_forks.add(method)
                workers.starter.tell(Unsafe((method,), _evidence(first)))
        finally:
            inquiries[question] = True
    return method in workers.harmful_forks


async def _happens_only_in_forks(context: LaneContext, lane: int, first: Attempt) -> bool:
    spawned = await rerun_in_lane(context, lane, [first.test], is_spawned=True)
    if spawned.facts.done is None or spawned.facts.has_hung:
        return False
    forked = await rerun_in_lane(context, lane, [first.test])
    # Or it was chance, or an earlier test's doing, and the failure must stand.
    return attempts.symptom(forked.facts) == attempts.symptom(first.facts)


def _evidence(attempt: Attempt) -> str:
    ending = attempt.ending
    symptom = "hung" if ending is None else ending.headline(attempt.phase or "setup")
    return f"{attempt.test.id} ran in a fresh interpreter, but in two forks it {symptom}"
