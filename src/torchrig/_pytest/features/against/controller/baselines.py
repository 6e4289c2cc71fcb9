"""Starting pytest on another commit, or in another environment."""

import contextlib
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest

from torchrig._baseline import history, overlay, versions
from torchrig._baseline.building.command import Builder
from torchrig._baseline.checkout import Checkout
from torchrig._baseline.checkouts import Checkouts
from torchrig._baseline.imports import CodePaths
from torchrig._baseline.loaded import loaded
from torchrig._baseline.sources import text_of
from torchrig._baseline.versions import RefusedError, Version
from torchrig._process.fork.fork_server import Site
from torchrig._process.fork.starter import Starter
from torchrig._pytest import registry
from torchrig._pytest.compat import covering
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.controller.machines import Local
from torchrig._pytest.controller.repeating.arguments import options_of
from torchrig._pytest.controller.settings import new_record
from torchrig._pytest.controller.workers import Baseline
from torchrig._pytest.features.against import AGAINST, AGAINST_PYTHON, BISECT
from torchrig._pytest.settings import Settings


def _deciding_settings(configuration: str) -> set[str]:
    """Return the parts of a configuration file's text that every version must agree on."""
    options = [each for each in registry.all_options() if each.on_baselines == "must agree"]
    names = "|".join(option.name.replace("-", ".") for option in options)
    return set(re.findall(rf"rig[_-](?:{names})\b[ =\"']*[\w.*]*", configuration))


class Baselines:
    """It refuses a bad ref or environment as it is made, before any test has run."""

    def __init__(
        self, config: pytest.Config, settings: Settings, todays: Local, builder: Builder | None
    ) -> None:
        self._config = config
        self._todays = todays
        self._root = config.rootpath.resolve()
        self._here = config.invocation_params.dir.resolve()
        self._held = contextlib.ExitStack()
        config.add_cleanup(self._held.close)
        self._serials = itertools.count()
        self.label = settings[AGAINST] or str(settings[AGAINST_PYTHON])
        self.checkouts: Checkouts | None = None
        ref = settings[AGAINST]
        if ref is None:
            self._python = self._other_environment()
            return
        self.tree, self.commit = versions.find_ref(ref, self._here)
        self.parents = history.since(self.tree, self.commit) if settings[BISECT] else {}
        if not self._root.is_relative_to(self.tree):
            raise RefusedError(
                f"--against: pytest's root folder {self._root} is outside the repository; "
                f"add --rootdir={self.tree}"
            )
        self.checkouts = self._held.enter_context(contextlib.closing(Checkouts(self.tree, builder)))

    def _other_environment(self) -> Version:
        scratch = tempfile.TemporaryDirectory(prefix="torchrig-", ignore_cleanup_errors=True)
        folder = Path(self._held.enter_context(scratch)).resolve()
        version = versions.against_python(self.label, Version(os.environ), folder)
        if os.path.samefile(os.path.dirname(str(version.python)), os.path.dirname(sys.executable)):
            raise RefusedError(
                f"--against-python: {self.label} is this very environment, "
                "and so has today's code; name another"
            )
        return version

    @cached_property
    def _no_terminal(self) -> tuple[int, ...]:
        """What a baseline's conftests print would pass for today's."""
        descriptors = tuple(os.open(os.devnull, os.O_RDWR) for _ in range(3))
        for descriptor in descriptors:
            self._held.callback(os.close, descriptor)
        return descriptors

    def _basetemp(self) -> Path | None:
        """Suites share files through the parent of each worker's, so each version has its own."""
        todays = self._todays.basetemp
        if todays is None:
            return None
        folder = todays / f"b{next(self._serials)}"
        folder.mkdir(mode=0o700)
        return folder

    def _options(self, checkout: Checkout | None) -> list[str]:
        config = self._config
        words = options_of(self._todays.launcher.launch.args, config.option.file_or_dir)
        if covering.engine(config):
            words.append("--no-cov")
        words.append(f"--rootdir={self._root}")
        if checkout is None:
            return ["-pno:torchrig", "-ptorchrig._pytest.plugin", "--rig", *words]
        checkout.mover.folder(self._root)
        if config.inipath is not None and not config.inipath.resolve().is_relative_to(self.tree):
            words.append(f"-c{config.inipath}")
        return ["-ptorchrig", "--rig", *map(checkout.mover.text, words)]

    def _paths(self, checkout: Checkout | None) -> list[str]:
        """Name what today's run was given, less what the baseline lacks."""
        given = dict.fromkeys(word.partition("::")[0] for word in self._config.option.file_or_dir)
        if checkout is None:
            return list(given)
        here = checkout.mover.folder(self._here)
        moved = {word: checkout.mover.text(word) for word in given}
        is_a_module = {word: not (self._here / word).exists() for word in given}  # With --pyargs.
        return [moved[word] for word in given if is_a_module[word] or (here / moved[word]).exists()]

    def _site(self, checkout: Checkout | None) -> tuple[Site, CodePaths]:
        todays = self._todays.launcher.site
        site = replace(todays, terminal=self._no_terminal)
        if checkout is None:
            version = self._python
            env = {**todays.env, "PATH": version.env["PATH"], **version.code.caches}
            return replace(site, env=env, path=version.path, python=version.python), version.code
        code = checkout.code(todays.env)
        path = code.search_path(todays.path or sys.path, is_moved=True)
        cwd = checkout.mover.folder(self._here)
        site = replace(site, env=code.environment(todays.env), cwd=cwd, path=path)
        return site, replace(code, variables={})

    def has_file(self, checkout: Checkout, file: str) -> bool:
        return (checkout.mover.folder(self._root) / file).exists()

    def _variables_from_hooks(self, checkout: Checkout | None) -> dict[str, str]:
        """The controller has today's conftests, and what they have prepared may be at fault."""
        added = self._todays.added_env
        if checkout is None:
            return added
        why = checkout.limits.breach(loaded().files)
        if not why:
            return added | checkout.variables(added)
        if not self._todays.nodes.has_spare_ids:
            raise RefusedError(f"today's pytest_configure_node prepares its workers, and {why}")
        return {}

    def refuse_other_settings(self, checkout: Checkout) -> None:
        """Every version runs under this run's, so the ref's own must not be others."""
        today = self._config.inipath
        if today is not None and today.resolve().is_relative_to(self.tree):
            own = checkout.copy / today.resolve().relative_to(self.tree)
            differing = _deciding_settings(text_of(today)) ^ _deciding_settings(text_of(own))
            if differing:
                raise RefusedError(f"the two configurations differ in {min(differing)}")

    def whole(self, checkout: Checkout | None, settings: Settings) -> Local:
        """Start a collector of its own for this commit or, with None, the other environment."""
        added = self._variables_from_hooks(checkout)
        site, code = self._site(checkout)
        args = [*self._options(checkout), *self._paths(checkout)]
        todays = self._todays.launcher
        machines = Local(Launcher(args, todays.launch.plugins, todays.seed, site=site, code=code))
        plain = registry.for_a_baseline(settings)
        machines.prepare(plain, new_record(self._config, vars(plain)))
        machines.configure_with(self._todays.nodes.for_another_run(), added, self._basetemp())
        self._held.callback(machines.of(0).close)
        return machines

    def by_file(self, checkout: Checkout, files: Iterable[str], *, is_spawned: bool) -> int:
        """Let today's workers import single files of a commit, and return its number among them.

        Unless they are spawned, they are forks of a process that imported torch for today's suite.
        """
        todays = self._todays.launcher
        root = checkout.mover.folder(self._root)
        paths = [str(root / file) for file in dict.fromkeys(files) if (root / file).exists()]
        launch = todays.launch._replace(
            args=[*self._options(checkout), *paths],
            broken={},
            watched=False,
            cwd=str(checkout.mover.folder(self._here)),
            code=checkout.code(todays.site.env),
        )
        starter = Starter(self._site(checkout)[0], {}) if is_spawned else None
        known = self._todays.of(0).baselines
        known.append(Baseline(launch, self._basetemp(), starter))
        return len(known) - 1

    def lay_todays_tests_over(self, checkout: Checkout) -> None:
        assert self.checkouts is not None
        files = [self._root / file for file in self._todays.of(0).collected.files]
        if self._config.inipath:
            files.append(self._config.inipath.resolve())
        names = (f.relative_to(self.tree).as_posix() for f in files if f.is_relative_to(self.tree))
        tests = overlay.tests_in(self.checkouts.tree, filter(overlay.is_a_test_file, names))
        overlay.lay_over(checkout, self.tree, tests)
