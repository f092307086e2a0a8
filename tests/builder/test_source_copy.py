"""A build sees the project as pip would, without old results, and leaves none of it behind."""

import io
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from buildkit import Context, build_wheel
from buildkit.builder.source.prebuilt import remove_prebuilt
from tests.support.backends import by_setuptools
from tests.support.builds import OLD_GLIBC, build, contents
from tests.support.elf import tool
from tests.support.projects import C_PROJECT, write_tree

pytestmark = pytest.mark.toolchain

APP = {"pyproject.toml": by_setuptools(), "tiny/__init__.py": "new"}
LAST_YEAR = int(time.time()) - 365 * 86400
GIT = ("git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", "-C")
BY_MAKE = {
    "setup.py": """
        import setuptools, subprocess
        subprocess.run(["make"], check=True)
        setuptools.setup(packages=["tiny"])
    """,
    "Makefile": "tiny/made.py: made.in\n\tcp $< $@\n",
    "made.in": "generated again",
    "tiny/made.py": "as shipped",
}


def packed(source, output):
    wheel = build_wheel(source, "manylinux_2_17", test=False, output=output)
    return {name: each for name, each in contents(wheel.path).items() if ".dist-info/" not in name}


def commit(folder):
    for command in ("init -q", "add .", "commit -qm first", "tag v2.5"):
        tool(*GIT, folder, *command.split())


def test_an_old_build_folder_brings_back_neither_old_code_nor_deleted_files(tmp_path):
    old = {"build/lib/tiny/__init__.py": "old", "build/lib/tiny/deleted.py": "old"}
    project = write_tree(tmp_path / "project", APP | old)
    os.utime(project / "tiny/__init__.py", (LAST_YEAR, LAST_YEAR))
    assert packed(project, tmp_path) == {"tiny/__init__.py": b"new"}


def test_make_goes_by_the_dates_that_the_folder_has(tmp_path):
    project = write_tree(tmp_path / "project", APP | BY_MAKE)
    for offset, expected in ((60, b"as shipped"), (-60, b"generated again")):
        os.utime(project / "made.in", (LAST_YEAR,) * 2)
        os.utime(project / "tiny/made.py", (LAST_YEAR + offset,) * 2)
        assert packed(project, tmp_path)["tiny/made.py"] == expected


@pytest.mark.parametrize(
    ("start", "newer", "expected"),
    [
        (LAST_YEAR, "tiny/made.py", b"as shipped"),
        (LAST_YEAR, "made.in", b"generated again"),
        (LAST_YEAR + 10**8, "tiny/made.py", b"as shipped"),
    ],
    ids=["current", "outdated", "from the future"],
)
def test_make_goes_by_the_dates_that_an_sdist_has(tmp_path, start, newer, expected):
    project = write_tree(tmp_path / "project", APP | BY_MAKE)
    with tarfile.open(tmp_path / "tiny-1.0.tar.gz", "w:gz") as archive:
        for name in APP | BY_MAKE:
            member, content = tarfile.TarInfo(f"tiny-1.0/{name}"), (project / name).read_bytes()
            member.size, member.mtime = len(content), start + 60 * (name == newer)
            archive.addfile(member, io.BytesIO(content))
    assert packed(tmp_path / "tiny-1.0.tar.gz", tmp_path)["tiny/made.py"] == expected


def test_a_project_in_a_subfolder_has_its_data_and_its_version(cli, tmp_path):
    pyproject = by_setuptools("setuptools-scm").replace("version = '1.0'", "dynamic = ['version']")
    pyproject += "[tool.setuptools_scm]\nsearch_parent_directories = true\n"
    files = APP | {"pyproject.toml": pyproject, "tiny/table.csv": "1,2"}
    project = write_tree(tmp_path / "repository/libs/python", files)
    (project / "NOTES").symlink_to("../../other/notes")
    commit(write_tree(tmp_path / "repository", {"other/notes": ""}))
    wheel = build(cli, project, *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert Path(wheel["path"]).name == "tiny-2.5-py3-none-any.whl"
    assert "tiny/table.csv" in contents(wheel["path"])
    write_tree(tmp_path / "repository", {"other/notes": "edited"})
    assert "tiny-2.6.dev0" in build(cli, project, *OLD_GLIBC, "--no-test", "-o", tmp_path)["path"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", "data = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + '/a*'"),
        ("setup.py", "data = str(pathlib.Path(__file__).resolve().parents[1] / 'a*')"),
        ("setup.py", "data = os.path.join(os.pardir, 'a*')"),
        ("setup.cfg", "[options.data_files]\nshare=../a.csv"),
    ],
)
def test_a_project_in_a_subfolder_finds_data_above_it(tmp_path, name, text):
    if name == "setup.py":
        text = f"import glob, os, pathlib, setuptools\n{text}\n"
        text += "setuptools.setup(data_files=[('share', glob.glob(data))])"
    project = write_tree(tmp_path / "repository/python", APP | {name: text})
    commit(write_tree(tmp_path / "repository", {"a.csv": "1,2"}))
    assert "tiny-1.0.data/data/share/a.csv" in packed(project, tmp_path)


def test_output_folders_are_no_part_of_the_source(cli, tmp_path):
    write_tree(tmp_path, APP | {"earlier/wheelhouse.json": "{}", "earlier/requirements.txt": ""})
    options = (".", *OLD_GLIBC, "--no-test", "-o", "results/linux")
    assert [build(cli, *options, cwd=tmp_path)["reused"] for _ in range(2)] == [False, True]
    # As another target of the same run leaves it, before it has written its report.
    write_tree(tmp_path, {"results/linux/other/tiny-1.0-py3-none-any.whl": ""})
    assert build(cli, *options, cwd=tmp_path)["reused"]


def test_the_projects_own_files_in_the_output_folder_reach_the_wheel(tmp_path):
    setup = "import glob, setuptools; setuptools.setup(data_files=[('web', glob.glob('dist/*'))])"
    project = write_tree(tmp_path, APP | {"setup.py": setup, "dist/app.js": "page"})
    for _ in range(2):
        files = packed(project, project / "dist")
        assert files == {"tiny/__init__.py": b"new", "tiny-1.0.data/data/web/app.js": b"page"}


def test_no_file_of_a_checkout_stays_in_the_cache(cli, tmp_path):
    secret = f"made-up-{os.urandom(8).hex()}"
    setup = "import os, setuptools; assert os.path.exists('.env'); setuptools.setup()"
    project = write_tree(tmp_path / "project", APP | {".gitignore": ".env", "setup.py": setup})
    commit(write_tree(project, {".env": secret}))
    tool(*GIT, project, "remote", "add", "origin", f"https://ci:{secret}@git.example.invalid/a")
    for broken, exit_code in (("", 0), ("; 1 / 0", 4)):
        write_tree(project, {"setup.py": setup + broken})
        assert (
            cli("wheel", project, *OLD_GLIBC, "--no-test", "-o", tmp_path).returncode == exit_code
        )
        files = (each for each in Context().home.glob("builds/tiny-*/source/tree/.env"))
        assert subprocess.run(["grep", "-qs", secret, os.devnull, *files], check=False).returncode


@pytest.mark.parametrize("files", [APP, C_PROJECT], ids=["setuptools", "cmake"])
def test_no_value_of_a_setting_stays_in_the_workspace(cli, tmp_path, files):
    secret, project = f"made-up-{os.urandom(8).hex()}", write_tree(tmp_path / "project", files)
    options = ("-D", f"API_TOKEN={secret}", "--env", f"PGPASSWORD={secret}")
    build(cli, project, *OLD_GLIBC, *options, "--no-test", "-o", tmp_path)
    since = (project / "pyproject.toml").stat().st_mtime
    recent = [it for it in Context().home.glob("builds/tiny-*") if it.stat().st_mtime >= since]
    found = subprocess.run(["grep", "-rlsF", secret, *recent], capture_output=True, check=False)
    assert (bool(recent), found.stdout) == (True, b"")


def test_an_unreadable_folder_stops_a_build_only_if_git_tracks_it(tmp_path):
    pyproject = by_setuptools() + "[tool.setuptools]\npackages = ['tiny']"
    files = {"pyproject.toml": pyproject, ".gitignore": "data\nkey", "data/a": "", "key": ""}
    commit(project := write_tree(tmp_path / "project", APP | files))
    as_user = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] * (os.getuid() == 0)
    command = [*as_user, sys.executable, "-m", "buildkit", "wheel", project, *OLD_GLIBC]
    for closed, exit_code in ((["data", "key"], 0), (["tiny"], 2)):
        for name in closed:
            (project / name).chmod(0)
        result = subprocess.run(
            [*command, "--no-test"], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        for name in closed:
            (project / name).chmod(0o700)
        assert result.returncode == exit_code, result.stderr


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = write_tree(tmp_path_factory.mktemp("library"), {"a.c": "int answer() { return 4; }"})
    tool("gcc", "-shared", "-nostdlib", "-fno-ident", folder / "a.c", "-o", folder / "a.so")
    return (folder / "a.so").read_bytes()


def test_a_vendors_library_reaches_the_wheel(tmp_path, library):
    pyproject = by_setuptools() + "[tool.setuptools.package-data]\ntiny = ['*.so']"
    project = write_tree(tmp_path / "project", APP | {"pyproject.toml": pyproject})
    (project / "tiny/libdevice.so").write_bytes(library)
    assert "tiny/libdevice.so" in packed(project, tmp_path)


CALLS_IT = {"device.c": "int answer(void); int twice(void) { return 2 * answer(); }"}
DEFINES_IT = {"src/impl.c": "int answer(void)\n{\n    return 5;\n}"}
MODULE = "_core.cpython-39-x86_64-linux-gnu.so"


@pytest.mark.parametrize(
    ("name", "files", "is_made_again"),
    [
        ("libdevice.so", CALLS_IT | {"setup.py": "Extension('w', libraries=['device'])"}, False),
        ("libdevice.so", CALLS_IT | {"Makefile": "w.so: libdevice.so\n\tcc -shared $^"}, False),
        (
            "libdevice.so",
            CALLS_IT | {"CMakeLists.txt": "add_library(device SHARED IMPORTED)"},
            False,
        ),
        ("libdevice.so", DEFINES_IT | {"setup.py": "setup()"}, False),
        (MODULE, CALLS_IT | {"PKG-INFO": ""}, False),
        ("libdevice.so", CALLS_IT | {"setup.py": "Extension('tiny.device')"}, False),
        ("libdevice.so", CALLS_IT | {"CMakeLists.txt": "pybind11_add_module(device a.c)"}, False),
        ("libdevice.so", CALLS_IT | {"CMakeLists.txt": "Python_add_library(device a.c)"}, False),
        ("libdevice.so", CALLS_IT | {"meson.build": "py.extension_module('device')"}, False),
        ("device.so", CALLS_IT | {"CMakeLists.txt": "Python_add_library(device a.c)"}, True),
        ("device.so", CALLS_IT | {"meson.build": "py.extension_module('device')"}, True),
        ("blob.o", CALLS_IT, False),
        ("libdevice.so.1", CALLS_IT | {"CMakeLists.txt": "add_library(device SHARED a.c)"}, True),
        ("libdevice.so", CALLS_IT | {"meson.build": "shared_library('device', 'a.c')"}, True),
        ("libdevice.a", CALLS_IT | {"Makefile": "lib/libdevice.a: device.o"}, True),
        ("libdevice.so", DEFINES_IT | {"setup.py": "exists(a) or run(f'cc -shared -o {a}')"}, True),
        (MODULE, CALLS_IT | {"PKG-INFO": "", "setup.py": "Extension('tiny._core')"}, True),
        (MODULE, CALLS_IT, True),
        ("device.o", CALLS_IT, True),
    ],
)
def test_only_what_the_build_makes_again_is_left_out(tmp_path, library, name, files, is_made_again):
    (file := write_tree(tmp_path, files) / name).write_bytes(library)
    remove_prebuilt(tmp_path, keep=())
    assert file.exists() != is_made_again
