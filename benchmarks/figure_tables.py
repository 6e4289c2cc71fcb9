"""Turn the saved results of the steps into the tables of docs/figures.md and the README's summary.

A page asks for a block of BLOCKS with two lines, and whatever is between them is replaced:

    <!-- figures: NAME -->
    <!-- end of figures -->

Nothing here is an input of any step, so rewording a table makes no figure stale.
"""

import re
import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

NOT_MEASURED = "Not yet measured."
_MARKED = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)
_CHANGED = ("changed-einops", "changed-pytorch_optimizer", "changed-torchkbnufft")
_COMPARING = ("comparing-quiet", "comparing-busy")

Samples = dict[str, list[float]]


def _significant(value: float, digits: int) -> str:
    """Round to so many digits, and keep the zeros among them."""
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:.{max(0, digits - 1 - exponent)}f}"


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{_significant(seconds, 3)} s"
    if seconds >= 1e-3:
        return f"{_significant(seconds * 1e3, 3)} ms"
    return f"{_significant(seconds * 1e6, 3)} µs"


def _times(ratio: float) -> str:
    if ratio < 0.1:
        return _significant(ratio, 2)
    return f"{ratio:.2f}"


def _count(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def _ratio(seconds: Samples, tool: str, peer: str) -> float:
    return statistics.median(seconds[tool]) / statistics.median(seconds[peer])


def _against(seconds: Samples, peer: str, *tools: str) -> list[str]:
    """Return a cell with the peer's time, and one for each tool with its time and its ratio."""
    cells = [_time(statistics.median(seconds[peer]))]
    for tool in tools:
        ratio = _times(_ratio(seconds, tool, peer))
        cells.append(f"{_time(statistics.median(seconds[tool]))} (**{ratio}**)")
    return cells


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _paragraph(text: str) -> str:
    """Wrap the text, but not inside a piece of code."""
    joined = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    wrapped = textwrap.fill(joined, 100, break_on_hyphens=False, break_long_words=False)
    return wrapped.replace("\0", " ")


def _rounds(figures: dict) -> str:
    return f"Each time is the median of {_count(figures['rounds'], 'round')}."


def _mean_ratio(figures: dict, tool: str, peer: str) -> float:
    suites = figures["suites"].values()
    return statistics.geometric_mean(_ratio(suite["seconds"], tool, peer) for suite in suites)


def _suites(figures: dict) -> list[str]:
    tools = ("pytest", "torchrig", "warm")
    rows = [
        [name, f"{suite['tests']:,}", *_against(suite["seconds"], "xdist", *tools)]
        for name, suite in figures["suites"].items()
    ]
    means = [f"**{_times(_mean_ratio(figures, tool, 'xdist'))}**" for tool in tools]
    rows.append(["Geometric mean", "", "", *means])
    headings = ["Suite", "Tests", "`pytest -n2`", "`pytest`", "`torchrig test -j2`"]
    return [_table([*headings, "With `--warm`"], rows), _rounds(figures)]


def _one_test(figures: dict) -> list[str]:
    rows = [
        [name.capitalize(), *_against(seconds, "pytest", "torchrig", "warm", "hot reloading")]
        for name, seconds in figures["seconds"].items()
    ]
    headings = ["One test", "`pytest`", "`torchrig test`", "With `--warm`", "pytest-hot-reloading"]
    return [_table(headings, rows), _rounds(figures)]


def _trivial_tests(figures: dict) -> list[str]:
    row = [f"{figures['tests']:,}", *_against(figures["seconds"], "xdist", "pytest", "torchrig")]
    headings = ["Tests", "`pytest -n2`", "`pytest`", "`torchrig test -j2`"]
    return [_table(headings, [row]), _rounds(figures)]


def _cost_of_one_more(
    figures: dict, what: str, peer: str, commands: list[str], sizes: str
) -> list[str]:
    row = [f"One more {what}", *_against(figures["seconds"], peer, "torchrig")]
    return [_table(["Cost of", *commands], [row]), f"{_rounds(figures)} {sizes}"]


def _crash(figures: dict) -> list[str]:
    sizes = "A round has {torchrig} crashes under torchrig, and {xdist} under xdist."
    commands = ["`pytest -n1`", "`torchrig test -j1`"]
    return _cost_of_one_more(
        figures, "crash", "xdist", commands, sizes.format(**figures["crashes"])
    )


def _checks(figures: dict) -> list[str]:
    rows = []
    unsteady = 0
    for name, suite in figures["suites"].items():
        plain, leaks, sanitize = _against(suite["seconds"], "plain", "leaks", "sanitize")
        changed = {check: len(tests) for check, tests in suite["changed"].items()}
        rows.append([name, plain, leaks, changed["leaks"], sanitize, changed["sanitize"]])
        unsteady += changed["plain"]
    headings = ["Suite", "`torchrig test -j2`", "With `--leaks`", "Outcomes changed"]
    headings += ["With `--sanitize`", "Outcomes changed"]
    note = _rounds(figures)
    if unsteady:
        note += f" {_count(unsteady, 'outcome')} varied between runs with neither flag."
    return [_table(headings, rows), note]


@dataclass(frozen=True)
class _Edit:
    """What one tool did under one edit."""

    failures: int
    missed: int
    share_of_tests: float
    time_over_xdist: float


def _edits(suites: Iterable[dict], tool: str) -> list[_Edit]:
    return [
        _Edit(
            failures=edit["failures"],
            missed=edit[tool]["missed"],
            share_of_tests=edit[tool]["ran"] / suite["tests"],
            time_over_xdist=edit[tool]["seconds"] / statistics.median(suite["seconds"]["xdist"]),
        )
        for suite in suites
        for edit in suite["edits"]
    ]


def _missed(edits: list[_Edit]) -> str:
    missed = sum(edit.missed for edit in edits)
    return f"{missed:,} of {sum(edit.failures for edit in edits):,}"


def _share(edits: list[_Edit]) -> str:
    return f"{statistics.median(edit.share_of_tests for edit in edits):.0%}"


def _changed(by_step: dict[str, dict]) -> list[str]:
    suites = {step.removeprefix("changed-"): figures for step, figures in by_step.items()}
    groups = {name: [suite] for name, suite in suites.items()}
    groups["In all"] = list(suites.values())
    rows = []
    for name, group in groups.items():
        for tool in ("torchrig", "testmon"):
            edits = _edits(group, tool)
            breaking = sum(edit.failures > 0 for edit in edits)
            with_miss = f"{sum(edit.missed > 0 for edit in edits)} of {breaking}"
            time = _times(statistics.median(edit.time_over_xdist for edit in edits))
            rows.append([name, len(edits), tool, _missed(edits), with_miss, _share(edits), time])
    headings = ["Suite", "Edits", "Tool", "Failures missed", "Breaking edits with a miss"]
    headings += ["Median share of tests run", "Median time over `pytest -n2`"]

    unedited = [
        [
            name,
            *_against(suite["seconds"], "xdist", "torchrig", "testmon"),
            _times(_ratio(suite["seconds"], "first run", "without")),
        ]
        for name, suite in suites.items()
    ]
    unedited_headings = ["With no edit", "`pytest -n2`", "`--changed`", "testmon"]
    unedited_headings.append("First run of `--changed`, over a run without it")

    kinds = Counter(edit["kind"] for suite in suites.values() for edit in suite["edits"])
    listed = ", ".join(f"{kind} ({number})" for kind, number in kinds.most_common())
    rounds = _count(min(suite["rounds"] for suite in suites.values()), "round")
    return [
        _table(headings, rows),
        _table(unedited_headings, unedited),
        f"The kinds of edit are {listed}. Each edit is timed once, and the times with no edit are "
        f"medians of {rounds}.",
    ]


def _verdicts(runs: Iterable[dict], *changes: str) -> Counter[str]:
    total = Counter()
    for run in runs:
        for change in changes:
            total.update(run["verdicts"][change])
    return total


def _among(verdicts: Counter[str], *words: str) -> str:
    return f"{sum(verdicts[word] for word in words)} of {verdicts.total()}"


def _comparing(by_step: dict[str, dict]) -> list[str]:
    rows = []
    for step, figures in by_step.items():
        load = step.removeprefix("comparing-").capitalize()
        for threads, tools in figures["threads"].items():
            for tool, run in tools.items():
                unchanged = _verdicts([run], "unchanged")
                slowed = _verdicts([run], "spin", "operator")
                row = [
                    f"{load}, {_count(int(threads), 'thread')}",
                    tool,
                    _among(unchanged, "slower", "faster"),
                    _among(unchanged, "same"),
                    _among(_verdicts([run], "spin"), "slower"),
                    _among(_verdicts([run], "operator"), "slower"),
                    _among(slowed, "same", "faster"),
                    _time(run["seconds"] / (unchanged + slowed).total()),
                ]
                rows.append(row)
    headings = ["Machine", "Tool", "False alarms", "Unchanged, and called the same"]
    headings += ["Spin caught", "Extra call caught", "Slowed, but called the same or faster"]
    return [_table([*headings, "Time for a case"], rows), "Each row is one comparison."]


def _traces(figures: dict) -> list[str]:
    tools = ("profiler", "profiler with stacks", "torchrig")
    rows = [
        [width, *_against(seconds, "untraced", *tools)]
        for width, seconds in figures["seconds"].items()
    ]
    headings = ["Width", "Untraced", "`torch.profiler`", "With its stacks on", "`torchrig.trace`"]
    return [_table(headings, rows), _rounds(figures)]


def _ranks(figures: dict) -> list[str]:
    sizes = "A round adds {torchrig} tests under torchrig, and {spawn} under pytest."
    commands = ["`torch.multiprocessing.spawn`", "`rig(ranks=4)`"]
    return _cost_of_one_more(figures, "test", "spawn", commands, sizes.format(**figures["added"]))


def _workers(figures: dict) -> list[str]:
    rows = [
        ["`Worker.call`", "execnet", *_against(figures["call"], "peer", "torchrig")],
        ["`@isolated`", "A fresh interpreter", *_against(figures["isolated"], "peer", "torchrig")],
    ]
    return [_table(["Call", "Peer", "The peer's time", "torchrig"], rows), _rounds(figures)]


def _headline(by_step: dict[str, dict]) -> list[str]:
    """Give a sentence or two to each step that has a result."""
    sentences = []
    if "suites" in by_step:
        figures = by_step["suites"]
        suites = _count(len(figures["suites"]), "real suite")
        cold = _times(_mean_ratio(figures, "torchrig", "xdist"))
        warm = _times(_mean_ratio(figures, "warm", "xdist"))
        sentences.append(
            f"On {suites}, `torchrig test -j2` gives plain pytest's outcomes in {cold} of the time "
            f"of `pytest -n2`, and with `--warm` in {warm}."
        )
    if "one-test" in by_step:
        seconds = by_step["one-test"]["seconds"]
        warm = _times(_ratio(seconds["with torch"], "warm", "pytest"))
        cold = _times(_ratio(seconds["without torch"], "torchrig", "pytest"))
        sentences.append(
            f"With `--warm`, one torch test takes {warm} of pytest's time. Without it, one test "
            f"that imports no torch takes {cold} times as long as under pytest."
        )
    if "crash" in by_step:
        ratio = _times(_ratio(by_step["crash"]["seconds"], "torchrig", "xdist"))
        sentences.append(f"A crash costs {ratio} of what it costs xdist.")
    if "checks" in by_step:
        suites = by_step["checks"]["suites"].values()
        ratios = [_ratio(suite["seconds"], "leaks", "plain") for suite in suites]
        sentences.append(
            f"With `--leaks`, a suite takes {_times(min(ratios))} to {_times(max(ratios))} times "
            "as long."
        )
    if all(step in by_step for step in _CHANGED):
        edits = _edits([by_step[step] for step in _CHANGED], "torchrig")
        sentences.append(
            f"Over {len(edits)} seeded edits, `--changed` missed {_missed(edits)} failures, and "
            f"the median edit ran {_share(edits)} of the tests."
        )
    if "comparing-quiet" in by_step:
        figures = by_step["comparing-quiet"]
        runs = [tools["torchrig"] for tools in figures["threads"].values()]
        alarms = _among(_verdicts(runs, "unchanged"), "slower", "faster")
        caught = _among(_verdicts(runs, "spin", "operator"), "slower")
        sentences.append(
            f"On a quiet machine, `bench --against` raised a false alarm in {alarms} unchanged "
            f"cases, and caught {caught} slowdowns of about {figures['percent']}%."
        )
    return [" ".join(sentences)]


def _commit(result: dict) -> str:
    return f"commit `{result['commit'][:7]}`"


def _machine(result: dict) -> str:
    machine = result["machine"]
    return f"{machine['architecture']} {machine['system']} with {_count(machine['cores'], 'core')}"


def _short_origin(results: dict[str, dict]) -> str:
    commits = dict.fromkeys(map(_commit, results.values()))
    machines = dict.fromkeys(map(_machine, results.values()))
    return f"These were measured at {' and '.join(commits)}, on {' and '.join(machines)}."


def _full_origin(results: dict[str, dict]) -> str:
    """Say where the figures come from, in one sentence for the steps that have it in common."""
    steps_by_origin = defaultdict(list)
    fetched = {}
    for step, result in results.items():
        versions = ", ".join(" ".join(pair) for pair in result["versions"].items())
        origin = (
            f"on {result['date']} at {_commit(result)}, on {_machine(result)}, using {versions}"
        )
        steps_by_origin[origin].append(step)
        fetched |= dict.fromkeys(result["figures"].get("fetched", ()))
    sentences = [
        f"Measured by `scripts/figures {' '.join(steps)}` {origin}."
        for origin, steps in steps_by_origin.items()
    ]
    if fetched:
        sentences.append(f"It fetched {', '.join(fetched).replace('==', ' ')}.")
    return " ".join(sentences)


@dataclass(frozen=True)
class Block:
    steps: Sequence[str]
    draw: Callable[[dict[str, dict]], list[str]]
    """Given the figures of the steps that have any, returns the tables and then one paragraph."""
    origin: Callable[[dict[str, dict]], str] = _full_origin

    def text(self, saved: dict[str, dict]) -> str:
        results = {step: saved[step] for step in self.steps if step in saved}
        if not results:
            return NOT_MEASURED
        *tables, note = self.draw({step: result["figures"] for step, result in results.items()})
        sentences = [note, self.origin(results)]
        missing = [f"`{step}`" for step in self.steps if step not in saved]
        if missing:
            sentences.append(f"Not yet measured: {', '.join(missing)}.")
        return "\n\n".join([*tables, _paragraph(" ".join(sentences).strip())])


def _of_one_step(step: str, draw: Callable[[dict], list[str]]) -> Block:
    return Block([step], lambda by_step: draw(by_step[step]))


BLOCKS = {
    "headline": Block(
        ["suites", "one-test", "crash", "checks", *_CHANGED, "comparing-quiet"],
        _headline,
        _short_origin,
    ),
    "suites": _of_one_step("suites", _suites),
    "one-test": _of_one_step("one-test", _one_test),
    "trivial-tests": _of_one_step("trivial-tests", _trivial_tests),
    "crash": _of_one_step("crash", _crash),
    "checks": _of_one_step("checks", _checks),
    "changed": Block(_CHANGED, _changed),
    "comparing": Block(_COMPARING, _comparing),
    "traces": _of_one_step("traces", _traces),
    "ranks": _of_one_step("ranks", _ranks),
    "workers": _of_one_step("workers", _workers),
}


def fill(page: str, results: dict[str, dict]) -> str:
    """Return the page with each marked block written from the results, which are by step."""

    def filled(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        return f"{opening}\n{BLOCKS[name].text(results)}\n\n{closing}"

    return _MARKED.sub(filled, page)
