"""Where Conan's recipes come from. A local index stands in for Conan Center."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from buildkit import BuildFailedError, Context, UnavailableError, render_toolchain
from buildkit.builder.env import conan
from buildkit.builder.runner import Runner
from buildkit.core import process
from buildkit.core.files import data_folder
from buildkit.core.ledger import Input
from buildkit.network import conda
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

RETIRED_OPENSSL = "df3a1326955dd86b47d74ada93152f20"  # its revision before it had the namespace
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

    def run(remote, wanted="--tool-requires=tool/1.0"):
        subprocess.run(
            [sys.executable, "-m", "conans.conan", "remote", "add", "-f", "conancenter", remote],
            env=os.environ | {"CONAN_HOME": str(context.folder("conan"))},
            check=True,
        )
        places = {"recipe_folders": [tmp_path], "output": tmp_path / "out"}
        return conan.install(runner, [wanted], profiles=profiles, jobs=1, **places)

    run.context = context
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


def test_a_failed_build_is_not_blamed_on_a_download_that_a_mirror_made_up_for(
    install, tmp_path, dead_address
):
    mirror = write_tree(tmp_path, {"a.c": "source"}).as_uri()
    steps = f"""
        def source(self):
            from conan.tools.files import download
            download(self, ["{dead_address}/a.c", "{mirror}/a.c"], "a.c", retry=0)

        def build(self):
            self.run("false")
    """
    write_tree(tmp_path, {"conan/tool/conanfile.py": RECIPE + steps})
    with pytest.raises(BuildFailedError):
        install(dead_address)


@pytest.fixture
def ours(tmp_path, monkeypatch):
    """A quick recipe in the place of our OpenSSL, and a project that requires OpenSSL."""
    quick = RECIPE.replace('"tool", "1.0"', '"openssl", "3.0.20"')
    write_tree(
        tmp_path,
        {
            "recipes/conan/openssl/conanfile.py": f'{quick}        user = "buildkit"',
            "center/recipes/openssl/config.yml": 'versions: {"3.0.20": {folder: all}}',
            "center/recipes/openssl/all/conanfile.py": quick,
            "project/conanfile.txt": "[requires]\nopenssl/3.0.20",
        },
    )
    real = conan.data_folder
    monkeypatch.setattr(
        conan, "data_folder", lambda name: tmp_path / name if name == "recipes" else real(name)
    )
    return str(tmp_path / "project/conanfile.txt")


def test_our_recipes_do_not_hide_conan_centers(install, tmp_path, ours, dead_address):
    with pytest.raises(UnavailableError, match=r"require buildkit's: openssl/3\.0\.20@buildkit"):
        install(dead_address, ours)
    assert [each.reference for each in install(tmp_path / "center", ours).packages] == [
        "openssl/3.0.20"
    ]


@pytest.mark.parametrize("option", ["--requires", "--tool-requires"])
def test_a_stored_recipe_still_gets_ours(install, ours, dead_address, option):
    (package,) = install(dead_address, f"{option}=openssl/3.0.20").packages
    assert package.reference == "openssl/3.0.20@buildkit"


def test_a_stored_lock_still_gets_ours(install, ours, dead_address):
    pin, warnings = Input("conan", "dependencies", "openssl", "3.0.20", RETIRED_OPENSSL), []
    conda.program(perl := Context(), "perl")
    ledger = install.context.ledger
    ledger.pinned = frozenset([*perl.ledger.used, pin])
    ledger.warn = warnings.append
    (package,) = install(dead_address, ours).packages
    assert package.reference == "openssl/3.0.20@buildkit"
    assert "conan input openssl has changed" in warnings[0]


def test_every_recipe_of_ours_has_the_namespace():
    for recipe in data_folder("recipes").glob("conan/*/conanfile.py"):
        assert '    user = "buildkit"\n' in recipe.read_text()


def test_a_remote_that_refuses_is_named_as_the_cause(install):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(UnavailableError, match="HTTP status 503"):
                install(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
