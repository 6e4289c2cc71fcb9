"""Questions put to fresh workers apart from the run: is a test or a fork to blame?"""

from torchrig._process import tasks
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.worker_handle import Shared, WorkerHandle
from torchrig._records.files import printable
from torchrig._records.run import Blame
from torchrig._schedule import attempts
from torchrig._schedule.events import Attempted
from torchrig._schedule.reruns.blame import find_culprits
from torchrig._schedule.starting import Unsafe


async def blame(shared: Shared, lane: int, victim: int, earlier: list[int]) -> Blame:
    tests, command = shared.dispatcher.tests, shared.results.command
    files, own = shared.machines.of(lane).collected.files, tests[victim].address.file

    async def fails(indices: list[int], imports: list[str] | None = None) -> bool:
        name = shared.names.get(victim)
        worker = WorkerHandle(shared, lane, repeats=True, name=name, imports=imports)
        attempt = await worker.run_unseen([tests[index] for index in (*indices, victim)], None)
        await worker.retire()
        return attempt.test is tests[victim] and attempt.failed

    async def fails_after_importing(positions: list[int]) -> bool:
        wanted = {own, *(files[position] for position in positions)}
        return await fails([], [file for file in files if file in wanted])

    verdict, culprits = await find_culprits(earlier, fails)
    others = [position for position, file in enumerate(files) if file != own]
    if verdict == "fails-alone" and others and not await fails_after_importing([]):
        verdict, culprits = await find_culprits(others, fails_after_importing)
        names = [files[position] for position in culprits]
        words = command.for_imports(names, tests[victim]) if names else ""
        return Blame(
            verdict=verdict,
            culprits=list(map(printable, names)),
            command=words,
            by_import=bool(names),
        )
    chain = [tests[index] for index in (*culprits, victim)]
    return Blame(
        verdict=verdict,
        culprits=[printable(test.id) for test in chain[:-1]],
        command=command.for_sequence(chain) if culprits else "",
    )


async def is_the_forks_fault(shared: Shared, lane: int, first: Attempt) -> bool:
    """Say whether a crash or a hang came of forking, and if so give up that start method.

    A fresh interpreter is slow to start, so only the first of each symptom is looked into.
    """
    workers, method = shared.machines.of(lane), first.start_method
    if shared.settings.start == "fork":
        return False
    inquiries = workers.fork_inquiries
    question = method, attempts.symptom(first.facts)
    if question in inquiries:
        await tasks.until(lambda: inquiries[question])
    elif method not in workers.harmful_forks:
        inquiries[question] = False
        try:
            if await _happens_only_in_forks(shared, lane, first):
                workers.harmful_forks.add(method)
                workers.starter.tell(Unsafe((method,), _evidence(first)))
        finally:
            inquiries[question] = True
    return method in workers.harmful_forks


async def _happens_only_in_forks(shared: Shared, lane: int, first: Attempt) -> bool:
    async def try_it(*, is_spawned: bool) -> Attempted:
        worker = WorkerHandle(shared, lane, repeats=True, is_spawned=is_spawned)
        attempt = await worker.run_unseen([first.test], None)
        await worker.retire()
        return attempt.facts

    fresh = await try_it(is_spawned=True)
    if fresh.done is None or fresh.has_hung:
        return False
    # Or it was chance, or an earlier test's doing, and the failure must stand.
    return attempts.symptom(await try_it(is_spawned=False)) == attempts.symptom(first.facts)


def _evidence(attempt: Attempt) -> str:
    ending = attempt.ending
    symptom = "hung" if ending is None else ending.headline(attempt.phase or "setup")
    return f"{attempt.test.id} ran in a fresh interpreter, but in two forks it {symptom}"
