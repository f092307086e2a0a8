"""setuptools and meson-python, on tiny projects."""

import json
from ast import literal_eval
from pathlib import Path

import pytest

from buildkit import Context
from buildkit.binary.read import wheel_binaries
from buildkit.builder.runner import with_settings
from tests.support.backends import BARE_SETUP, MESON, WITH_NUMPY
from tests.support.builds import OLD_GLIBC, build, contents, evaluate
from tests.support.projects import write_tree
from tests.support.wheels import write_profile

ARM = ("--profile", "manylinux_2_28-aarch64", "--python", "3.13")
MUSL = ("--profile", "musllinux_1_2", "--python", "3.11")
CHOICES = ("--env", "CFLAGS=-DANSWER=42", "-D", "SIDE=7", "-C", "--build-option=--build-number=3")


@pytest.fixture(scope="module")
def bare(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    project = write_tree(folder / "project", BARE_SETUP)
    return build(cli, project, *OLD_GLIBC, *CHOICES, "-o", folder)


@pytest.mark.toolchain
def test_a_bare_setup_py_gets_the_targets_libc_and_the_users_settings(cli, bare):
    side = "__import__('ctypes').CDLL(tiny.__path__[0] + '/libside.so').side()"
    facts, by_cmake = literal_eval(evaluate(cli, bare, f"(tiny.facts(), {side})", *OLD_GLIBC))
    assert (facts["glibc"], facts["answer"], by_cmake) == (17, 42, 7)
    assert Path(bare["path"]).name.startswith("tiny-1.0-3-")


@pytest.mark.toolchain
def test_it_compiles_through_ccache_and_is_recorded(bare):
    counts = bare["timing"]["cache"]
    assert counts["hits"] + counts["misses"] >= 2
    (sbom,) = (text for name, text in contents(bare["path"]).items() if "/sboms/" in name)
    assert json.loads(sbom)["metadata"]["component"]["bom-ref"] == "pkg:pypi/tiny@1.0"


@pytest.mark.toolchain
def test_no_folder_of_the_cache_is_named_in_it(bare):
    """ccache makes them relative, to whichever folder the compiler runs in."""
    for name, content in contents(bare["path"]).items():
        for sign in (bytes(Context().home), b"/toolchains/", b"/environments/"):
            assert sign not in content, name


@pytest.mark.toolchain
def test_a_cross_build_may_link_numpy_and_import_its_new_module(cli, tmp_path):
    wheel = build(cli, write_tree(tmp_path / "p", WITH_NUMPY), *ARM, "--no-test", "-o", tmp_path)
    assert contents(wheel["path"])["tiny/generated.py"] == b"machine = 'aarch64'\nhalf = 5.0\n"
    assert list(wheel_binaries(Path(wheel["path"]))) == [
        "tiny/_tiny.cpython-313-aarch64-linux-gnu.so"
    ]
    assert [each["name"] for each in wheel["inputs"] if "target: " in each["group"]] == ["numpy"]


@pytest.mark.toolchain
def test_meson_builds_for_musl_with_the_machine_file_and_the_users_options(cli, tmp_path):
    options = (*MUSL, "-C", "setup-args=-Danswer=40", "--no-test", "-o", tmp_path)
    wheel = build(cli, write_tree(tmp_path / "p", MESON), *options)
    facts = literal_eval(evaluate(cli, wheel, "tiny.facts()", *MUSL))
    assert (facts["glibc"], facts["answer"]) == (0, 42)
    assert not any(b"/toolchains/" in each for each in contents(wheel["path"]).values())


@pytest.mark.toolchain
def test_meson_accepts_clang_for_c_and_links_the_cxx_runtime_in(cli, tmp_path):
    meson = MESON["meson.build"].replace("'c')", "'c', 'cpp')", 1)
    files = {
        "meson.build": meson.replace("'tiny.c',", "'tiny.c', 'more.cpp',"),
        "more.cpp": "#include <string>\nstd::string text() { return std::to_string(1.5); }\n",
    }
    profile = write_profile(tmp_path, "compiler.family = 'clang'", "manylinux_2_17")
    project = write_tree(tmp_path / "p", MESON | files)
    wheel = build(cli, project, "--profile", profile, "-o", tmp_path)
    (module,) = wheel_binaries(Path(wheel["path"])).values()
    assert "libstdc++.so.6" not in module.needed


@pytest.mark.toolchain
def test_free_threaded_python(cli, tmp_path):
    project = write_tree(tmp_path / "p", MESON)
    wheel = build(cli, project, *OLD_GLIBC, "--python", "3.14t", "-o", tmp_path)
    assert ("-cp314-cp314t-" in wheel["path"], wheel["test"]["python"]) == (True, "3.14t")


def test_the_users_settings_add_to_our_lists_and_replace_our_single_values():
    ours = {"setup-args": ["--cross-file=x"], "build-dir": "ours", "compile-args": ["-j2"]}
    users = {"setup-args": "-Da=1", "build-dir": "theirs", "compile-args": ("-v", "-j1"), "new": ""}
    assert with_settings(ours, users) == {
        "setup-args": ["--cross-file=x", "-Da=1"],
        "build-dir": "theirs",
        "compile-args": ["-j2", "-v", "-j1"],
        "new": "",
    }
