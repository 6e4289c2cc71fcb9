"""A run's versions of one repository: the working tree's caches, and other commits on request."""

import os
import sys
from functools import cached_property
from pathlib import Path

from torchrig._baseline import cache, history, sources
from torchrig._baseline.building.command import Builder
from torchrig._baseline.building.in_place import LastBuild, bring_up_to_date
from torchrig._baseline.building.kept import KeptBuilds, refuse_installers
from torchrig._baseline.cache import Cache
from torchrig._baseline.checkout import Checkout
from torchrig._baseline.strays import Strays
from torchrig._baseline.working_tree import WorkingTree
from torchrig._process.git import git

_SECONDS_OF_DOUBT = 7 * 24 * 3600
"""Uncommitted work may be this much older than the commit that it now stands on."""


def _is_a_version_file(name: str) -> bool:
    return os.path.basename(name) in ("version.py", "_version.py")


class Checkouts:
    """It builds the working tree first, if there is need. Make it before anything is compiled."""

    def __init__(self, root: Path, builder: Builder | None) -> None:
        if builder is not None:
            refuse_installers(builder.command)
        self._cache = kept_in = Cache()
        self._made: list[Checkout] = []
        self._last = LastBuild()
        self.has_built = False
        if builder is not None:
            self._last, self.has_built = bring_up_to_date(root, builder, kept_in)
        self.tree = WorkingTree(root, kept_in.root)
        self.tree.drop_outdated_bytecode()
        self._command = builder.command if builder else ""
        self._builds = builder and KeptBuilds(self.tree, builder, kept_in)
        self._same_contents: dict[tuple[str, str], bool] = {}
        self._import_path = [Path(each).resolve() for each in (*sys.path, os.getcwd())]
        self._todays_key = cache.key_of(sys.prefix, self.tree.digest())
        self._todays = kept_in.hold(f"today-{self._todays_key}").path

    @property
    def todays_caches(self) -> dict[str, str]:
        """The user's own may hold a graph from before the change, and so hide it."""
        return cache.compiler_variables(self._todays)

    @property
    def folders(self) -> list[Path]:
        """Those that have held some version's compiled kernels."""
        return [self._todays, *(each.folder for each in self._made)]

    @property
    def code_folders(self) -> list[Path]:
        """Those that have held another commit's code."""
        return [folder for each in self._made for folder in (each.copy, each.links)]

    def close(self) -> None:
        for checkout in self._made:
            checkout.close()
        self._cache.close()

    def of(self, commit: str, label: str, *, is_mixed: bool = False) -> Checkout:
        """Raise BuildError if it cannot be built. One that `is_mixed` will run today's tests."""
        content = git(self.tree.root, "rev-parse", f"{commit}^{{tree}}")
        facts = sys.prefix, str(self.tree.root), self._command, is_mixed and self._todays_key
        entry = self._cache.hold(f"commit-{cache.key_of(content, *facts)}")
        self._made.append(checkout := Checkout(self.tree, commit, label, entry))
        try:
            checkout.write_files(self._same_contents)
            self._give_a_build(checkout)
            checkout.finish(self._import_path)
        except BaseException:
            checkout.close()
            raise
        return checkout

    @cached_property
    def _sources(self) -> sources.Sources:
        modules = (name for name in self.tree.built.values() if name.endswith(".py"))
        generated = [name for name in modules if not _is_a_version_file(name)]
        return sources.Sources(self.tree.root, self.tree.files, self._command, generated)

    def _differing_source(self, checkout: Checkout) -> str | None:
        """Name a file that differs, and that today's build may have read."""
        changed, removed, added = checkout.differences
        modules = {name.partition(".")[0] for name in self.tree.built.values()}
        modules -= {name.removesuffix(".py") for name in self.tree.built.values()}
        suspects = [
            *filter(sources.is_always_a_source, checkout.differences.all),
            *filter(self._sources.could_be_read, (*changed, *removed)),
            *(name for name in changed if name.removesuffix(".py") in modules),  # As by mypyc.
            *self._last.read.intersection((*changed, *removed, *added)),
        ]
        return next(iter(suspects), None)

    def _strays(self, checkout: Checkout) -> Strays | None:
        if not any(map(sources.is_native_source, (*self.tree.files, *checkout.contents))):
            return None
        since = history.first_change(self.tree.root, checkout.commit) - _SECONDS_OF_DOUBT
        return Strays(self.tree, since)

    def _is_metadata(self, name: str, checkout: Checkout) -> bool:
        """Say whether an install has written it, and no change can have reached it."""
        if not _is_a_version_file(name):
            return ".egg-info/" in name
        scripts = (each for each in checkout.differences.changed if each.endswith(".py"))
        texts = (sources.text_of(self.tree.root / each) for each in scripts)
        return not any(os.path.basename(name) in text for text in texts)

    def _give_a_build(self, checkout: Checkout) -> None:
        built = self.tree.built
        metadata = {file: name for file, name in built.items() if self._is_metadata(name, checkout)}
        code = {file: name for file, name in built.items() if file not in metadata}
        source = self._differing_source(checkout)
        if source is None and any(map(_is_a_version_file, code.values())):
            source = "a script that may write it"
        if source is None and (self._builds is None or self._last.knows_all_it_reads):
            checkout.borrow(built | {self.tree.root / name: name for name in self._last.made})
            return
        has_installed = False
        if self._builds is None:
            why = f"since {source} differs; add --build COMMAND"
            checkout.forbid_build(code, why, self._strays(checkout))
            checkout.lend_as_bait(code)
        else:
            why = "and the command of --build made none that could take its place"
            checkout.forbid_build(code, why, self._strays(checkout) if source else None)
            has_installed = self._build(checkout, self._builds)
        checkout.borrow(metadata)
        self._check_entry_points(checkout, has_installed=has_installed)

    def _check_entry_points(self, checkout: Checkout, *, has_installed: bool) -> None:
        """An install holds today's, and pytest reads those of every install as it starts."""
        tree = self.tree
        recipes = [
            name
            for name in checkout.differences.all
            if os.path.basename(name) in ("setup.py", "setup.cfg", "pyproject.toml")
            if sources.entry_points_in(tree.root / name)
            != sources.entry_points_in(checkout.copy / name)
        ]
        if not recipes:
            return
        installs = Strays(tree, since=0).distributions
        if has_installed:
            files = (Path(str(file.locate())) for each in installs for file in each.files or ())
            checkout.limits.files |= {file.resolve() for file in files if file.parent.name == "bin"}
        elif installs or any(".egg-info/" in name for name in tree.built.values()):
            checkout.limits.shortfall = (
                f"it would have today's entry points, which differ in {recipes[0]}; "
                "give --build a command that installs the project with pip"
            )

    def _build(self, checkout: Checkout, builds: KeptBuilds) -> bool:
        """Return whether the build has installed the project."""
        facts = checkout.commit, checkout.label, checkout.contents, set(checkout.limits.files)
        manifest, installed = builds.put_into(checkout.copy, *facts)
        checkout.use_own_build(manifest.made, installed)
        # It began with nothing built, and so has shown what today's build would read and make.
        last = self._last
        last.read |= manifest.read.keys()
        if not last.knows_all_it_reads:
            made = [name for name in manifest.made if name not in self.tree.tracked]
            last.made |= dict.fromkeys(made, 0)
            last.knows_all_it_reads = True
        return any(path.suffix == ".dist-info" for path in installed)
