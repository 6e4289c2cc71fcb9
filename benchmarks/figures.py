"""Take the figures of docs/figures.md, and write its tables and the README's summary.

Each step's result is saved in benchmarks/results as the step ends, so a run that was stopped goes
on where it left off. A step is taken again once src/ or its own benchmark has changed. Keep the
machine quiet meanwhile, and commit the results together with the pages.
"""

import argparse
import contextlib
import datetime
import hashlib
import importlib
import importlib.util
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import figure_tables
import harness
import psutil

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("docs/figures.md", "README.md")
# A step that takes this many times its usual minutes has hung.
PATIENCE = 6


@dataclass(frozen=True)
class Step:
    """A call of `measure` in a module of benchmarks/steps."""

    name: str
    module: str
    minutes: float
    """How long it usually takes on two cores."""
    smallest: dict = field(default_factory=dict)
    """The sizes for a trial."""
    arguments: dict = field(default_factory=dict)
    reads: Sequence[str] = ()
    """The other files of benchmarks/ that its figures depend on."""
    peers: Sequence[str] = ()
    """The installed packages whose versions go with its figures."""

    @property
    def inputs(self) -> list[str]:
        files = [f"steps/{self.module}.py", "harness.py", *self.reads]
        return ["src", *(f"benchmarks/{file}" for file in files)]


_SUITES = ("suites.py", "suites.json")
_XDIST = ("pytest-xdist",)
_ONE_SUITE = {"rounds": 1, "names": ["roma"]}


def _changed(suite: str, minutes: float) -> Step:
    return Step(
        f"changed-{suite}",
        "changed",
        minutes,
        smallest={"rounds": 1, "edits": 2},
        arguments={"name": suite},
        reads=(*_SUITES, "more_suites.json", "breakages.py"),
        peers=_XDIST,
    )


def _comparing(load: str, minutes: float) -> Step:
    return Step(
        f"comparing-{load}",
        "comparing",
        minutes,
        smallest={"thread_counts": [1], "operators": 1},
        arguments={"load": load},
        peers=("pytest-benchmark",),
    )


# Those that the README quotes come first.
STEPS = (
    Step("suites", "whole_suites", 6, _ONE_SUITE, reads=_SUITES, peers=_XDIST),
    Step("crash", "crash", 2, {"rounds": 1, "peers": 2}, peers=_XDIST),
    Step("one-test", "one_test", 1.5, {"rounds": 1}, reads=("suites.py",)),
    Step("checks", "checks", 4.5, _ONE_SUITE, reads=_SUITES),
    _comparing("quiet", 4),
    _changed("einops", 4.5),
    _changed("pytorch_optimizer", 6),
    _changed("torchkbnufft", 3),
    _comparing("busy", 5.5),
    Step("trivial-tests", "trivial_tests", 1.5, {"rounds": 1, "files": 2}, peers=_XDIST),
    Step("traces", "traces", 1, {"rounds": 1}),
    Step("ranks", "ranks", 1.5, {"rounds": 1, "peers": 1}),
    Step("workers", "workers", 0.5, {"rounds": 1}, peers=("execnet",)),
)


class NoFigureError(Exception):
    """Says why a step may not be taken, or why its result may not be kept."""


@dataclass(frozen=True)
class Checkout:
    """The repository that is measured, and the folder that has its results and pages."""

    root: Path
    trial_folder: Path | None = None

    @property
    def output(self) -> Path:
        return self.trial_folder or self.root

    def git(self, *words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=self.root, text=True).rstrip()

    def digest(self, step: Step) -> str:
        """Identify the committed content of the step's inputs, whichever commit holds it."""
        listing = self.git("ls-tree", "HEAD", "--", *step.inputs)
        return hashlib.sha256(listing.encode()).hexdigest()

    def uncommitted(self, step: Step) -> str:
        return self.git("status", "--porcelain", "--untracked-files=all", "--", *step.inputs)

    def require_committed(self, step: Step) -> None:
        """Refuse a figure that would bear a commit which is not the code measured."""
        changes = self.uncommitted(step)
        if changes and not self.trial_folder:
            raise NoFigureError(f"what it measures has changes that are not committed:\n{changes}")

    def result_file(self, step: Step) -> Path:
        return self.output / "benchmarks" / "results" / f"{step.name}.json"

    def results(self, steps: Sequence[Step]) -> dict[str, dict]:
        files = {step.name: self.result_file(step) for step in steps}
        return {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}

    def state(self, step: Step) -> str:
        saved = self.results([step]).get(step.name)
        if saved is None:
            return "not measured"
        if saved["inputs"] != self.digest(step) or self.uncommitted(step):
            return "stale"
        return "current"


def _replace(file: Path, text: str) -> None:
    """Write the file in one step, so that a stopped run leaves no half of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_suffix(".unfinished")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(file)


def measure_here(module: str, arguments: str, file: str) -> None:
    """Be a step's process: call its `measure`, and write what that returns to the file."""
    # Unwind when told to end, so that the step stops its servers and removes its folders.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The step was stopped."))
    figures = importlib.import_module(f"steps.{module}").measure(**json.loads(arguments))
    Path(file).write_text(json.dumps(figures, allow_nan=False))


def _end(process: psutil.Popen) -> None:
    """End a step's process, and whatever it had started."""
    family = [process, *process.children(recursive=True)]
    process.terminate()
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(10)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def _measure(checkout: Checkout, step: Step) -> dict:
    """Run the step in a process of its own, so that it can neither end nor disturb the others."""
    arguments = step.arguments
    if checkout.trial_folder:
        arguments = arguments | step.smallest
    folders = [str(checkout.root / "benchmarks"), str(Path(__file__).parent)]
    source = f"import sys; sys.path[:0] = {folders}\n"
    source += "import figures; figures.measure_here(*sys.argv[1:])"
    limit_minutes = step.minutes * PATIENCE
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "figures.json")
        command = [sys.executable, "-c", source, step.module, json.dumps(arguments), str(file)]
        process = psutil.Popen(command, cwd=folder, stdin=subprocess.DEVNULL)
        try:
            status = process.wait(limit_minutes * 60)
        except psutil.TimeoutExpired:
            raise NoFigureError(f"it had not ended after {limit_minutes:g} minutes") from None
        finally:
            if process.is_running():
                _end(process)
        if status != 0 or not file.exists():
            raise NoFigureError(f"its benchmark gave no figures, and exited with {status}")
        return json.loads(file.read_text())


def _take(checkout: Checkout, step: Step) -> None:
    checkout.require_committed(step)
    result = {
        "commit": checkout.git("rev-parse", "HEAD"),
        "inputs": checkout.digest(step),
        "date": datetime.date.today().isoformat(),
        "machine": harness.machine(),
        "versions": harness.versions(*step.peers),
    }
    result["figures"] = _measure(checkout, step)
    checkout.require_committed(step)
    if checkout.digest(step) != result["inputs"] and not checkout.trial_folder:
        raise NoFigureError("what it measures was changed while it ran")
    _replace(checkout.result_file(step), json.dumps(result, indent=1) + "\n")


def write_pages(checkout: Checkout, steps: Sequence[Step]) -> None:
    results = checkout.results(steps)
    for name in PAGES:
        page = checkout.output / name
        text = page.read_text(encoding="utf-8")
        filled = figure_tables.fill(text, results)
        if filled != text:
            _replace(page, filled)


def take_all(checkout: Checkout, steps: Sequence[Step], *, again: bool) -> list[str]:
    """Take each step that is not current, and return the names of those that failed."""
    failed = []
    for step in steps:
        if checkout.state(step) == "current" and not again:
            print(f"{step.name}: current", flush=True)
            continue
        print(f"{step.name}: measuring, for about {step.minutes:g} min", flush=True)
        start = time.monotonic()
        try:
            _take(checkout, step)
        except NoFigureError as error:
            print(f"{step.name}: FAILED, because {error}", flush=True)
            failed.append(step.name)
        else:
            print(f"{step.name}: saved after {(time.monotonic() - start) / 60:.1f} min", flush=True)
    return failed


def _parser(steps: Sequence[Step]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/figures", description=__doc__)
    names = ", ".join(step.name for step in steps)
    parser.add_argument("names", nargs="*", metavar="STEP", help=f"only these of: {names}")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--list",
        action="store_true",
        help="say which steps are current, and exit with 1 if any is not",
    )
    action.add_argument(
        "--write", action="store_true", help="only write the pages, from the saved results"
    )
    action.add_argument("--again", action="store_true", help="take current steps too")
    parser.add_argument(
        "--trial",
        type=Path,
        metavar="FOLDER",
        help="try the steps at their smallest, on code that need not be committed, "
        "and write the results and pages below FOLDER",
    )
    return parser


def _start_trial(root: Path, folder: Path) -> Checkout:
    for name in PAGES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / name, folder / name)
    return Checkout(root, trial_folder=folder)


def main(arguments: Sequence[str], root: Path = ROOT, steps: Sequence[Step] = STEPS) -> int:
    parser = _parser(steps)
    options = parser.parse_args(arguments)
    by_name = {step.name: step for step in steps}
    for name in options.names:
        if name not in by_name:
            parser.error(f"there is no step {name}; the steps are {', '.join(by_name)}")
    chosen = [by_name[name] for name in options.names or by_name]
    checkout = Checkout(root)
    if options.trial:
        if options.trial.resolve() == root.resolve():
            parser.error("a trial must not write over the repository's own figures")
        checkout = _start_trial(root, options.trial)

    if options.list:
        states = [checkout.state(step) for step in chosen]
        for step, state in zip(chosen, states, strict=True):
            print(f"{step.name:26} {step.minutes:4g} min  {state}")
        return int(set(states) != {"current"})
    if options.write:
        write_pages(checkout, steps)
        return 0

    try:
        for step in chosen:
            checkout.require_committed(step)
    except NoFigureError as error:
        print(f"Nothing was measured. {step.name} is refused, because {error}")
        return 2
    try:
        failed = take_all(checkout, chosen, again=options.again)
    finally:
        write_pages(checkout, steps)
    if failed:
        print(f"These steps failed, and saved nothing: {', '.join(failed)}")
    return int(bool(failed))


def _require_this_checkout() -> None:
    """Refuse to put this checkout's commit on the figures of a torchrig from elsewhere."""
    found = importlib.util.find_spec("torchrig")
    if found is None or not Path(found.origin).resolve().is_relative_to(ROOT / "src"):
        sys.exit("This Python does not import torchrig from this checkout. Run scripts/figures.")


if __name__ == "__main__":
    _require_this_checkout()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit("Stopped. The steps that had ended are saved, and the same command goes on.")
