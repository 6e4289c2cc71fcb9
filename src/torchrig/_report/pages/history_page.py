"""The page for the history of benchmark cases."""

from torchrig._records.bench import MEMORY_FIGURES
from torchrig._records.history import CaseHistory, History, Mark
from torchrig._report.pages.page import Table, render
from torchrig._report.terminal import history_table
from torchrig._report.text import harmless


def _tone(mark: Mark) -> str:
    if mark.failure is not None:
        return "newly fails"
    if mark.ratio is not None:
        return "slower" if mark.ratio > 1 else "faster"
    has_risen = any(after > before for before, after in mark.memory.values())
    return "more memory" if has_risen else "less memory"


def _curves(case: CaseHistory) -> dict[str, object]:
    timed = [point for point in case.points if point.time_s]
    return {
        "at": [point.position for point in timed],
        "times": [[float(f"{each:.4g}") for each in point.time_s or ()] for point in timed],
        "memory": {name: [point.memory.get(name) for point in timed] for name in MEMORY_FIGURES},
        "failedAt": [point.position for point in case.points if not point.time_s],
        "marks": [
            {
                "at": mark.position,
                "tone": _tone(mark),
                "text": history_table.what_stepped(mark),
                "ofTime": mark.ratio is not None,
                "ofMemory": bool(mark.memory),
            }
            for mark in case.marks
        ],
    }


def _cases(history: History) -> Table:
    columns = history_table.columns(history)
    table = Table([*columns, "steps"], [*history_table.FIGURES, "steps"])
    for case, *cells in zip(history.cases, *columns.values(), strict=True):
        table.add(
            [*cells, str(len(case.marks))],
            history_table.figures(case) | {"steps": len(case.marks)},
            "stepped" if case.marks else "steady",
            evidence=harmless("\n".join(history_table.steps(history, case))),
            isChained=case.is_chained,
            curves=_curves(case),
        )
    return table


def _steps(history: History) -> Table:
    table = Table(["commit", "case", "what stepped", "step"], [])
    for mark, case in history.latest_steps_first():
        commit = history.commits[mark.position]
        cells = commit.label, case.label, history_table.what_stepped(mark), _tone(mark)
        table.add(
            cells,
            {},
            _tone(mark),
            command=f"git show {commit.hash}" if commit.hash.isalnum() else "",
        )
    return table


def page(history: History) -> str:
    return render(
        "history",
        history_table.heading(history),
        [history_table.totals(history), history_table.span(history)],
        history.notes,
        {
            "commits": [
                [harmless(each.hash[:9]), harmless(each.label)] for each in history.commits
            ],
            "cases": _cases(history),
            "steps": _steps(history),
        },
    )
