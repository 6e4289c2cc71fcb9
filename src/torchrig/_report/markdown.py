"""A run as a pull request comment."""

import re
from collections.abc import Iterable, Iterator, Sequence

from torchrig._records import account
from torchrig._records.bench import BenchRecord
from torchrig._records.history import History
from torchrig._records.run import RunRecord
from torchrig._report.sections import explanations
from torchrig._report.sections.listing import Section, sections
from torchrig._report.terminal import bench_table, causes, history_table, summary
from torchrig._report.text import legible

# GitHub takes 65,536 characters. Three parts share them: what changed, the notes, and the rest.
_ROOM_FOR_A_PART = 20_000
_LONGEST_TEXT = 500


def _text(text: str) -> str:
    """Only in a code span does GitHub leave alone HTML, links, @mentions and #references."""
    text = " ".join(legible(text).split())
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if "`" in text else ""
    return f"{fence}{gap}{text}{gap}{fence}" if text else ""


def _within_room(lines: Iterable[str], room: int = _ROOM_FOR_A_PART) -> Iterator[str]:
    remaining = iter(lines)
    for line in remaining:
        room -= len(line) + 1
        if room < 0:
            yield f"\n... and {1 + sum(1 for _ in remaining)} more.\n"
            return
        yield line


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        rule = ["--:" if title in bench_table.FIGURES else "---" for title in titles]
        escaped = ([cell.replace("|", "\\|") for cell in row] for row in rows)
        yield from _within_room(f"| {' | '.join(row)} |" for row in (titles, rule, *escaped))
        yield ""


def _benchmarks(record: BenchRecord) -> Iterator[str]:
    columns = bench_table.columns(record)
    titles = list(columns)
    notable = []
    rest = []
    for result, *cells in zip(record.results, *columns.values(), strict=True):
        row = [
            cell if title in (*bench_table.FIGURES, "verdict", "status") else _text(cell)
            for title, cell in zip(titles, cells, strict=True)
        ]
        changed = result.verdict in ("slower", "faster") or result.change or result.is_failure
        changed = changed or result.path_changed or result.work
        if changed or result.memory_verdict in ("more", "less") or record.comparison is None:
            notable.append((not record.counts_against(result), row))
        else:
            rest.append(row)
    against = "" if record.comparison is None else f" against {_text(record.comparison.baseline)}"
    yield f"### Benchmarks{against}: {account.verdict(record)}\n"
    yield f"{_text(bench_table.totals(record))}\n"
    yield from _table(titles, [row for _, row in sorted(notable, key=lambda each: each[0])])
    failures = [f"{each.label}: {each.message}" for each in record.results if each.is_failure]
    why = [f"{each.label}: {line}" for each in record.results for line in causes.lines(each)]
    notes = [*record.errors, *failures, *why, *bench_table.notes(record)]
    yield from _within_room(f"- {_text(note)}" for note in notes)
    if rest:
        yield f"\n<details><summary>{len(rest)} same or inconclusive</summary>\n"
        yield from _table(titles, rest)
        yield "</details>"


def _bullets(section: Section) -> Iterator[str]:
    for text in section.lines:
        for line in filter(str.strip, text.splitlines()):
            indent = "  " if line.startswith(" ") else ""
            yield f"{indent}- {_text(line)}"


def _tests(record: RunRecord) -> Iterator[str]:
    yield f"### {summary.heading(record)}\n"
    titles = ["test", "outcome", "message"]
    against = explanations.against(record)
    if against:
        titles.append("change")
        yield f"{_text(against)}\n"
    rows = [
        [
            _text(name),
            outcome,
            _text("; ".join(summary.messages(test.failures if test else [failure]))),
            _text(explanations.change_of(test)),
        ]
        for name, outcome, failure, test in record.latest_failures()
    ]
    yield from _table(titles, [row[: len(titles)] for row in rows])
    # The table has the baseline's verdicts.
    listed = [section for section in sections(record) if section.name != "against"]
    for section in listed:
        yield from _within_room(_bullets(section), room=2 * _ROOM_FOR_A_PART // len(listed))


def _history(history: History) -> Iterator[str]:
    yield f"### {history_table.heading(history)}: {history_table.totals(history)}\n"
    steps = [
        (history.commits[mark.position].label, case.label, history_table.what_stepped(mark))
        for mark, case in history.latest_steps_first()
    ]
    yield from _table(["commit", "case", "what stepped"], [[*map(_text, row)] for row in steps])
    columns = history_table.columns(history)
    rows = [[_text(case), *rest] for case, *rest in zip(*columns.values(), strict=True)]
    yield from _table(list(columns), rows)
    yield from _within_room(f"- {_text(note)}" for note in history.notes)


def comment(record: BenchRecord | RunRecord | History) -> str:
    if isinstance(record, History):
        lines = _history(record)
    else:
        lines = _benchmarks(record) if isinstance(record, BenchRecord) else _tests(record)
    return "\n".join(lines).rstrip() + "\n"
