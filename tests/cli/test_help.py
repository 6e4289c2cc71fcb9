"""`--help` groups every option, explains it, and cuts nothing off."""

import re

import click
import pytest

from torchrig._cli.commands import cli
from torchrig._pytest.options import Heading
from torchrig._pytest.registry import all_options

COMMANDS = {"": cli, **cli.commands}
COMMANDS |= {f"warm {name}": each for name, each in cli.commands["warm"].commands.items()}
GROUPS = [name for name, each in COMMANDS.items() if isinstance(each, click.Group)]


def sections(text):
    """Return what stands under each heading of a help."""
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", f"{text}\n", re.MULTILINE))


def help_of(name, width=80):
    command = COMMANDS[name]
    return command.get_help(click.Context(command, info_name=name, terminal_width=width))


def flags_in(section):
    return re.findall(r"^  (?:-\w, )?(--?[\w-]+)", section, re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_stands_under_a_heading_of_its_kind(name):
    found = sections(help_of(name))
    assert set(flags_in(found.pop(Heading.OTHER.value))) <= {"--help", "--version"}
    found.pop("Commands", None)
    assert set(found) <= {heading.value for heading in Heading}
    declared = [
        each.opts[-1]
        for each in COMMANDS[name].params
        if isinstance(each, click.Option) and not each.hidden and each.name != "version"
    ]
    if name == "test":
        declared = ["--rig-only", *(f"--{option.name}" for option in all_options())]
    assert sorted(flags_in("".join(found.values()))) == sorted(declared)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_explained_in_a_sentence_that_fits_the_terminal(name):
    command = COMMANDS[name]
    texts = [text for _, (_, text) in command.option_rows(click.Context(command))]
    assert [text for text in texts if not re.match(r"[A-Z]\w*( \S+){3,}.*\.", text)] == []
    assert max(map(len, help_of(name).splitlines())) <= 80


@pytest.mark.parametrize("width", [50, 80])
@pytest.mark.parametrize("name", GROUPS)
def test_no_summary_of_a_command_is_cut_off(name, width):
    listed = " ".join(sections(help_of(name, width))["Commands"].split())
    assert "..." not in listed
    for subcommand, command in COMMANDS[name].commands.items():
        summary = " ".join(command.help.partition("\n\n")[0].split())
        assert f"{subcommand} {summary}" in listed


def test_pytests_help_has_the_same_groups_and_names_flags_as_pytest_takes_them(project):
    project.env["COLUMNS"] = "300"
    found = sections(project.run("pytest", "-p", "torchrig", "--help").output)
    for option in all_options():
        assert option.flag in flags_in(found[f"torchrig: {option.heading.value.lower()}"])
    assert "With --rig-against, find" in found["torchrig: comparing versions"]
    assert "`torchrig show --timings`" in found["torchrig: splitting a run between machines"]
