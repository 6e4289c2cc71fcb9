"""`public_names.txt` lists what a release promises to keep. Its lines are never removed."""

import dataclasses
import inspect
import pkgutil
from pathlib import Path

import click
import pytest

import torchrig
from torchrig._bench.api import Grid
from torchrig._cli.commands import cli
from torchrig._probes.profiling import counting, tracing
from torchrig._pytest import marker
from torchrig._pytest.registry import all_options
from torchrig._records.traces import trace_memory, trace_spans

LISTED = Path(__file__).with_name("public_names.txt").read_text().splitlines()
# Their classes are private, but users get hold of them.
RETURNED = {
    "grid()": Grid,
    "count()": counting.Counts,
    "trace()": tracing.Trace,
    "an allocation": trace_memory.Allocation,
    "a traced module": trace_spans.Module,
}
HEAVY = {"torch", "numpy", "mpmath", "plotly", "jinja2", "rich", "ray", "psutil", "msgspec"}


def parameters(name, function):
    for each in inspect.signature(function).parameters.values():
        if each.name != "self":
            yield f"{name}({each.name}: {each.kind.description})"


def members(name, kind):
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for member in sorted({*vars(kind), *fields}):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(kind, member, None)):
                yield from parameters(f"{name}.{member}", method)


def python_names():
    for name in torchrig.__all__:
        value = getattr(torchrig, name)
        yield name
        if inspect.isclass(value):
            yield from members(name, value)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from parameters(name, value)
    for name, kind in RETURNED.items():
        yield from members(name, kind)
    yield from (f"counter {name}" for name in counting._BUILT_IN)


def flags():
    for option in all_options():
        yield f"test --{option.name}"
    yield "test --rig-only"
    for name, command in cli.commands.items():
        for each in command.params:
            if isinstance(each, click.Option):
                yield from (f"{name} {flag}" for flag in (*each.opts, *each.secondary_opts))


def surface():
    return sorted(
        [
            *python_names(),
            *flags(),
            *(f"command {name}" for name in cli.commands),
            *(f"marker {name}=" for name in marker._ARGUMENTS),
        ]
    )


def test_exactly_the_listed_names_are_public():
    assert surface() == LISTED


def test_no_other_name_or_module_looks_public():
    assert dir(torchrig) == sorted([*torchrig.__all__, "__version__"])
    assert [
        each.name for each in pkgutil.iter_modules(torchrig.__path__) if each.name[0] != "_"
    ] == []


def imported(project, *command):
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    run = project.run(*command)
    assert run.status == 0, run.output
    names = {line.rpartition("|")[2].strip() for line in run.output.splitlines()}
    assert any(name.startswith("torchrig.") for name in names)
    return run.output, names


@pytest.mark.parametrize("command", ["", *cli.commands])
def test_each_help_has_an_example_and_imports_nothing_heavy(project, command):
    output, names = imported(project, "torchrig", *command.split(), "--help")
    assert f"Example:\n    torchrig {command}" in output
    assert names & {*HEAVY, "pytest"} == set()


def test_the_idle_plugin_imports_nothing_heavy(project):
    project.write("test_it.py", "def test_it(): pass")
    _, names = imported(project, "pytest", "-s", "-p", "torchrig")
    assert "torchrig._pytest.options" in names
    assert names & {*HEAVY, "click", "cloudpickle"} == set()
