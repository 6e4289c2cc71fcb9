"""What a test can depend on."""

from enum import Enum
from typing import NamedTuple


class Kind(str, Enum):
    """The values are stored."""

    FUNCTION = "function"
    SIGNATURE = "signature"  # Of a function that was only inspected.
    MODULE = "module"  # All of a file but the insides of its functions.
    SOURCE = "source"  # All of a file but its comments and layout.
    IMPORT = "import"  # A dotted name. It is stored as the modules and paths behind it.
    FILE = "file"
    PATH = "path"  # Whether it is a file, a folder or missing.
    FOLDER = "folder"
    NAMED = "named"  # Each of the project's files with this name, which native code may read.
    VARIABLE = "variable"
    RUN = "run"  # One of the facts that hold for a whole run.
    UNSEEN = "unseen"  # Something that cannot be followed.


class Input(NamedTuple):
    kind: Kind
    name: str
    within: int | str = ""
    """A function's first line as a process reports it, and its name once that is stored."""


class Recorded(NamedTuple):
    """What one process has newly learnt, apart from a test's own inputs."""

    by_file: dict[str, frozenset[Input]]
    """What ran as each file was imported or collected. Under "", what holds for every test."""
    modules: dict[str, str]
    """The file of each of the project's modules."""
    folders: list[str]
    """The project's folders on the import path."""


ALL_VARIABLES = "*"
# Libraries look at these, which differ from machine to machine and say nothing of a test.
AMBIENT = (
    *("PATH", "HOME", "USER", "LOGNAME", "LNAME", "PWD", "OLDPWD", "SHELL", "SHLVL"),
    *("TMP", "TEMP", "_"),
    *("TERM", "COLUMNS", "LINES", "HOSTNAME", "XDG_", "GITHUB_", "RUNNER_", "SLURM_", "SSH_"),
    *("PYTEST_", "PYTHONPATH", "TORCHRIG_", "VIRTUAL_ENV", "COV"),
)
EXTENSIONS = (".so", ".pyd", ".dylib", ".dll")
