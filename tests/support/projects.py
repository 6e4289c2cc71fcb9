"""Throwaway pytest projects, and running commands in them."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import uuid
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
import score
import systems

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
_PLUGINS = Path(sys.prefix, "plugins")
_OUTER_RUN = ("PYTEST_", "OMP_", "MKL_", "OPENBLAS_", "COV_", "CI", "PYTHONHASHSEED")
_SECONDS_FOR_A_COMMAND = 1200 if systems.IS_WINE else 240
_IMPORT_PATH = [SUPPORT, systems.LIKE_MACOS] if systems.IS_LIKE_MACOS else [SUPPORT]


def _restore_signals():
    """A shell's background job ignores Ctrl-C, as nohup does hang-ups, and its children would too."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def _apart_from_this_process():
    """Return the options of Popen with which a command gets signals of its own."""
    if systems.IS_WINDOWS:
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {
        "start_new_session": True,
        "preexec_fn": _restore_signals,
    }


class Run:
    def __init__(self, project, status, output):
        self.status = status
        self.output = output
        path = project.scratch / "record.json"
        self.record = json.loads(path.read_bytes()) if path.exists() else None
        self.tests = {
            test["id"].partition("::")[2] or test["id"]: test
            for test in (self.record["tests"] if "tests" in (self.record or ()) else [])
        }
        path = project.scratch / "junit.xml"
        self.junit = ET.parse(path).getroot() if path.exists() else None

    @property
    def outcomes(self):
        assert self.record is not None, self.output
        return {name: test["outcome"] for name, test in self.tests.items()}

    @property
    def results(self):
        """A benchmark run's results, under their id and whatever else is not the default."""
        assert self.record is not None, self.output
        names = ("id", "variant", "device", "mode", "compiler")
        usual = ("", "cpu", "forward", "eager")
        return {
            " ".join(each[name] for name in names if each[name] not in usual): each
            for each in self.record["results"]
        }

    @property
    def statuses(self):
        return {label: result["status"] for label, result in self.results.items()}

    @property
    def verdicts(self):
        """What JUnit says, which plain pytest can be asked for too."""
        cases = self.junit.iter("testcase")
        return sorted((c.get("classname"), c.get("name"), score.case_verdict(c)) for c in cases)

    @property
    def last_line(self):
        return self.output.strip().splitlines()[-1].strip("= ").rpartition(" in ")[0]

    def failure(self, name):
        return self.tests[name]["failures"][-1]

    def assert_passed(self, count):
        assert (self.status, list(self.outcomes.values())) == (0, ["passed"] * count), self.output


class Project:
    def __init__(self, base, temporary):
        self.path, self.scratch = base / "project", base / "scratch"
        self.path.mkdir()
        self.scratch.mkdir()
        self.write("pytest.ini", "[pytest]")
        self._tag = uuid.uuid4().hex
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_OUTER_RUN)} | {
            score.TAG_VARIABLE: self._tag,
            "TMPDIR": temporary,
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(map(str, _IMPORT_PATH)),
            "COLUMNS": "200",
            "XDG_CACHE_HOME": str(self.scratch / "cache"),
            # Each test names the plugins that it is about, which also saves loading the rest.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n") + "\n", encoding="utf-8")
        return path

    def tests(self, text, name="test_it.py"):
        header = "import ctypes, os, signal, subprocess, sys, threading, time\nimport pytest\n"
        return self.write(name, header + "from helpers import *\n" + textwrap.dedent(text))

    def notes(self):
        """Return, and forget, what tests have passed to `helpers.note`."""
        path = self.path / "notes.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]

    def use_plugins(self):
        """Let its runs find the packages of requirements-plugins.txt, or skip without them."""
        folders = list(_PLUGINS.glob("lib/*/site-packages"))
        if not folders:
            pytest.skip("needs the plugins that scripts/check installs")
        self.env["PYTHONPATH"] += f"{os.pathsep}{folders[0]}"
        self.env["PATH"] += f"{os.pathsep}{_PLUGINS / 'bin'}"
        return folders[0]

    def repeat(self, command):
        """Run a printed command in a shell, beside the record that it may name."""
        if systems.IS_WINDOWS:
            batch = self.scratch / "repeat.bat"
            batch.write_text(f"@{command}\n")
            return self.finish(self.start("cmd", "/c", batch, keeps_record=True))
        return self.finish(self.start("bash", "-c", command, keeps_record=True))

    def start(self, *command, keeps_record=False, **options):
        for name in () if keeps_record else ("record.json", "junit.xml"):
            (self.scratch / name).unlink(missing_ok=True)
        defaults = {"stdin": subprocess.DEVNULL, "cwd": self.path, **_apart_from_this_process()}
        return subprocess.Popen(
            list(map(str, command)),
            env=self.env | {"PROJECT": str(self.path), "PROJECTS_PARENT": str(self.path.parent)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **defaults | options,
        )

    def finish(self, process, feed=None):
        try:
            output, _ = process.communicate(feed, timeout=_SECONDS_FOR_A_COMMAND)
        finally:
            process.kill()
        text = output.decode(errors="replace").replace(os.linesep, "\n")
        return Run(self, process.returncode, text)

    def run(self, *command, **options):
        return self.finish(self.start(*command, **options))

    @property
    def _junit(self):
        return f"--junitxml={self.scratch / 'junit.xml'}"

    def start_rig(self, *args, **options):
        record = f"--json={self.scratch / 'record.json'}"
        return self.start("torchrig", "test", record, self._junit, *args, **options)

    def rig(self, *args, **options):
        return self.finish(self.start_rig(*args, **options))

    def pytest(self, *args):
        return self.run("pytest", "-p", "torchrig", self._junit, *args)

    def benchmarks(self, text, name="bench_it.py"):
        header = "import os, sys, time, torchrig\nfrom torchrig import *\nfrom helpers import *\n"
        return self.write(name, header + textwrap.dedent(text))

    def start_bench(self, *args):
        return self.start(
            "torchrig", "bench", "--budget=0", f"--json={self.scratch / 'record.json'}", *args
        )

    def bench(self, *args):
        return self.finish(self.start_bench(*args))

    def python(self, text):
        return self.run(sys.executable, self.write("script.py", text))

    def wait_for(self, event):
        """Block until a test calls `helpers.meet(event)`."""
        import helpers

        helpers.meet(event, folder=self.path, side="outside")

    def survivors(self):
        left = score.survivors(self._tag)
        score.kill_tagged(self._tag)
        return left
