"""How a run uses this machine's GPUs: in which order, with how many lanes, and for what sizes."""

from fractions import Fraction

from torchrig._probes import devices, machine
from torchrig._pytest import options, registry
from torchrig._pytest.messages import Collected
from torchrig._pytest.settings import Settings
from torchrig._records.timings import Timings
from torchrig._records.units import counted, format_size
from torchrig._schedule import costs, resources
from torchrig._schedule.events import Sharing, Test
from torchrig._schedule.reservations import Need, Reservations


class Gpus:
    """What is decided once the tests are known. `remark` tells the user."""

    def __init__(self, settings: Settings, collected: Collected, known: Timings) -> None:
        self._settings = settings
        self._collected = collected
        self._known = known
        self._names = names = [] if settings.ray else list(collected.devices.names)
        self.sizes = costs.Sizes(collected.tests, known.device_bytes)
        self.picks = bool(names and (collected.devices.reads_worker_id or known.picking_devices))
        self._sized = {
            index: size
            for index, test in enumerate(collected.tests if names else ())
            if (size := self.sizes.of(test)) is not None
        }
        self._remarks: list[str] = []
        # Under --ranks, the number of lanes has already allowed for them.
        self._counts_ranks = not settings.ranks and any(test.ranks for test in collected.tests)
        rooms = dict(collected.devices.rooms)
        if names:
            devices.current.leave_exclusive_devices()
            if not rooms and self._is_worth_measuring():
                rooms = devices.current.rooms(names)
        self.reservations = Reservations(names, rooms if names else {}, spreads=self._spreads())

    def _is_worth_measuring(self) -> bool:
        """Measuring takes a context on each device, so first see whether anything hangs on it."""
        has_lanes = max(self._settings.jobs, self._settings.most_jobs) > 1
        if has_lanes and any(self._sized.values()):
            return True
        if len(self._sized) == len(self._collected.tests) and not any(self._sized.values()):
            return False
        if has_lanes and devices.current.may_be_exclusive():
            return True
        return len(self._names) > 1 and devices.current.may_be_in_use()

    def _spreads(self) -> bool:
        is_forced = self._settings.devices == "spread"
        seen = self._collected.devices
        if self._settings.devices == "all":
            why = "--devices asks for it"
        elif seen.sets_variable:
            why = f"the suite sets {devices.current.variable}"
        elif (self.picks or seen.reads_variable) and not is_forced:
            why = f"the suite reads its worker id or {devices.current.variable}"
        else:
            return True
        if len(self._names) > 1:
            self._remarks.append(f"every worker sees them in one order, because {why}")
        return False

    def _why_one_job_on_each(self) -> str | None:
        repeating = registry.option_with(options.Need.REPEATS, self._settings)
        if repeating is not None:
            return f"of --{repeating.name}"
        if self.picks:  # It may count on one worker for each device.
            return "the suite reads its worker id"
        if not self._sized or 2 * len(self._sized) < len(self._collected.tests):
            return "the tests' sizes are not known yet"
        return None

    def choose_jobs(self) -> int:
        """Return the number of lanes, raised if several tests fit on a device at once."""
        settings = self._settings
        if not (self._names and settings.most_jobs):
            return settings.jobs
        open_names = self.reservations.open_devices()
        fewest = settings.jobs if self.picks else min(settings.jobs, len(open_names))
        if settings.most_jobs <= settings.jobs:
            return fewest
        why = self._why_one_job_on_each()
        if why is not None:
            self._remarks.append(f"one job on each, because {why}")
            return fewest
        tests = self._collected.tests
        sizes = list(self._sized.values())
        rooms = self.reservations.rooms
        used = [rooms[name] for name in open_names if name in rooms]
        if not any(sizes):
            limits = {"cores": machine.usable_cores(), "memory": machine.usable_memory()}
            jobs = resources.default_jobs(**limits, cap=settings.max_memory, devices=0)
            why = "no test has used a GPU"
        elif used:
            seconds = costs.of_tests(tests, self._known, imports=False).seconds
            usual = resources.usual_size(sizes, [seconds[index] for index in self._sized])
            jobs = resources.jobs_that_fit(
                used if self.reservations.spreads else used[:1], sizes, usual
            )
            context = format_size(used[0].context)
            why = f"tests need {format_size(usual)} on average and a context {context}"
            if any(room.is_exclusive for room in used):
                why = "a GPU in exclusive mode takes one process"
        else:
            return fewest
        jobs = max(fewest, min(jobs, settings.most_jobs, len(tests)))
        self._remarks.append(f"chose {counted(jobs, 'job')}, because {why}")
        return jobs

    def need(self, test: Test, sharing: Sharing, jobs: int) -> Need:
        size = self.sizes.of(test)
        rooms = self.reservations.rooms.values()
        is_too_large = rooms and (test.gpu_memory or 0) > max(room.total for room in rooms)
        if is_too_large or (test.gpus or 0) > len(self._names):  # It will skip.
            return Need(0, 0, sharing)
        if not self._counts_ranks:
            return Need(test.gpus, size, sharing)
        return Need(test.gpus, size, sharing, Fraction(test.ranks.size if test.ranks else 1, jobs))

    def stop_spreading(self, test: Test) -> str | None:
        """Hear that a test may have picked its own device, and say if that changes anything."""
        if self._settings.devices is not None or not self.reservations.spreads:
            return None
        self.reservations.stop_spreading()
        if min(len(self._names), self._settings.jobs) < 2:
            return None
        return (
            f"{test.id} read its worker id or {devices.current.variable}, "
            "so later workers saw the GPUs in one order."
        )

    @property
    def remark(self) -> str:
        if not self._names:
            trouble = "" if self._settings.ray else devices.current.trouble()
            return trouble and f"no GPU is usable, because CUDA cannot start: {trouble}"
        rooms = [room for name, room in self.reservations.rooms.items() if name in self._names]
        free = f" with {format_size(sum(room.free for room in rooms))} free" if rooms else ""
        remarks = [counted(len(self._names), "GPU") + free]
        filled = [name for name in self._names if name not in self.reservations.open_devices()]
        if filled:
            remarks.append(f"other jobs fill GPU {', '.join(filled)}")
        return "; ".join([*remarks, *self._remarks])
