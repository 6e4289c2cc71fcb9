"""What an attempt amounts to, and whether a test may be sent before the last one has ended."""

from enum import Enum, auto

from torchrig._records.devices import tells_of_crowding
from torchrig._records.status import StartMethod
from torchrig._schedule.events import Attempted, Test

QUICK_SECONDS = 0.003
_RUN_OF_QUICK_TESTS = 4
_MOST_AHEAD = 32
# The most that a test is expected to take if it is sent early. The second admits untimed ones.
_EARLY_SECONDS = 0.03
_EARLY_SECONDS_IN_A_QUICK_RUN = 0.1


class Judgement(Enum):
    """Whose account of an attempt stands. Only with the first two can a test pass."""

    AS_REPORTED = auto()
    CRASHED_AS_PLANNED = auto()
    SURVIVED = auto()
    NOT_COLLECTED = auto()
    CUT_SHORT = auto()
    DIED = auto()


def judge(test: Test, attempt: Attempted) -> Judgement:
    if attempt.done is not None:
        return Judgement.SURVIVED if test.crashes and attempt.called else Judgement.AS_REPORTED
    if attempt.stop is not None and attempt.stop.how == "exit":
        return Judgement.CUT_SHORT
    ending = attempt.ending
    if ending is None:
        return Judgement.NOT_COLLECTED
    is_own_death = ending.cause == "lost-device" or (ending.cause == "exit" and not ending.detail)
    is_planned = test.crashes and attempt.phase == "call" and is_own_death
    return Judgement.CRASHED_AS_PLANNED if is_planned else Judgement.DIED


def has_failed(test: Test, attempt: Attempted) -> bool:
    may_pass = (Judgement.AS_REPORTED, Judgement.CRASHED_AS_PLANNED)
    return attempt.failed or judge(test, attempt) not in may_pass


def is_excused(test: Test, attempt: Attempted, *, inherited: int, alone: bool) -> bool:
    """Say whether it went wrong through what may be no fault of the test's.

    `inherited` is the memory that the worker had gained in earlier tests.
    """
    is_orphan = attempt.ending is not None and attempt.ending.cause == "lost-parent"
    if test.rerun and test.rerun.imports_again and attempt.phase is None and not is_orphan:
        return False  # That it cannot be imported is the answer.
    ending = attempt.ending
    if ending is None:  # Such a worker imports only the test's own file.
        return attempt.done is None and attempt.start_method is StartMethod.AFTER_TORCH
    if ending.cause == "lost-parent":
        return not alone  # With nothing else running, there is no one else to blame.
    if attempt.phase is None:
        return ending.cause == "exit"
    return ending.cause == "out-of-memory" and inherited > test.max_memory / 10


def symptom(attempt: Attempted) -> str | None:
    """Say how it crashed or hung, in words that another run with the same cause would share."""
    ending = attempt.ending
    if attempt.has_hung or (ending is not None and ending.cause == "timeout"):
        return "hang"
    if ending is not None and ending.cause == "exit":
        return f"status {ending.status}"
    return None


def may_blame_the_fork(test: Test, attempt: Attempted) -> bool:
    """A library that cannot be forked shows that by a crash or a hang."""
    if attempt.start_method is StartMethod.SPAWN or test.rerun is not None:
        return False
    is_unplanned = attempt.has_hung or judge(test, attempt) is Judgement.DIED
    return is_unplanned and symptom(attempt) is not None


def was_crowded_out(attempt: Attempted) -> bool:
    """It may have run out of device memory that it would have had alone, or on another device."""
    if not attempt.had_company:
        return False
    if attempt.done is not None:
        return attempt.done.usage is not None and attempt.done.usage.ran_out
    ending = attempt.ending
    if ending is None or ending.cause not in ("exit", "lost-device"):
        return False
    return tells_of_crowding(f"{ending.detail}\n{ending.stderr}")


def was_misplaced(attempt: Attempted) -> bool:
    return bool(attempt.done and attempt.done.usage and attempt.done.usage.is_misplaced)


def died_between_tests(attempt: Attempted) -> bool:
    """Of a worker that has run a test. Importing a file apart from the others is our own risk."""
    has_died = attempt.ending is not None and attempt.ending.cause == "exit"
    return has_died and attempt.phase is None and not attempt.was_importing


def is_under_suspicion(test: Test, attempt: Attempted) -> bool:
    """Say whether it has a finding that another worker must look into."""
    findings = [*attempt.posted, *(attempt.done.findings if attempt.done else ())]
    if findings and has_failed(test, attempt):
        return any(each.bears_on_a_failure for each in findings)
    return attempt.done is not None and any(each.is_suspicion for each in findings)


def may_share_a_worker(first: Test, second: Test) -> bool:
    if (first.isolate, first.ranks, first.rerun) != (second.isolate, second.ranks, second.rerun):
        return False
    if first.isolate == "test":
        return False
    return first.isolate == "worker" or first.address.file == second.address.file


def count_quick(so_far: int, seconds: float) -> int:
    """Count the quick tests in a row. On a busy machine, some are held up for a moment."""
    if seconds < QUICK_SECONDS:
        return so_far + 1
    return so_far // 2 if seconds < _EARLY_SECONDS and so_far > 4 * _RUN_OF_QUICK_TESTS else 0


def wants_more_early(ahead: int) -> bool:
    """Orders go in batches, since each batch wakes the worker or holds up the controller."""
    return ahead <= _MOST_AHEAD // 2


def may_send_early(
    test: Test, upcoming: Test, seconds: float, held: int, quick: int, ahead: int
) -> bool:
    """Between quick tests, a worker would spend much of its time waiting for the next.

    No other lane can take a test that has been sent, so its expected `seconds` must be few. The
    lane has `held` tests left in its file, and its last `quick` tests were quick. The longer that
    run, the more its worker may be `ahead`.
    """
    most = _EARLY_SECONDS_IN_A_QUICK_RUN if quick >= _RUN_OF_QUICK_TESTS else _EARLY_SECONDS
    return (
        held >= _RUN_OF_QUICK_TESTS
        and ahead <= min(_MOST_AHEAD, quick // (2 * _RUN_OF_QUICK_TESTS), 2 * held)
        and seconds < most
        and upcoming.placement.scope == test.placement.scope
        and not any(
            each.checks or each.max_memory or each.is_remembered for each in (test, upcoming)
        )
    )


def takes_early(*, failed: bool, stops: bool, is_spoiled: bool) -> bool:
    """The worker's half: it goes on unasked only if nothing can call for another worker."""
    return not (failed or stops or is_spoiled)
