"""The controller's part in `--blame`: trying a failure after parts of what came before it."""

from torchrig._pytest.controller.worker_handle import LaneContext, rerun_in_lane
from torchrig._pytest.features.blame.search import find_culprits
from torchrig._pytest.hooks import ControllerPart, LanePart
from torchrig._records.files import printable
from torchrig._records.run import Blame


class Blaming(ControllerPart):
    """Has each lane look into its own failures, once it has run out of tests."""

    def rig_in_lane(self, context: LaneContext, lane: int) -> LanePart:
        return _InLane(context, lane)


class _InLane(LanePart):
    def __init__(self, context: LaneContext, lane: int) -> None:
        self._context = context
        self._lane = lane

    async def rig_inquire(self, index: int, earlier: list[int]) -> None:
        blame = await _Search(self._context, self._lane, index).run(earlier)
        self._context.results.record.tests[index].blame = blame


class _Search:
    """The reruns of one failed test, the victim."""

    def __init__(self, context: LaneContext, lane: int, index: int) -> None:
        self._context = context
        self._lane = lane
        self._worker_name = context.worker_names.get(index)
        self._tests = context.dispatcher.tests
        self._victim = self._tests[index]
        self._files = context.machines.of(lane).collected.files
        self._command = context.results.command

    async def _fails_after(self, indices: list[int], imports: list[str] | None = None) -> bool:
        tests = [self._tests[index] for index in indices]
        attempt = await rerun_in_lane(
            self._context,
            self._lane,
            [*tests, self._victim],
            name=self._worker_name,
            imports=imports,
        )
        return attempt.test is self._victim and attempt.failed

    async def _fails_after_importing(self, positions: list[int]) -> bool:
        wanted = {self._files[position] for position in positions}
        wanted.add(self._victim.address.file)
        return await self._fails_after([], [file for file in self._files if file in wanted])

    async def run(self, earlier: list[int]) -> Blame:
        verdict, indices = await find_culprits(earlier, self._fails_after)
        own_file = self._victim.address.file
        others = [position for position, file in enumerate(self._files) if file != own_file]
        if verdict == "fails-alone" and others and not await self._fails_after_importing([]):
            return await self._among_imports(others)
        culprits = [self._tests[index] for index in indices]
        command = ""
        if culprits:
            command = self._command.for_sequence([*culprits, self._victim])
        names = [printable(test.id) for test in culprits]
        return Blame(verdict=verdict, culprits=names, command=command)

    async def _among_imports(self, positions: list[int]) -> Blame:
        """Search the other test files, for a victim that passes once they are not imported."""
        verdict, found = await find_culprits(positions, self._fails_after_importing)
        files = [self._files[position] for position in found]
        command = ""
        if files:
            command = self._command.for_imports(files, self._victim)
        names = [printable(file) for file in files]
        return Blame(verdict=verdict, culprits=names, command=command, by_import=bool(files))
