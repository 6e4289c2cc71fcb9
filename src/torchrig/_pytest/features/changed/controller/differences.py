"""Which of the changes since a pass reach it, and the words for that."""

import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from torchrig._pytest.features.changed.controller.reading import outlines, tables, words
from torchrig._pytest.features.changed.controller.reading.digests import OF_THE_ENVIRONMENT, Digests
from torchrig._pytest.features.changed.controller.reading.files import MISSING
from torchrig._pytest.features.changed.controller.reading.outlines import Addition
from torchrig._pytest.features.changed.controller.resolving import UNSETTLED, absolute_name
from torchrig._pytest.features.changed.controller.selecting import Reason, Urgency
from torchrig._pytest.features.changed.controller.sight import Sight, Sights
from torchrig._records.inputs import ANYTHING, BY_THE_KERNEL, Input, Kind, Slot
from torchrig._records.store import Footprint, Group, Suite
from torchrig._records.units import some_of

ALWAYS = "it always runs, since"
_ADDITIONS = {"function": "is new", "import": "is newly imported", "export": "is newly exported"}


class _Changes(NamedTuple):
    """Those in one group."""

    certain: Reason | None
    """One that reaches whatever has the group."""
    additions: list[tuple[str, Addition]]
    docstrings: list[str]
    variables: list[str]
    """These three reach only code that could see them."""


class _SuiteChanges(NamedTuple):
    """How today's collection differs from that of a stored run."""

    was_smaller: bool
    gained: list[Slot]
    """The slots that an import changes now, and did not then."""
    lost: list[Slot]
    displaced: dict[str, str]
    """For a module's name that now leads to another file, the file that it led to."""
    lost_submodules: list[str]
    lost_folders: list[str]


def _other(text: str) -> Reason:
    return Reason(Urgency.OTHER, text)


def in_words(slot: Slot) -> str:
    return "a setting or a library" if slot.name == ANYTHING.name else slot.name


def _covers(folder: str, path: str) -> bool:
    return folder == "." or PurePath(path.partition("::")[0]).is_relative_to(
        folder.partition("::")[0]
    )


def _was_smaller(then: Suite, now: Suite) -> bool:
    """Say whether a file that is imported now was there then, and was not asked for."""
    if now.files <= then.files:
        return False
    is_covered = all(any(_covers(folder, each) for folder in then.paths) for each in now.paths)
    return not (is_covered and set(then.ignores) <= set(now.ignores))


class Differences:
    """Between the stored inputs and the present, whose collection came to the `suite` given."""

    def __init__(self, digests: Digests, sights: Sights, suite: Suite | None) -> None:
        """With no suite, every change counts."""
        self._digests = digests
        self._sights = sights
        self._suite = suite
        self._names = {file: name for name, file in suite.modules.items()} if suite else {}
        self._in_group = functools.cache(self._compare)
        self._in_groups = functools.cache(self._reaching)
        self._is_loaded = functools.cache(self._loads_nothing_new)
        self._since = functools.cache(self._between_suites)
        self._unchanged: set[tuple[Input, str]] = set()
        self._of_footprints: dict[Footprint, Reason | None] = {}

    def is_any_in(self, groups: Sequence[Group]) -> bool:
        """Say whether any change reaches what a collection has run and read."""
        changes = list(map(self._in_group, groups))
        if any(each.certain or each.additions or each.docstrings for each in changes):
            return True
        variables = [name for each in changes for name in each.variables]
        return bool(variables) and any(map(self._sights.of_all(groups).could_ask_for, variables))

    def _is_plainly_unchanged(self, pair: tuple[Input, str]) -> bool:
        return pair[0].kind not in OF_THE_ENVIRONMENT and self._digests.is_as(*pair)

    def _compare(self, group: Group) -> _Changes:
        changes = _Changes(None, [], [], [])
        certain = []
        self._unchanged.update(filter(self._is_plainly_unchanged, group - self._unchanged))
        for what, then in group - self._unchanged:
            if self._digests.ignored.covers(what):
                continue
            if what.kind in OF_THE_ENVIRONMENT:
                names = self._digests.variables.changed(what, then)
                names = [name for name in names if not self._digests.ignored.covers_variable(name)]
                if what == Input(Kind.VARIABLES, ""):
                    changes.variables.extend(names)
                elif names:
                    certain.append((what, _other(f"${names[0]} changed")))
            elif not self._add_if_slight(what, then, changes):
                certain.append((what, self._in_words(what, then)))

        def rank(change: tuple[Input, Reason]) -> tuple[object, ...]:
            what, reason = change
            is_guessed = what.within == BY_THE_KERNEL
            return what.kind is not Kind.RUN, reason.urgency, is_guessed, reason.text

        return changes._replace(certain=min(certain, key=rank)[1] if certain else None)

    def _add_if_slight(self, what: Input, then: str, changes: _Changes) -> bool:
        """A module that this collection has imported is known still to import."""
        if then == UNSETTLED or what.name not in self._names:
            return False
        if what.kind is Kind.DOCSTRINGS:
            changes.docstrings.append(what.name)
            return True
        if what.kind is not Kind.MODULE:
            return False
        added = outlines.additions(then, self._digests.now(what))
        changes.additions.extend((what.name, each) for each in added or ())
        return added is not None

    def _in_words(self, what: Input, then: str) -> Reason:
        kind, name, within = what
        if kind in (Kind.UNSEEN, Kind.PROGRAM):
            return _other(f"{ALWAYS} {name if kind is Kind.UNSEEN else f'it runs {name}'}")
        if then == UNSETTLED:
            return _other(f"{ALWAYS} {name} changed while the run was under way")
        now = self._digests.now(what)
        if kind in (Kind.PATH, Kind.COMMAND):
            how = "has appeared" if then == MISSING else "changed"
            return _other(f"{name} {'is gone' if now == MISSING else how}")
        if kind in (Kind.FILE, Kind.FOLDER):
            subject = name if kind is Kind.FILE else f"the listing of {name}"
            reader = f", which {within} reads" if within else ""
            return Reason(Urgency.REACHED, f"{subject} changed{reader}")
        if kind is Kind.FUNCTION:
            return Reason(Urgency.REACHED, f"{within} in {name} changed")
        if kind is Kind.RUN and (differing := tables.differing(then, now)):
            return _other(f"{name} changed: {some_of(differing)}")
        subjects = {
            Kind.MODULE: f"the top level of {name}",
            Kind.IMPORTS: f"the imports of {name}",
            Kind.DOCSTRINGS: f"a docstring in {name}",
            Kind.SIGNATURE: f"the signature of {within} in {name}",
            Kind.INSTALLED: f"the installed {name}",
        }
        return _other(f"{subjects.get(kind, name)} changed")

    def _loads_nothing_new(self, written: str, file: str, then: Suite) -> bool:
        """Say whether an import runs no module that had not run, but for ones that only define."""
        assert self._suite is not None
        pending = [(written, file)]
        seen = {file}
        for name, importer in pending:
            parts = absolute_name(name, self._names[importer], importer)
            if parts[0] in sys.stdlib_module_names:
                continue
            if parts[0] not in then.modules and not self._suite.modules.get(parts[0]):
                return False
            for depth in range(1, len(parts) + 1):
                dotted = ".".join(parts[:depth])
                new = self._suite.modules.get(dotted)
                if new and dotted not in then.modules and new not in seen:
                    seen.add(new)
                    outline = self._digests.files.outline(new) if new.endswith(".py") else None
                    if outline is None or not outlines.only_defines(outline):
                        return False
                    pending += [(each, new) for each in outline.imports]
        return True

    def _could_see(self, file: str, name: str, whole: Sight, in_test: Sight) -> bool:
        if whole.has(name) or whole.lists(file):
            return True
        # It may get a name from anywhere. But it passed, so it found each unless it forgives.
        if in_test.has(words.LOOKS_UP) and in_test.has(words.FORGIVES):
            return True
        return whole.has(words.LOOKS_UP) and whole.could_spell(name)

    def _between_suites(self, then: Suite) -> _SuiteChanges:
        assert self._suite is not None
        now = self._suite.modules
        return _SuiteChanges(
            was_smaller=_was_smaller(then, self._suite),
            gained=sorted(self._suite.left - then.left),
            lost=sorted(then.left - self._suite.left),
            displaced={
                name: file for name, file in then.modules.items() if now.get(name, file) != file
            },
            lost_submodules=sorted(then.submodules - self._suite.submodules),
            lost_folders=sorted(then.folders - self._suite.folders),
        )

    def _by_other_imports(self, since: _SuiteChanges, whole: Sight) -> Iterator[str]:
        """Yield how the imports of other files now bear on a test, whose own may be the same."""
        for slot in whole.among(since.gained):
            yield f"the import of {slot.through} changes {in_words(slot)}"
        for slot in since.lost:
            # The stored inputs have that import even if only another file asked for it.
            if whole.sees(slot._replace(through=""), or_writes=True):
                yield f"no import of {slot.through} changes {in_words(slot)} any more"
        for name, file in since.displaced.items():
            if not file or whole.imports(file):
                yield f"the module {name} now comes from another file"
        for name in since.lost_submodules:
            if all(map(whole.has, name.split("."))):
                yield f"no file imports {name} any more"
        if since.lost_folders:
            late = whole.modules().difference(self._names)
            for folder in since.lost_folders:
                if any(_covers(folder, file) for file in late):
                    yield f"{folder} has left the import path"

    def _seen(self, groups: tuple[Group, ...], then: Suite) -> Iterator[Reason]:
        changes = list(map(self._in_group, groups))
        yield from sorted(filter(None, (each.certain for each in changes)))
        since = self._since(then)
        if not (any(since) or any(any(each) for each in changes)):
            return
        whole = self._sights.of_all(groups)
        in_test = self._sights.of_test(groups)
        for each in changes:
            for file, (kind, name, detail) in each.additions:
                if kind == "test":  # Another may call it, as `super().test_it()` does.
                    if whole.has(name):
                        yield _other(f"{detail}.{name} is new in {file}")
                    continue
                is_new_code = kind == "import" and not self._is_loaded(detail, file, then)
                if is_new_code or self._could_see(file, name, whole, in_test):
                    yield _other(f"{name} {_ADDITIONS[kind]} in {file}")
            if each.docstrings and whole.has(words.READS_DOCSTRINGS):
                yield _other(f"a docstring in {min(each.docstrings)} changed")
            yield from (_other(f"${n} changed") for n in each.variables if whole.could_ask_for(n))
        yield from map(_other, self._by_other_imports(since, whole))

    def _reaching(self, groups: tuple[Group, ...], then: Suite) -> Reason | None:
        return next(self._seen(groups, then), None)

    def reaching(self, footprint: Footprint, then: Suite) -> Reason | None:
        """Return a change that reaches a test, or an earlier one whose results it used."""
        if self._since(then).was_smaller:
            return _other("it passed only in a run that imported fewer files")
        found = self._of_footprints
        pending = [footprint]
        while footprint not in found:  # With no recursion, since a chain may be as long as a suite.
            each = pending[-1]
            own = self._in_groups(each.groups, then) if each.groups else None
            if own is None and (unknown := [e for e in each.earlier if e not in found]):
                pending += unknown
            else:
                found[pending.pop()] = own or next(filter(None, map(found.get, each.earlier)), None)
        return found[footprint]
