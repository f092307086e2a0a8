"""An application's own file names never get in the way of what starts it."""

import subprocess
import zipfile
from pathlib import Path

import pytest

from buildkit import bundle_wheels
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

FILES = {
    "main.py": "WORD = 'mine'\nhandler = lambda *_: WORD\nif __name__ == '__main__': print(WORD)",
    "serve.py": "import main\nif __name__ == '__main__': import serve; print(serve.main.WORD)",
    "it's $here.py": "import main; print(main.WORD)",
    "other/main.py": "import main; print(main.WORD)",
    "src/start.py": "import beside; print(beside.WORD)",
    "src/beside.py": "WORD = 'mine'",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, FILES))


@pytest.mark.parametrize(
    "entry",
    [
        *({"script": Path(each)} for each in FILES if each != "src/beside.py"),
        {"module": "main"},
        {"arguments": ["-c", "print('mine')"]},
    ],
    ids=str,
)
def test_an_included_main_stays_the_applications_own(entry):
    includes = [Path("main.py"), Path("src")]
    made = bundle_wheels([], "manylinux_2_17", includes=includes, test=False, **entry)
    assert subprocess.check_output([made.folder / "run"], text=True) == "mine\n"


def test_so_it_does_in_an_enclave(pure_wheel):
    made = bundle_wheels(
        [pure_wheel], "gramine", script=Path("other/main.py"), includes=[Path("main.py")]
    )
    assert made.test_result.output == "mine\n"
    assert made.command[1] == "/app/buildkit_main.py"
    assert "/app/buildkit_main.py" in (made.folder / "main.manifest.template").read_text()


def test_a_function_may_be_in_main_and_has_nothing_to_start(cli):
    result = cli("bundle", "--as=lambda", "--handler=main.handler", "--include=main.py")
    assert "The handler main.handler returned" in result.stdout, result.stderr
    assert "start:" not in result.stdout
    assert "main.py" in zipfile.ZipFile("dist/main.zip").namelist()
