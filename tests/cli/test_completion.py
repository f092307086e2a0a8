"""Shell completion, asked for as each shell's script asks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from buildkit.cli.options import complete_profile, complete_source


def offers(cli, shell, line, cwd):
    variables = {
        "_BUILDKIT_COMPLETE": f"complete_{shell}",
        "COMP_WORDS": line,
        "COMP_CWORD": line.count(" "),
        "_TYPER_COMPLETE_ARGS": line,
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    result = cli(env=variables, cwd=cwd)
    assert (result.returncode, result.stderr) == (0, "")
    return re.findall(r'(?m)(?:^|\(\()"([^"]+)"' if shell == "zsh" else r"(?m)^\S+", result.stdout)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("buildkit --version re", ["recipes", "render", "repair"]),
        ("buildkit audit --str", ["--strict"]),
        ("buildkit audit --profile musll", ["musllinux_1_2", "musllinux_1_2-aarch64"]),
        ("buildkit recipes xg", ["xgboost"]),
    ],
)
def test_commands_options_and_names_complete(cli, tmp_path, shell, line, expected):
    assert offers(cli, shell, line, tmp_path) == expected


def test_bash_completes_with_the_script_that_it_is_given(tmp_path):
    script = """
        eval "$(_BUILDKIT_COMPLETE=source_bash buildkit)"
        complete -p buildkit
        COMP_WORDS=(buildkit profiles occlum-m) COMP_CWORD=2
        _buildkit_completion buildkit
        echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], env=env, cwd=tmp_path, text=True)
    assert "-o default" in output  # with no offer, it completes files
    assert output.endswith("\nocclum-musl\n")


def test_files_complete_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hosts.toml").touch()
    Path("xg-fork").mkdir()
    assert complete_profile("ho") == ["host", "hosts.toml"]
    assert complete_source("xg") == ["xg-fork/", "xgboost"]
    assert complete_source("./x") == complete_source("[") == []  # left to the shell
