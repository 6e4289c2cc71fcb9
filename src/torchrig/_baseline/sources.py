"""Telling by their names which files a build makes, and which it may be made from."""

import ast
import contextlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

_LIBRARY = re.compile(r".*\.(so(\.\d+)*|pyd|dylib|dll|cubin|fatbin|ptx|hsaco|metallib|spv)")
_NATIVE_SOURCE = re.compile(
    r".*\.(c|cc|cpp|cxx|h|hh|hpp|hxx|cu|cuh|hip|inl|inc|ipp|tpp|tcc|m|mm|metal|sycl|cl|s|asm"
    r"|pyx|pxd|pxi|rs|f|f90|go|zig|ispc|proto|fbs)",
    re.IGNORECASE,
)
_RECIPE = re.compile(
    r"setup\.(py|cfg)|pyproject\.toml|CMakeLists\.txt|(GNUm|M|m)akefile|meson\.(build|options)"
    r"|Cargo\.(toml|lock)|BUILD(\.bazel)?|(\w+_)?build(_\w+)?\.(py|sh)|.*\.(cmake|mk|bzl)"
)
_FOR_PEOPLE = re.compile(
    r"(README|LICEN[CS]E|NOTICE|CHANGELOG|AUTHORS|CITATION|CODEOWNERS|requirements).*|\..*"
    r"|(pytest|tox|mypy)\.ini|.*\.(md|rst|ipynb|png|jpe?g|gif|svg|pdf|html|css|pyi)"
)
_OF_TESTS = re.compile(r"(.*[_-])?(unit)?test(s|ing)?([_-].*)?", re.IGNORECASE)
_NEVER_COMPILED = re.compile(r"\.\w+|docs?|examples?|bench(es|marks?)?")
_ENTRY_POINTS = re.compile(r"entry.points|\b(scripts|plugins)\s*[].=]")
_OF_COMPILERS = re.compile(r"CC|CXX|\w*FLAGS|(CUDA|ROCM)_(HOME|PATH)|\w*ARCH\w*|CMAKE_\w+|NVCC_\w+")
_NAMES_A_NATIVE_SOURCE = re.compile(r"\.(c|cc|cpp|cu|h|hpp|cuh)['\"]")


def is_library(name: str) -> bool:
    return bool(_LIBRARY.fullmatch(name))


def is_native_source(name: str) -> bool:
    return bool(_NATIVE_SOURCE.fullmatch(name))


def is_recipe(name: str) -> bool:
    """Say whether the file tells how to build, as `setup.py` does."""
    return bool(_RECIPE.fullmatch(os.path.basename(name)))


def is_always_a_source(name: str) -> bool:
    return is_native_source(name) or is_recipe(name)


def is_of_tests(part: str) -> bool:
    """Say whether a folder or a module with this name belongs to a test suite."""
    return part == "conftest" or bool(_OF_TESTS.fullmatch(part))


def text_of(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(encoding="utf-8", errors="replace")
    return ""


def entry_points_in(recipe: Path) -> str:
    """Return the part of a recipe that declares entry points, or all of it if that is unclear."""
    text = text_of(recipe)
    if recipe.suffix != ".py":
        sections = re.split(r"^(?=\[)", text, flags=re.MULTILINE)
        return "".join("".join(filter(_ENTRY_POINTS.search, sections)).split())
    with contextlib.suppress(SyntaxError, ValueError):
        keywords = (each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.keyword))
        values = [each.value for each in keywords if each.arg == "entry_points"]
        if values:
            return repr(list(map(ast.literal_eval, values)))
    return text if "entry_points" in text else ""


class Sources:
    """Says which of a project's files its build could read, where nobody has watched it."""

    def __init__(
        self, root: Path, names: Iterable[str], command: str = "", generated: Iterable[str] = ()
    ) -> None:
        """`generated` are the modules that some script of the project's has written."""
        self._generated = {os.path.basename(name) for name in generated} - {"__init__.py"}
        self._root = root
        self._names = names
        self._command = command

    @cached_property
    def recipes(self) -> str:
        """The command, and the text of every file that tells how to build."""
        texts = (text_of(self._root / name) for name in self._names if is_recipe(name))
        return "\n".join([self._command, *texts])

    def settings(self) -> list[tuple[str, str]]:
        """List what else decides a build: Python, torch, and the variables that it may read."""
        words = set(re.findall(r"[A-Z][A-Z0-9_]+", self.recipes))
        variables = [
            (name, value)
            for name, value in sorted(os.environ.items())
            if name in words or _OF_COMPILERS.fullmatch(name)
        ]
        return [
            (sys.prefix, sys.version),
            ("torch", importlib.metadata.version("torch")),
            *variables,
        ]

    @cached_property
    def _generators(self) -> dict[str, str]:
        """The text of each script that names a generated module by its file."""
        scripts = (
            name for name in self._names if self._generated and name.endswith((".py", ".sh"))
        )
        texts = {name: text_of(self._root / name) for name in scripts}
        return {
            name: text
            for name, text in texts.items()
            if any(map(text.__contains__, self._generated))
        }

    @cached_property
    def _modules_named(self) -> set[str]:
        text = "\n".join([self.recipes, *self._generators, *self._generators.values()])
        imports = re.findall(r"^\s*(?:from|import) .*| -m \S+", text, re.MULTILINE)
        scripts = re.findall(r"(\w+)\.py\b", text)
        return {*re.findall(r"\w+", " ".join(imports)), *scripts}

    def could_be_read(self, name: str) -> bool:
        """Any file could, but for prose, tests, and Python that has nothing to do with building."""
        if is_always_a_source(name):
            return True
        path = PurePosixPath(name)
        if _FOR_PEOPLE.fullmatch(path.name) or any(map(is_of_tests, (*path.parts, path.stem))):
            return False
        if len(path.parts) > 1 and _NEVER_COMPILED.fullmatch(path.parts[0]):
            return False
        return path.suffix != ".py" or self._helps_to_build(path)

    def _helps_to_build(self, script: PurePosixPath) -> bool:
        module = script.parent.name if script.stem == "__init__" else script.stem
        if module in self._modules_named:
            return True
        return bool(_NAMES_A_NATIVE_SOURCE.search(text_of(self._root / script)))
