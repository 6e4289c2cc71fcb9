"""Following a page of the manual as its reader would, and comparing what it prints.

A code block whose paragraph ends in a file's name and a colon is saved as that file, or applied
to it if the block is a diff. In a `console` block, a line that begins with `$ ` is a command, and
the lines after it are what it prints. There, `[...]` stands for any lines, or for any part of one.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

CUT = "[...]"
_BLOCK = re.compile(
    r"(?:`(?P<file>[\w./]+)`:\n\n)?^```(?P<language>\w+)\n(?P<text>.*?)^```$",
    re.DOTALL | re.MULTILINE,
)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)
_VARYING = {
    r"\d+(\.\d+)? ?(ns|us|ms|s)\b( \(\d+:\d\d:\d\d\))?": "TIME",
    r"\d+\.\d+x( \(\S+ \.\. \S+\))?": "RATIO",
    r"\b0x[0-9a-f]+\b": "ADDRESS",
    r"\b[0-9a-f]{7}([0-9a-f]{2})?\b(?![.\]])": "COMMIT",
    r"\d+ jobs?, seed \w+": "JOBS AND SEED",
    r"torch \d[\w.+]+": "TORCH",
    r"([=_-])\1{3,}": "RULE",
    r"\s+": " ",
}


def _steady(line):
    """Return the line without what differs between runs, machines and terminals."""
    for pattern, name in _VARYING.items():
        line = re.sub(pattern, name, line)
    return line.strip()


def agrees(shown, printed):
    """Say whether the output on a page is what a command printed. Blank lines do not count."""
    pattern = ""
    for line in filter(None, map(_steady, shown.splitlines())):
        if line == CUT:
            pattern += r"(?:.*\n)*?"
        else:
            pattern += ".*".join(map(re.escape, line.split(CUT))) + r"\n"
    lines = filter(None, map(_steady, printed.splitlines()))
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in lines)) is not None


@dataclass(frozen=True)
class Save:
    file: str
    text: str


@dataclass(frozen=True)
class Edit:
    file: str
    old: str
    new: str


@dataclass(frozen=True)
class Command:
    line: str
    shown: str


def _side(diff, without):
    kept = [line[1:] for line in diff.splitlines() if not line.startswith(without)]
    return "".join(f"{line}\n" for line in kept)


def steps(page):
    """Return what the text of a page tells its reader to do, in order."""
    found = []
    for file, language, text in _BLOCK.findall(page):
        if language == "console":
            before, *pieces = _COMMAND.split(text)
            assert before == "", f"this is the output of no command: {before}"
            found += map(Command, pieces[::2], pieces[1::2])
        elif language == "diff":
            assert file, f"this changes no file: {text}"
            found.append(Edit(file, _side(text, without="+"), _side(text, without="-")))
        elif file:
            found.append(Save(file, text))
    return found


class Reader:
    """Follows steps in a project. Like a shell, it keeps its folder and its last exit status."""

    def __init__(self, project):
        self._project = project
        self._folder = project.path
        self._status = 0

    def follow(self, page):
        """Do all that the text of a page says, and fail where the result is not as it shows."""
        for step in steps(page):
            match step:
                case Save():
                    self._project.write(self._folder / step.file, step.text.rstrip("\n"))
                case Edit():
                    self._edit(step)
                case Command():
                    self._run(step)

    def _edit(self, edit):
        path = self._folder / edit.file
        text = path.read_text()
        assert text.count(edit.old) == 1, f"{edit.file} must have this once:\n{edit.old}"
        path.write_text(text.replace(edit.old, edit.new))

    def _run(self, command):
        last_folder = self._project.scratch / "folder.txt"
        script = [
            f"note_folder() {{ pwd >{shlex.quote(str(last_folder))}; }}",
            "trap note_folder EXIT",
            f"(exit {self._status})",
            command.line,
        ]
        run = self._project.run("bash", "-c", "\n".join(script), cwd=self._folder)
        self._folder = Path(last_folder.read_text().rstrip("\n"))
        self._status = run.status
        report = f"$ {command.line}\nThe page shows:\n{command.shown}\nIt printed:\n{run.output}"
        assert agrees(command.shown, run.output), report
        if command.shown.strip() in ("", CUT):
            assert run.status == 0, report
