"""Caches that move, have spaces in their path, or belong to a user with no home and no root."""

import os
import subprocess
import sys

import pytest

from buildkit import Context, prune_cache
from buildkit.core import cache
from tests.support.builds import OLD_GLIBC, build, new_home
from tests.support.projects import C_PROJECT, write_tree

KEY = "-0123456789ab"
WITH_OPENMP = """
    find_package(OpenMP REQUIRED)
    find_library(MATHS m REQUIRED)
    target_link_libraries(tiny OpenMP::OpenMP_C ${MATHS})
"""


def project(folder, cmake):
    return write_tree(folder, C_PROJECT | {"CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + cmake})


def as_stranger(*arguments, **variables):
    """The command line as a container runs it: with no HOME, under a user that nobody knows."""
    env = {k: v for k, v in os.environ.items() if not k.endswith("HOME")} | variables
    user = ("unshare", "--user", "--map-user=54321", "--map-group=54321")
    command = [*user, sys.executable, "-m", "buildkit", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    return result


@pytest.mark.toolchain
def test_a_cache_that_moves_to_a_path_with_a_space(cli, tmp_path):
    source, old, new = project(tmp_path / "p", WITH_OPENMP), tmp_path / "old", tmp_path / "a hôme"
    arguments = (source, *OLD_GLIBC, "--no-test", "-o", tmp_path / "dist")
    first = build(cli, *arguments, env=new_home(old))
    env = {"BUILDKIT_HOME": old.rename(new)}
    (source / "unused").touch()
    second = build(cli, *arguments, "--offline", env=env)
    assert (second["reused"], second["sha256"]) == (False, first["sha256"])
    assert second["timing"]["cache"]["misses"] == 0
    assert not old.exists()

    assert cli("render", *OLD_GLIBC, "--offline", "-o", tmp_path, env=env).returncode == 0
    write_tree(tmp_path, {"main.c": "int main(void) { return 0; }", "other.cpp": ""})
    script = ". ./env.sh; make main other.o; $AR rc main.a other.o; ./main"
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)


def test_an_entry_follows_its_home(tmp_path):
    def contents(home):
        python = home / f"toolchains/python{KEY}/bin"
        return {
            "pyvenv.cfg": b"home = %s\n" % bytes(python),
            "program": b"\0" + (b"%s:/lib" % bytes(python)).ljust(260, b"\0") + b"next",
            "other": b"%s/not/an/entry" % bytes(old),
        }

    def fill(entry):
        for name, content in contents(old).items():
            (entry / name).write_bytes(content)
        (entry / "link").symlink_to(old / f"toolchains/python{KEY}")

    old, new = tmp_path / "old", tmp_path / "somewhat longer"
    Context(old).cached("environments", "one", fill)
    subprocess.run(["cp", "-al", old, new], check=True)
    for home in (new, old):
        entry = Context(home).cached("environments", "one", pytest.fail)
        assert {name: (entry / name).read_bytes() for name in contents(home)} == contents(home)
        assert (entry / "link").readlink().is_relative_to(home)
        assert cache.find_damaged_file(entry, contents=True) is None


def test_an_entry_of_an_unknown_home_is_filled_again(tmp_path):
    Context(tmp_path).cached("environments", "one", lambda entry: (entry / "old").touch())
    (tmp_path / "environments/.one.home").unlink()
    entry = Context(tmp_path).cached("environments", "one", lambda it: (it / "new").touch())
    assert [each.name for each in entry.glob("[!.]*")] == ["new"]


def test_a_user_with_no_home(tmp_path):
    result = as_stranger("render", "-o", tmp_path)
    assert (result.returncode, "HOME is not set" in result.stderr) == (2, True)
    assert as_stranger("wheel", "xgboost", "--dry-run").returncode == 0
    for arguments in (["~/project"], ["xgboost", "--profile", "~nobody-here/p.toml"]):
        result = as_stranger("wheel", *arguments)
        assert (result.returncode, "Write the full path" in result.stderr) == (2, True)


@pytest.mark.toolchain
def test_read_only_folders_do_not_stop_a_rebuild(tmp_path):
    cmake = """
        foreach(folder ${CMAKE_BINARY_DIR}/made ${CMAKE_SOURCE_DIR}/data $ENV{HOME}/go)
            file(WRITE ${folder}/file "")
            execute_process(COMMAND chmod a-w ${folder})
        endforeach()
    """
    source = write_tree(project(tmp_path / "p", cmake), {"data/kept": ""})
    for answer in (1, 2):
        options = (*OLD_GLIBC, f"-DANSWER={answer}", "--no-test", "-o", tmp_path)
        result = as_stranger("wheel", source, *options, BUILDKIT_HOME=Context().home)
        assert result.returncode == 0, result.stderr


def test_read_only_folders_do_not_stop_pruning(tmp_path):
    tree = write_tree(tmp_path / f"builds/tiny{KEY}", {"a/b/file": ""})
    (tree / "a/b").chmod(0)
    (tree / "a").chmod(0o500)
    assert as_stranger("cache", "prune", BUILDKIT_HOME=tmp_path).returncode == 0
    assert not tree.exists()


@pytest.mark.parametrize("everything", [False, True])
def test_pruning_to_a_size_trims_the_compiler_cache(tmp_path, everything):
    files = {f"ccache/a/b/{age}{'0' * 30}": "x" * 1_000_000 for age in range(3)}
    write_tree(tmp_path, files | {"ccache/a/b/stats": "", ".ccache.in-use": ""})
    for date, name in enumerate(files):
        os.utime(tmp_path / name, (date, date))
    os.utime(tmp_path / "ccache", (0, 0))
    (freed,) = prune_cache(context=Context(tmp_path), max_bytes=1_500_000, everything=everything)
    assert freed.path == tmp_path / "ccache"
    assert sorted(file.name[0] for file in freed.path.glob("a/b/*")) == ["2", "s"]
