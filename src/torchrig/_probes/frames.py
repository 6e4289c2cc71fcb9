"""Walking Python's stack."""

import re
from collections.abc import Iterator
from types import CodeType, FrameType

LAUNCHES = frozenset({"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"})
"""The audit events that Python raises as it starts another program."""
_DESCRIBE_THE_MACHINE = ("platform", "ctypes.util", "cpuinfo", "pytest_benchmark.utils")
_PREFIX = re.compile(r"[A-Z][A-Z0-9_]+")


def stack_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_within(frame: FrameType, packages: tuple[str, ...]) -> bool:
    """Say whether it runs one of these modules, or a module inside one."""
    module = module_of(frame)
    if not module.startswith(packages):
        return False
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def describes_the_machine(frame: FrameType) -> bool:
    """Say whether this is within a library that runs programs only to learn about the machine."""
    return any(is_within(each, _DESCRIBE_THE_MACHINE) for each in stack_from(frame))


def _prefixes(frame: FrameType) -> Iterator[str]:
    codes = [frame.f_code, *(each for each in frame.f_code.co_consts if type(each) is CodeType)]
    names = {name for code in codes for name in code.co_names}
    if "startswith" not in names:
        return
    values = [each for code in codes for each in code.co_consts]
    values += [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    for value in values:
        for each in value if type(value) is tuple else [value]:
            if type(each) is str and _PREFIX.fullmatch(each):
                yield each


def variable_prefixes(frame: FrameType) -> set[str]:
    """Return what a function that goes through the environment may pick its variables by."""
    prefixes = set(_prefixes(frame))
    if frame.f_code.co_name.endswith(("comp>", "expr>")) and frame.f_back is not None:
        prefixes.update(_prefixes(frame.f_back))
    return prefixes
