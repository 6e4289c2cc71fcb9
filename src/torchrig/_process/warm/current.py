"""What this process has of a warm server, if it descends from one. Each list has one at most."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchrig._probes.held.revealing import Revealer
    from torchrig._process.warm.run import Run

runs: "list[Run]" = []
"""Under `--warm`."""
revealers: "list[Revealer]" = []
"""Under `--warm`, or in a watch."""
