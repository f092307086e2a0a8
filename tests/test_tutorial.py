"""The tutorial, followed as a reader would: every file, command and output comes from the page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parent.parent / "docs/tutorial.md"


def steps_in(block):
    """Each command of a console block, the output shown, and the exit code that `echo $?` shows."""
    step = r"^\$ (.+)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d+)\n)?"
    return [(line, shown, int(code or 0)) for line, shown, code in re.findall(step, block, re.M)]


def is_shown(output, shown):
    """`...` stands for any text, and alone on a line for any number of lines."""
    shown = shown.replace("Python 3.11", "Python {}.{}".format(*sys.version_info))
    lines = (
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in shown.splitlines()
    )
    return re.fullmatch("".join(lines), output)


@pytest.mark.toolchain
def test_the_tutorial_does_what_it_shows(tmp_path):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    del env["BUILDKIT_QEMU"]  # a reader has the emulated CPU
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", PAGE.read_text("utf-8"), re.M | re.S)
    for language, block in blocks:
        if language != "console":
            _comment, path = block.splitlines()[0].split()
            (tmp_path / path).write_text(block)
            continue
        for command, shown, exit_code in steps_in(block):
            result = subprocess.run(
                ["bash", "-c", f"{command} 2>&1"],
                cwd=tmp_path,
                env=env,
                stdout=subprocess.PIPE,
                text=True,
            )
            transcript = f"$ {command}\n{result.stdout}"
            assert is_shown(result.stdout, shown), f"{transcript}\nThe page shows:\n{shown}"
            assert result.returncode == exit_code, transcript
    assert (tmp_path / "buildkit.lock").exists()
