"""What a test can depend on, and what it can leave for another."""

import os
import re
from enum import Enum
from typing import NamedTuple


class Kind(str, Enum):
    """The values are stored."""

    FUNCTION = "function"
    SIGNATURE = "signature"  # Of a function that was only inspected.
    MODULE = "module"  # All of a file but its docstrings and the insides of its functions.
    IMPORTS = "imports"  # What a top level imports. A fresh Python loads each, and in that order.
    DOCSTRINGS = "docstrings"
    SOURCE = "source"  # All of a file but its comments and layout.
    IMPORT = "import"  # A dotted name. It is stored as the modules and paths behind it.
    FILE = "file"
    PATH = "path"  # Whether it is a file, a program, a folder or missing.
    FOLDER = "folder"
    COMMAND = "command"  # Whether there is a program of this name on $PATH.
    VARIABLE = "variable"
    VARIABLES = "variables"  # Those that begin with the name, or with no name, any of them.
    NATIVE_VARIABLES = "native variables"  # Those that a library names, or else torch's.
    INSTALLED = "installed"  # A package that was imported.
    RUN = "run"  # One of the facts that hold for a whole run.
    PROGRAM = "program"  # One that was started, and could not be followed.
    UNSEEN = "unseen"  # Anything else that cannot be followed.


class Input(NamedTuple):
    kind: Kind
    name: str
    within: int | str = ""
    """For a function, its first line or its bare name, and its full name once that is stored.

    For a file or a folder, who read it.
    """


class Slot(NamedTuple):
    """A variable, an attribute of a class or a shared fixture, whose value has been changed."""

    file: str
    """Where it is defined. With none, code in any file may reach it."""
    name: str
    owner: str = ""
    """The name of its class or module."""
    is_cache: bool = False
    """It has only gained results that a later test would otherwise work out for itself."""
    through: str = ""
    """The shared fixture, or the imported file, that made the change."""


Place = tuple[str, int]
"""A function's file and first line."""


class Observed(NamedTuple):
    """What one test was seen to do, its fixtures included."""

    ran: frozenset[Place] = frozenset()
    inputs: frozenset[Input] = frozenset()
    left: frozenset[Slot] = frozenset()
    uses: frozenset[str] = frozenset()
    """The names of the slots that it reached without naming them, as it does a fixture's."""

    def joined(self, other: "Observed") -> "Observed":
        return Observed(
            self.ran | other.ran,
            self.inputs | other.inputs,
            self.left | other.left,
            self.uses | other.uses,
        )


class Recorded(NamedTuple):
    """What one process has newly learnt, apart from a test's own inputs."""

    by_file: dict[str, frozenset[Input]]
    """What ran as each file was imported or collected. `EVERY_TEST` and `AT_THE_END` are keys."""
    modules: dict[str, str]
    """The file of each of the project's modules."""
    submodules: frozenset[str]
    """The dotted names of the modules that are loaded from installed packages and from Python."""
    folders: list[str]
    """The project's folders on the import path."""
    left: frozenset[Slot]
    """What imports have changed in other modules."""
    written: frozenset[str]
    """The files that Python code has written."""
    importers: dict[str, frozenset[Input]]
    """For each file that was imported during a test, the functions that led to that."""


ABOUT_FILES = (Kind.FILE, Kind.PATH, Kind.FOLDER)
ABOUT_CODE = (
    Kind.FUNCTION,
    Kind.SIGNATURE,
    Kind.MODULE,
    Kind.IMPORTS,
    Kind.DOCSTRINGS,
    Kind.SOURCE,
)
EVERY_TEST = ""
AT_THE_END = "<the session's end>"
ANYTHING = Slot("", "*")
"""A change that may reach any later test, such as a replaced function of a library."""
COMPILED = Slot("", "<compiled code>", is_cache=True)
A_FILE = "the file "
"""Followed by its own name, it stands for a file that one test writes and another reads."""
WRITES = "="  # Before a name that it sets or adds to.
A_VARIABLE = "$"
"""Followed by its name, it stands for a variable that one test sets and another reads."""
BY_THE_KERNEL = "native code or another process"
DATA_FILES = Input(Kind.RUN, "a file that native code may read")
"""It stands for them all, where the kernel will not say which were opened."""
EXTENSIONS = (".so", ".pyd", ".dylib", ".dll")

_OF_A_MACHINE = frozenset(
    {"PATH", "HOME", "USER", "USERNAME", "LOGNAME", "LNAME", "PWD", "OLDPWD", "SHELL", "SHLVL", "_"}
    | {"TMP", "TMPDIR", "TEMP", "TERM", "COLUMNS", "LINES", "HOSTNAME", "PYTHONPATH", "VIRTUAL_ENV"}
)
_OF_A_JOB = (
    *("GITHUB_", "RUNNER_", "ACTIONS_", "CI_", "GITLAB_", "BUILDKITE_", "CIRCLE_", "JENKINS_"),
    *("SLURM_", "SSH_", "XDG_", "TERM_", "PYTEST_", "TORCHRIG_", "COV_CORE_", "COVERAGE_"),
)
_COMPILERS_CACHES = (
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"),
    *("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"),
)
"""The variables that name a folder in which compiled code is kept under its source's digest."""
_OF_TOOLS = re.compile(
    r"(^|/)(__pycache__|\.(pytest_cache|hypothesis|triton|coverage(\.[^/]*)?))(/|$)"
    r"|(^|/)torchinductor_|^/(proc|sys|dev|run)/"
)


def is_a_tools(path: str, root: str) -> bool:
    """Say whether it is in a tool's own cache, or is one of the system's files of the moment.

    `path` may be relative to `root`, the project's folder. A folder that holds that is no cache.
    """
    if _OF_TOOLS.search(path):
        return True
    whole = os.path.join(os.path.normpath(os.path.join(root, path)), "")
    for variable in _COMPILERS_CACHES:
        if os.environ.get(variable):
            cache = os.path.join(os.path.abspath(os.environ[variable]), "")
            if whole.startswith(cache) and not os.path.join(root, "").startswith(cache):
                return True
    return False


def is_ambient(variable: str) -> bool:
    """Libraries look at these, which differ from machine to machine and say nothing of a test."""
    is_a_place = variable in _OF_A_MACHINE or variable in _COMPILERS_CACHES
    return is_a_place or variable.startswith(_OF_A_JOB)
