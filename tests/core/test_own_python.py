"""buildkit under a Python that starts only with LD_LIBRARY_PATH, as a cluster's modules do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from buildkit import Context
from buildkit.core import process
from buildkit.core.process import CONAN
from buildkit.network import conda
from tests.support.confinement import confined_cli
from tests.support.projects import write_tree


@pytest.fixture
def module_python(tmp_path, monkeypatch):
    """Makes `sys.executable` a copy that needs a library which the loader does not know."""
    (python := tmp_path / "bin/python").parent.mkdir()
    shutil.copy(sys.executable, python)
    library = tmp_path / "libmodule.so"
    subprocess.run(["gcc", "-shared", "-x", "c", os.devnull, "-o", library], check=True)
    patchelf = Path(sys.executable).with_name("patchelf")
    subprocess.run([patchelf, "--add-needed", library.name, python], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{sys.base_prefix}/lib")
    monkeypatch.setenv("PYTHONHOME", sys.base_prefix)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(sys, "executable", str(python))


@pytest.mark.toolchain
def test_it_fetches_and_runs_the_weaker_check(module_python, tmp_path):
    (tmp_path / "downloads").symlink_to(Context().folder("downloads"))
    assert conda.program(Context(home=tmp_path), "patch").is_file()
    result = confined_cli("run", "--", "python", "-c", "print('ran')", cwd=tmp_path)
    assert result.stdout == "ran\n", result.stderr


def test_conan_passes_the_variables_only_to_that_python(module_python, tmp_path):
    recipe = """
        import sys
        from conan import ConanFile

        class Recipe(ConanFile):
            def source(self):
                self.run(f"env > seen && {sys.executable} -c pass")
    """
    write_tree(tmp_path, {"conanfile.py": recipe})
    env = process.clean_environment(CONAN_HOME=str(tmp_path / "conan"))
    command = [sys.executable, *CONAN[1:], "source", tmp_path]
    result = process.run(command, env=env | process.import_environment())
    assert result.ok, result.output
    seen = {line.partition("=")[0] for line in (tmp_path / "seen").read_text().splitlines()}
    assert not seen & {"LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME"}
