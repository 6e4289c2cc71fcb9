"""Projects that run under `--warm`, with packages of their own that count as installed."""

import re
from pathlib import Path

COUNTED = """
import os
with open(os.environ["IMPORTS"], "a") as _file:
    _file.write(__name__ + "\\n")
"""


class WarmProject:
    def __init__(self, project):
        self.project = project
        self.site = project.scratch / "site-packages"
        self.site.mkdir()
        self._imports = project.scratch / "imports.txt"
        project.env["PYTHONPATH"] += f":{self.site}"
        project.env["XDG_RUNTIME_DIR"] = project.env["TMPDIR"]
        project.env["IMPORTS"] = str(self._imports)

    def install(self, name, text=""):
        """Each time that its code runs, `imported` will hear of that."""
        path = self.project.write(self.site / name, text)
        path.write_text(COUNTED + path.read_text())
        return path

    def imported(self):
        """Return, and forget, the installed modules whose code has run."""
        names = self._imports.read_text().split() if self._imports.exists() else []
        self._imports.unlink(missing_ok=True)
        return set(names)

    def command(self, *words):
        return self.project.run("torchrig", "warm", *words)

    def status(self):
        """The server answers this only once it has done its imports."""
        return self.command("status").output

    def server(self):
        return int(re.search(r"pid (\d+)", self.status())[1])

    def sockets(self):
        return list(Path(self.project.env["XDG_RUNTIME_DIR"]).glob("torchrig-warm-*/*"))

    def run(self, *arguments, **options):
        return self.project.rig("--warm", "-j1", *arguments, **options)

    def warm_up(self, *arguments):
        """Run until the server holds all that it will, and return that run."""
        run = self.run(*arguments)
        self.status()
        self.imported()
        self.project.notes()
        return run


def why_cold(run):
    found = re.search(r"this run is cold, because (.*?)(;|$)", run.output, re.MULTILINE)
    return found and found[1]
