"""What each input is like now."""

import functools
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import pytest

from torchrig._pytest.compat import private
from torchrig._pytest.features.changed.controller.reading import facts, tables, variables
from torchrig._pytest.features.changed.controller.reading.files import MISSING, Files
from torchrig._pytest.features.changed.controller.reading.ignored import Ignored
from torchrig._pytest.features.changed.controller.reading.invocation import Invocation
from torchrig._pytest.features.changed.controller.reading.packages import Packages
from torchrig._pytest.features.changed.controller.reading.words import digest
from torchrig._records import credentials
from torchrig._records.inputs import DATA_FILES, EXTENSIONS, Input, Kind
from torchrig._records.store import Outline

TEST_FILES = Input(Kind.RUN, "the list of files")
ALL_FILES = Input(Kind.RUN, "the list of all files")
BUILT = Input(Kind.RUN, "the list of built extensions and entry points")
MAY_HOLD_TESTS = (".py", ".rst", ".txt", ".md", ".ipynb", ".yaml", ".yml")
OF_THE_ENVIRONMENT = (Kind.VARIABLE, Kind.VARIABLES, Kind.NATIVE_VARIABLES)
_MAY_HOLD_A_SECRET = re.compile(r"(^|[._])env($|\.)|netrc|pgpass|pypirc|\.(pem|key)$")
_LARGEST_TO_READ_UNASKED = 1 << 24


class Digests:
    """Make it before any conftest is imported. It keeps each digest as it first found it."""

    def __init__(
        self,
        config: pytest.Config,
        outlines: Mapping[str, Outline],
        ignored: Iterable[str],
        outputs: Iterable[Path],
    ) -> None:
        configuration = private.configuration(config)
        self.invocation = Invocation(config, configuration.get("addopts", ""))
        self.files = files = Files(config.rootpath, outlines)
        self.ignored = Ignored(ignored, (files.name_of(str(each)) for each in outputs))
        self.packages = Packages(files.name_of)
        self.variables = variables.Variables(config.rootpath, functools.cache(self._project_words))
        self._facts = facts.of_run(self.invocation, configuration, self.packages, files.name_of)
        self.of_every_test = [Input(Kind.RUN, name) for name in self._facts]
        self.of_every_test += [BUILT, Input(Kind.NATIVE_VARIABLES, "")]
        self._search_path = os.environ.get("PATH")
        self._now = functools.cache(self._of)

    def _project_words(self) -> set[str]:
        outlines = list(filter(None, self.files.outlines.values()))
        texts = [each.words for each in outlines]
        texts += [function.words for each in outlines for function in each.functions.values()]
        return {word for text in texts for word in text.split()}

    def now(self, what: Input) -> str:
        """Who read a file makes no difference to it."""
        return self._now(
            what._replace(within="") if what.kind in (Kind.FILE, Kind.FOLDER) else what
        )

    def to_store(self, what: Input) -> str:
        if what.kind is Kind.FILE and (found := self.now(what)) and self._may_be_secret(what.name):
            return variables.keyed(found)
        return self.now(what)

    def is_as(self, what: Input, then: str) -> bool:
        if what.kind is Kind.FILE:
            return variables.stands_for(then, self.now(what))
        return then == self.now(what) and what.kind not in (Kind.UNSEEN, Kind.PROGRAM)

    def _may_be_secret(self, name: str) -> bool:
        file = os.path.basename(name)
        if file.endswith(".py"):
            return False
        return bool(_MAY_HOLD_A_SECRET.search(file)) or credentials.names_a_credential(
            Path(file).stem
        )

    def _of(self, what: Input) -> str:
        kind, name, _ = what
        if kind in OF_THE_ENVIRONMENT:
            return self.variables.digest(what)
        match kind:
            case Kind.FILE:
                return self.files.content(name)
            case Kind.PATH:
                return self.files.kind_of(name)
            case Kind.FOLDER:
                return digest(ascii(self.listed(name)))
            case Kind.COMMAND:
                return "found" if shutil.which(name, path=self._search_path) else MISSING
            case Kind.INSTALLED:
                return self.packages.digest(name)
            case Kind.RUN:
                return self._of_run(what)
            case Kind.UNSEEN | Kind.PROGRAM:
                return MISSING
        return self._of_code(what)

    def listed(self, folder: str) -> list[str]:
        def counts(name: str) -> bool:
            path = self.files.name_of(f"{folder}/{name}")
            return not (path in self.ignored.outputs or self.ignored.covers(Input(Kind.PATH, path)))

        return [name for name in self.files.listed(folder) if name == MISSING or counts(name)]

    def _of_code(self, what: Input) -> str:
        found = self.files.outline(what.name)
        if found is None:
            return MISSING
        if what.kind in (Kind.FUNCTION, Kind.SIGNATURE):
            function = found.functions.get(str(what.within))
            if function is None:
                return MISSING
            return function.digest if what.kind is Kind.FUNCTION else function.signature
        if what.kind is Kind.IMPORTS:
            return digest(" ".join(found.imports))
        parts = {Kind.MODULE: found.top, Kind.DOCSTRINGS: found.docstrings}
        return parts.get(what.kind, found.source)

    def _of_run(self, what: Input) -> str:
        if what in (TEST_FILES, ALL_FILES):
            return digest(ascii(self._ending_in(MAY_HOLD_TESTS if what == TEST_FILES else ("",))))
        if what == BUILT:
            entry_points = map(self.files.content, self._ending_in(("/entry_points.txt",)))
            return digest(ascii([*self._ending_in(EXTENSIONS), *entry_points]))
        if what == DATA_FILES:
            return self._of_data()
        if what == facts.CHOICE_OF_TESTS:
            return digest(ascii(self.invocation.filters))
        return self._facts.get(what.name, MISSING)

    def _ending_in(self, endings: tuple[str, ...]) -> list[str]:
        found = (name for name in self.files.unhidden if name.endswith(endings))
        return [name for name in found if name not in self.ignored.outputs]

    def _of_data(self) -> str:
        """A file that is too large to read for nothing is known by its size and time."""
        table = {}
        for name in self.files.at_the_start - self.ignored.outputs:
            what = Input(Kind.FILE, name)
            is_hidden = os.path.basename(name).startswith(".")
            if name.endswith((".py", ".pyc")) or is_hidden or self.ignored.covers(what):
                continue
            path = self.files.root / name
            if path.is_file() and (found := path.stat()).st_size > _LARGEST_TO_READ_UNASKED:
                table[name] = f"{found.st_size}@{found.st_mtime_ns}"
            else:
                table[name] = self.to_store(what)
        return tables.packed(table)
