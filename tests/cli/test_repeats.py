"""No command drops one of two values of an option."""

import pytest
import typer.main
from typer.testing import CliRunner

from buildkit.cli.app import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_a_second_value_is_refused(name):
    for option in COMMANDS[name].params:
        if option.param_type_name == "option" and not (option.multiple or option.is_flag):
            arguments = [name, option.opts[0], "first", option.opts[-1], "second"]
            result = CliRunner().invoke(app, arguments)
            assert result.exit_code == 2
            assert f"{'/'.join(option.opts)} takes one value" in result.output
            assert "second" not in result.output


def test_the_same_value_and_repeatable_options_are_accepted():
    arguments = "a.whl --profile alpine --profile=alpine --strict --strict --ignore a --ignore b"
    values = COMMANDS["audit"].make_context("audit", arguments.split()).params
    assert (values["profile"], list(values["ignore"])) == ("alpine", ["a", "b"])
