"""Other people's projects, built by name for three targets, and made to work there.

Each is a script in projects/ that is named after it, and raises unless the results are right. Its
lines `# wheel: ...` and `# run: ...` add options to those commands.
"""

import json
import re
import shlex

import pytest

from tests.upstream.results import PROJECTS, TARGETS, record_project

pytestmark = pytest.mark.upstream


def options_for(command, script):
    return shlex.split(" ".join(re.findall(rf"^# {command}: (.*)", script, re.MULTILINE)))


@pytest.mark.parametrize("profile", TARGETS)
@pytest.mark.parametrize("name", sorted(each.stem for each in PROJECTS.glob("*.py")))
def test_builds_by_name_and_works(cli, tmp_path, name, profile):
    script = (PROJECTS / f"{name}.py").read_text("utf-8")
    target = ("--profile", profile, "--python", "3.13")
    options = (*target, *options_for("wheel", script), "-o", tmp_path, "--format", "json")
    built = cli("wheel", name, *options, timeout=None)
    if built.returncode:
        record_project(name, profile, f"**Fails** (exit code {built.returncode})")
    assert built.returncode == 0, built.stderr

    (wheel,) = json.loads(built.stdout)["wheels"]
    assert wheel["test"]["passed"]
    packages = ("--with", wheel["path"], *options_for("run", script))
    worked = cli("run", *target, *packages, "--", "python", "-", stdin=script)
    outcome = "**Builds, and fails to work**" if worked.returncode else "Works"
    record_project(name, profile, f"{outcome}: {wheel['plan']['version']}")
    assert worked.returncode == 0, worked.stdout + worked.stderr
