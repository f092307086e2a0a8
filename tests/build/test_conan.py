"""Where Conan's recipes come from. A local index stands in for Conan Center."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from buildkit import Context, UnavailableError, render_toolchain
from buildkit.build import conan
from buildkit.build.runner import Runner
from buildkit.core import conda, process
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

RECIPE = """
    from conan import ConanFile

    class Tool(ConanFile):
        name, version, package_type = "tool", "1.0", "application"
"""


@pytest.fixture
def install(tmp_path):
    """Install tool/1.0 in a new Conan home, whose only remote is the one given."""
    profiles = render_toolchain("manylinux_2_17", tmp_path / "profiles")
    conda.program(Context(), "perl")
    context = Context(home=tmp_path / "home")
    (context.folder() / "toolchains").symlink_to(Context().home / "toolchains")
    runner = Runner(context, tmp_path / "log", process.clean_environment(HOME=str(tmp_path)))

    def run(remote):
        subprocess.run(
            [sys.executable, "-m", "conans.conan", "remote", "add", "-f", "conancenter", remote],
            env=os.environ | {"CONAN_HOME": str(context.folder("conan"))},
            check=True,
        )
        places = {"recipe_folders": [tmp_path], "output": tmp_path / "out"}
        return conan.install(
            runner, ["--tool-requires=tool/1.0"], profiles=profiles, jobs=1, **places
        )

    return run


@pytest.fixture
def dead_address():
    with socket.socket() as reserved:  # bound but not listening, so connections are refused
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def test_a_remote_supplies_what_we_have_no_recipe_for(install, tmp_path):
    index = {"config.yml": 'versions: {"1.0": {folder: all}}', "all/conanfile.py": RECIPE}
    write_tree(tmp_path / "center/recipes/tool", index)
    (programs,) = install(tmp_path / "center").program_folders
    assert programs.is_relative_to(tmp_path / "out")


def test_an_unreachable_remote_matters_only_without_a_recipe(install, tmp_path, dead_address):
    with pytest.raises(UnavailableError, match=r"no recipe for tool/1\.0"):
        install(dead_address)
    write_tree(tmp_path, {"conan/tool/conanfile.py": RECIPE})
    assert install(dead_address).program_folders
    # A project's own recipe must not linger where the next build would find it.
    shutil.rmtree(tmp_path / "conan")
    with pytest.raises(UnavailableError, match="no recipe"):
        install(dead_address)
    assert not (tmp_path / "out/conanbuild.sh").exists()


@pytest.mark.parametrize("reachable", [False, True])
def test_a_source_that_is_missing_or_altered(install, tmp_path, dead_address, reachable):
    url = write_tree(tmp_path, {"a.tgz": "altered"}).as_uri() if reachable else dead_address
    source = f"""
        def source(self):
            from conan.tools.files import get
            get(self, "{url}/a.tgz", sha256="{"0" * 64}", retry=0)
    """
    recipe = RECIPE + source
    write_tree(tmp_path, {"conan/tool/conanfile.py": recipe})
    with pytest.raises(UnavailableError, match="cannot get a dependency"):
        install(dead_address)
