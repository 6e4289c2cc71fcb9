"""The fork servers that have imported torch, and that a run's files and versions share.

Where a process's libraries happen to lie changes the speed of small operators by up to 5%, and
every fork inherits that luck. So both versions fork from one such process, where they can.
"""

from torchrig._baseline.imports import EXTENSIONS_VARIABLE
from torchrig._baseline.versions import Version
from torchrig._bench.controller.handles import in_collector, limit_loading
from torchrig._bench.messages import BenchFile
from torchrig._process import tasks
from torchrig._process.fork.fork_server import ForkServer
from torchrig._process.fork.preload import TorchImport
from torchrig._process.fork.starter import Job, Starter
from torchrig._process.hub import Hub
from torchrig._records.status import StartMethod


class WarmStarts:
    """A starter for each interpreter, way of importing torch, and family of processes."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self._starters: dict[object, Starter] = {}

    async def torch_import(self, version: Version, file: BenchFile) -> TorchImport | None:
        """A file may set variables before it imports torch; a fork server must not defeat that."""
        if not self.hub.can_fork:
            return None
        job = Job([in_collector("report_torch_import", file)], role="throwaway")
        process = (await self.starter(version, None).start(lambda _: job)).process
        limit_loading(process, file.method)
        if not isinstance(found := await tasks.receive(process), TorchImport):
            return None  # If it has a fault, a collector will meet that and tell of it.
        found.env.pop(EXTENSIONS_VARIABLE, None)
        return found._replace(path=None)  # Or one version's folders would serve both.

    def starter(self, version: Version, importing: TorchImport | None, family: int = 0) -> Starter:
        async def with_torch() -> ForkServer:
            return ForkServer.spawn(site, importing)

        site = version.site(self.hub)
        how = importing and (importing.file, *sorted(importing.env.items()))
        if (key := (version.python, how, family)) not in self._starters:
            self._starters[key] = Starter(site, {StartMethod.AFTER_TORCH: with_torch})
        return self._starters[key]
