"""A seeded series of changes round a warm server, with a cold run as the oracle after each."""

import random
import shutil

from warm_projects import why_cold

PACKAGES = ("alpha", "beta", "gamma", "delta")
VARIABLES = ("MODE_A", "MODE_B", "PREFIXED_C")
HABITS = (
    "SEEN.append(os.getenv('{variable}'))",
    "SEEN.append(sorted(v for k, v in os.environ.items() if k.startswith('PREFIXED_')))",
    "SEEN.append(os.path.exists('data.txt') and open('data.txt').read())",
    "SEEN.append(os.path.basename(os.getcwd()))",
    "SEEN.append(importlib.util.find_spec('{other}') is not None)",
    "try: import {other}; SEEN.append(getattr({other}, 'VERSION', None))\n"
    "except ImportError: SEEN.append('absent')",
    "SEEN.append([d.version for d in importlib.metadata.distributions(name='{other}')])",
    "os.environ.setdefault('{variable}', 'set by an import')",
    "warnings.warn('version ' + str(VERSION))",
    "warnings.filterwarnings('ignore', message='from a test')",
)
TESTS = """
import warnings
try:
    import {early}
except ImportError:
    pass

def test_what_was_imported():
    note("began")
    note([name for name in {packages} if name in sys.modules])

@pytest.mark.parametrize("name", {late})
def test_a_package(name):
    package = pytest.importorskip(name)
    note([name, package.VERSION, package.SEEN, list(map(os.getenv, {variables}))])
    warnings.warn("from a test")
    assert package.VERSION % 3
"""


class Series:
    """Each method whose name starts with `change_` makes one kind of change."""

    def __init__(self, warm, seed):
        self.warm = warm
        self.project = warm.project
        self.draw = random.Random(seed)
        self.folder = self.project.path
        (self.folder / "inner").mkdir()
        for name in PACKAGES:
            self._install(name)
        self.change_the_tests()

    def _source(self):
        lines = ["import importlib.metadata, importlib.util, os, warnings"]
        lines += [f"VERSION = {self._number()}", "SEEN = []"]
        for habit in self.draw.sample(HABITS, 3):
            other = self.draw.choice(PACKAGES)
            lines.append(habit.format(variable=self.draw.choice(VARIABLES), other=other))
        return "\n".join(lines)

    def _number(self):
        return self.draw.randrange(100, 1000)

    def _install(self, name):
        self._remove(name)
        self.warm.install(f"{name}/__init__.py", self._source())
        version = self._number()
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        self.project.write(self.warm.site / f"{name}-{version}.dist-info/METADATA", metadata)

    def _remove(self, name):
        for folder in self.warm.site.glob(f"{name}*"):
            shutil.rmtree(folder)

    def _toggle(self, path, text):
        if path.exists() and self.draw.random() < 0.6:
            path.unlink()
        else:
            self.project.write(path, text)

    def change_what_is_installed(self):
        name = self.draw.choice(PACKAGES)
        self.draw.choice([self._install, self._install, self._remove])(name)

    def change_an_installed_file(self):
        self.warm.install(f"{self.draw.choice(PACKAGES)}/__init__.py", self._source())

    def change_a_shadowing_module(self):
        self._toggle(self.project.path / f"{self.draw.choice(PACKAGES)}.py", self._source())

    def change_a_variable(self):
        name = self.draw.choice(VARIABLES)
        if self.project.env.pop(name, None) is None:
            self.project.env[name] = str(self._number())

    def change_the_conftest(self):
        setting = f"import os; os.environ['{self.draw.choice(VARIABLES)}'] = '{self._number()}'"
        importing = (
            f"import contextlib\nwith contextlib.suppress(ImportError): import {PACKAGES[0]}"
        )
        self._toggle(self.project.path / "conftest.py", self.draw.choice([setting, importing]))

    def change_the_folder(self):
        is_at_the_root = self.folder == self.project.path
        self.folder = self.project.path / "inner" if is_at_the_root else self.project.path

    def change_a_data_file(self):
        self._toggle(self.folder / "data.txt", str(self._number()))

    def change_the_configuration(self):
        self.project.write(f"extra/{PACKAGES[1]}.py", self._source())
        settings = ["", "pythonpath = extra", "filterwarnings = error:version", "addopts = -x"]
        self.project.write("pytest.ini", f"[pytest]\n{self.draw.choice(settings)}")

    def change_the_tests(self):
        early = self.draw.choice(PACKAGES)
        late = self.draw.sample(PACKAGES, 3)
        text = TESTS.format(early=early, late=late, packages=PACKAGES, variables=VARIABLES)
        self.project.tests(text)

    def change(self):
        """Make any one change, and return its name."""
        name = self.draw.choice([name for name in dir(self) if name.startswith("change_")])
        getattr(self, name)()
        return name

    def result(self, *flags):
        """Return all that a user could tell of a run, and whether the server served it."""
        words = "-j1", "-pno:cacheprovider", self.project.path / "test_it.py"
        run = self.project.rig(*flags, *words, cwd=self.folder)
        outcomes = run.record and run.outcomes
        warned = sorted(line.strip() for line in run.output.splitlines() if "Warning: " in line)
        notes = self.project.notes()
        is_warm = why_cold(run) is None
        while not is_warm and notes.count("began") > 1:  # A test's import was stale.
            del notes[: notes.index("began", 1)]
        return (run.status, outcomes, notes, warned), is_warm
