"""Making other commits, or another environment, ready to run today's tests."""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest

from torchrig._baseline import history, overlay, versions
from torchrig._baseline.imports import CodePaths
from torchrig._baseline.versions import RefusedError, Version
from torchrig._process.fork.starter import Starter
from torchrig._process.git import GitError
from torchrig._pytest.compat import covering
from torchrig._pytest.controller.repeating.arguments import options_of
from torchrig._pytest.controller.workers import Baseline, Workers
from torchrig._pytest.options import Settings
from torchrig._schedule.events import Test


class Baselines:
    """It refuses a bad ref or environment as it is made, before any test has run."""

    workers: Workers

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._root = config, config.rootpath.resolve()
        scratch = tempfile.TemporaryDirectory(prefix="torchrig-", ignore_cleanup_errors=True)
        config.add_cleanup(scratch.cleanup)
        self._scratch = Path(scratch.name).resolve()
        self.label, self._python = settings.against or str(settings.against_python), None
        try:
            if settings.against is None:
                self._python = self._other_environment()
            else:
                self.tree, self.commit = versions.find_ref(
                    settings.against, config.invocation_params.dir
                )
                self.parents = history.since(self.tree, self.commit) if settings.bisect else {}
        except (GitError, RefusedError) as error:
            raise pytest.UsageError(
                f"{'--against: ' * isinstance(error, GitError)}{error}"
            ) from None
        if settings.against is not None and not self._root.is_relative_to(self.tree):
            raise pytest.UsageError(
                f"--against: pytest's root folder {self._root} is outside the repository; "
                f"add --rootdir={self.tree}"
            )

    def _other_environment(self) -> Version:
        version = versions.against_python(self.label, Version(os.environ), self._scratch)
        if os.path.samefile(os.path.dirname(str(version.python)), os.path.dirname(sys.executable)):
            raise RefusedError(
                f"--against-python: {self.label} is this very environment, "
                "and so has today's code; name another"
            )
        return version

    @cached_property
    def _tests(self) -> set[Path]:
        files = [self._root / file for file in self.workers.collected.files]
        configuration = [self._config.inipath.resolve()] if self._config.inipath else []
        return overlay.tests_in(self.tree, [*files, *configuration])

    def _add(self, code: CodePaths, tests: Sequence[Test], starter: Starter | None = None) -> int:
        config, launch = self._config, self.workers.launch
        plugin = (
            ["-ptorchrig"] if starter is None else ["-pno:torchrig", "-ptorchrig._pytest.plugin"]
        )
        words = [*plugin, "--rig", *options_of(launch.args, config.option.file_or_dir)]
        words += ["--no-cov"] * bool(covering.engine(config))
        files = dict.fromkeys(str(self._root / test.address.file) for test in tests)
        args = [overlay.moved(word, code) for word in (*words, f"--rootdir={self._root}", *files)]
        cwd = overlay.moved(str(config.invocation_params.dir.resolve()), code)
        self.workers.baselines.append(
            Baseline(
                launch._replace(args=args, broken={}, watched=False, cwd=cwd, code=code), starter
            )
        )
        return len(self.workers.baselines) - 1

    def other_python(self, tests: Sequence[Test]) -> int | None:
        if (version := self._python) is None:
            return None
        ours = self.workers.starter.site
        env = {**ours.env, "PATH": version.env["PATH"]}
        return self._add(
            version.code,
            tests,
            Starter(replace(ours, env=env, path=version.path, python=version.python), {}),
        )

    def export(self, commit: str) -> Path:
        (copy := Path(tempfile.mkdtemp(dir=self._scratch), self.tree.name or "code")).mkdir()
        versions.export(self.tree, commit, copy, copy.with_name(f"{copy.name}.index"))
        return copy

    def as_it_is(self, copy: Path, tests: Sequence[Test]) -> int:
        code = CodePaths(
            str(self.tree), str(copy), extensions=str(copy.with_name(f"{copy.name}.extensions"))
        )
        return self._add(code, tests)

    def has_other_tests(self, copy: Path) -> bool:
        return bool(overlay.differ(self._tests, self.tree, copy))

    def holds(self, copy: Path, test: Test) -> bool:
        return (copy / self._root.relative_to(self.tree) / test.address.file).is_file()

    def with_todays_tests(self, copy: Path, tests: Sequence[Test]) -> int:
        overlay.lay_over(self._tests, self.tree, copy)
        return self.as_it_is(copy, tests)

    def remove(self, copy: Path) -> None:
        shutil.rmtree(copy.parent, ignore_errors=True)
