"""`buildkit run`."""

import shutil

import pytest

from buildkit import run_in_sandbox
from buildkit.core.errors import CheckFailedError, InputError

pytestmark = pytest.mark.toolchain

PROFILE = "manylinux_2_17"


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_users_script_gets_its_wheels_folder_input_and_exit_code(cli, make_wheel, tmp_path):
    demo = make_wheel({"demo.py": "from dep import WORD"}, metadata=["Requires-Dist: dep>=1"])
    dep = make_wheel({"dep.py": "WORD = 'local'"}, name="dep")
    (tmp_path / "job.py").write_text(
        "#!/usr/bin/env python3\nimport demo, sys\n"
        "open('out.txt', 'w').write(demo.WORD)\nprint(input(), *sys.argv[1:])\nsys.exit(9)\n"
    )
    options = ["--profile", "occlum", "--with", demo, "--with", dep]
    result = cli("run", *options, "--", "./job.py", "--help", "$HOME", stdin="typed\n")
    assert (result.returncode, result.stdout) == (9, "typed --help $HOME\n")
    assert (tmp_path / "out.txt").read_text() == "local"
    assert "simulation" in result.stderr


def test_a_wheels_own_command_is_on_the_path(make_wheel):
    files = {
        "demo.py": "def main(): return 6",
        "demo-1.0.dist-info/entry_points.txt": "[console_scripts]\ndemo-tool = demo:main\n",
    }
    assert run_in_sandbox(["demo-tool"], PROFILE, requirements=[make_wheel(files)]) == 6


def test_a_host_program_is_not_a_command(cli):
    result = cli("run", "--profile", PROFILE, "--", shutil.which("ls"))
    assert result.returncode == 2
    assert "The sandbox has no command" in result.stderr
    assert "It has python" in result.stderr


def test_a_shell_script_is_refused_with_the_reason(tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    with pytest.raises(InputError, match="no shell"):
        run_in_sandbox(["./job.sh"], PROFILE)


def test_a_program_for_another_loader_is_refused_with_the_reason(gcc, tmp_path):
    shutil.copy(gcc("other", "int main(void) {}", "-Wl,-I,/other/ld.so", kind=()), tmp_path)
    with pytest.raises(CheckFailedError, match=r"asks for the loader /other/ld\.so"):
        run_in_sandbox(["./other"], PROFILE)


def test_the_hosts_root_is_never_the_working_folder(monkeypatch):
    monkeypatch.chdir("/")
    with pytest.raises(InputError, match="would hide the target's"):
        run_in_sandbox(["python", "-V"], PROFILE)


def test_a_given_wheel_must_satisfy_what_requires_it(make_wheel):
    with pytest.raises(InputError, match="does not satisfy the requirement demo>=2"):
        run_in_sandbox(["python"], PROFILE, requirements=[make_wheel(), "demo>=2"])
