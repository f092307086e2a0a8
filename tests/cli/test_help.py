"""--help, as a terminal of 80 columns shows it."""

import re
import shlex

import pytest
import typer.main
from typer.testing import CliRunner

from buildkit.cli.app import app

COMMANDS = typer.main.get_command(app).commands


def help_of(*command):
    result = CliRunner().invoke(app, [*command, "--help"], prog_name="buildkit", terminal_width=78)
    assert result.exit_code == 0
    return result.output


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_the_list_has_the_whole_summary_on_one_line(name):
    summary = COMMANDS[name].help.splitlines()[0]
    assert len(summary) <= 60
    assert re.search(rf"(?m)^  {name} +{re.escape(summary)}$", help_of())


@pytest.mark.parametrize("name", COMMANDS)
def test_values_have_plain_names(name):
    noise = r"<[\w|\[\] ]+>|[{}]|\b(?:INTEGER|FLOAT|RANGE|TEXT)\b|x[<>]=|\[\[|\.{4}|required\]"
    assert re.findall(noise, help_of(name)) == []


def test_usage_choices_and_defaults_are_still_shown():
    text = help_of("bundle")
    assert text.startswith("Usage: buildkit bundle [OPTIONS] [WHEEL...]\n")
    assert "--format text|json " in text
    assert "[default: 60]" in " ".join(help_of("doctor").split())


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_each_example_is_shown_unwrapped_and_is_a_valid_command(name):
    lines = COMMANDS[name].epilog.splitlines()
    assert any(line.split()[1] == name for line in lines)
    assert help_of(name).endswith("".join(f"  {line.strip()}\n" for line in lines))
    for line in lines:
        program, command, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
        assert program == "buildkit"
        COMMANDS[command].make_context(command, arguments)
