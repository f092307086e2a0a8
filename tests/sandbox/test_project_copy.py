"""A test command's copy of the project: it has what the test reads, and not the wheel's source."""

import socket
import subprocess

import pytest

from buildkit.sandbox.commands import Command, Step, run_test_command
from tests.support.confinement import confined_cli
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

PACKED = {"shop/__init__.py": "", "shop/prices.py": "TAX = 1"}
SOURCE = PACKED | {"shop/cart/__init__.py": ""}
CHECK = "def test_cart():\n    import shop.cart\n\nif __name__ == '__main__':\n    test_cart()\n"


def run(command, wheel, project):
    """Start in the project's copy, as `cd {project} && COMMAND` does."""
    steps = (Step(tuple(command.split()), folder="{project}"),)
    wanted = [wheel, "pytest"] if "pytest" in command else [wheel]
    return run_test_command(Command(steps), "manylinux_2_17", requirements=wanted, project=project)


@pytest.mark.parametrize(
    ("command", "layout", "files"),
    [
        ("python check.py", "", {"check.py": CHECK}),
        ("python shop/check.py", "", {"shop/check.py": f"import sys; sys.path[0] = '.'\n{CHECK}"}),
        ("python -m pytest", "", {"tests/test_cart.py": CHECK}),
        ("pytest", "src/", {"test_cart.py": CHECK, "pytest.ini": "[pytest]\npythonpath = src"}),
        ("pytest", "", {"shop/tests/__init__.py": "", "shop/tests/test_cart.py": CHECK}),
    ],
)
def test_it_imports_the_wheel_and_never_the_source(make_wheel, tmp_path, command, layout, files):
    project = write_tree(tmp_path, {layout + name: SOURCE[name] for name in SOURCE} | files)
    result = run(command, make_wheel(PACKED, name="my_shop"), project)
    assert (result.passed, "No module named 'shop.cart'" in result.output) == (False, True)
    result = run(command, make_wheel(SOURCE, name="my_shop"), project)
    assert result.passed, result.output


def test_the_projects_own_code_stays_though_a_wheel_has_its_name(make_wheel, tmp_path):
    files = {"utils/__init__.py": "OWN = 1", "check.py": "from utils import OWN"}
    wheel = make_wheel({"utils/__init__.py": "", "demo.py": ""})
    assert run("python check.py", wheel, write_tree(tmp_path, files)).passed


def test_large_data_is_readable_and_not_copied(make_wheel, context, tmp_path):
    check = f"""if True:
        import os
        assert os.path.getsize("data/large.bin") == 1 << 33 and os.path.islink("data")
        assert not os.access("data/large.bin", os.W_OK)
        assert not os.path.exists("service.sock") and not os.path.exists(".venv")
        open("out/result", "w").write(open(".env").read())
        mounts = [each for each in open("/proc/self/mountinfo") if " /tmp/project " in each]
        assert mounts and {context.home.name + "/tmp"!r} not in mounts[0], mounts
    """
    files = {".gitignore": "data\nout\n.env", ".env": "", "out/result": "", "check.py": check}
    write_tree(tmp_path, files | {".venv/pyvenv.cfg": "", "data/large.bin": ""})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    with (tmp_path / "data/large.bin").open("wb") as file:
        file.truncate(1 << 33)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "service.sock"))
        result = run("python check.py", make_wheel(), tmp_path)
    assert result.passed, result.output


def test_a_module_that_the_wheel_needs_and_lacks_is_not_found_beside_it(make_wheel, tmp_path):
    packed = {"shop/__init__.py": "def total():\n    from rates import TAX"}
    files = {
        "rates.py": "TAX = 1",
        "helper.py": "",
        "check.py": "import helper, shop; shop.total()",
    }
    project = write_tree(tmp_path, packed | files)
    result = run("python check.py", make_wheel(packed, name="shop"), project)
    assert (result.passed, "No module named 'rates'" in result.output) == (False, True)


def test_the_weaker_check_hides_the_source_too(make_wheel, tmp_path):
    project = write_tree(tmp_path, SOURCE | {"check.py": CHECK})
    options = ("--profile", "manylinux_2_17", "--test-command", "python check.py")
    result = confined_cli("wheelhouse", make_wheel(PACKED, name="shop"), *options, cwd=project)
    assert (result.returncode, "No module named 'shop.cart'" in result.stderr) == (1, True)
    assert (project / "shop/cart/__init__.py").exists()
