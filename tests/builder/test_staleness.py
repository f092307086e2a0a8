"""After any change, a build gives what a clean one would."""

import os
import random
import shutil
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buildkit import Context, build_wheel
from buildkit.builder.source import tree as source_tree
from buildkit.core.files import file_digest, remove_tree
from tests.support.backends import by_command
from tests.support.builds import OLD_GLIBC, build_all, call, contents
from tests.support.elf import tool
from tests.support.projects import C_PROJECT, snapshot, write_tree

LONG_AGO = (1e9, 1e9)
# Each of these is a way in which CMake or Ninja remembers too much.
FORGETFUL = """
    cmake_minimum_required(VERSION 3.18)
    project(tiny C)
    include(CheckIncludeFile)
    set(CMAKE_REQUIRED_INCLUDES ${CMAKE_SOURCE_DIR}/early)
    check_include_file(optional.h HAS_OPTIONAL)
    file(GLOB sources *.c)
    file(STRINGS number.txt number)
    add_library(tiny SHARED ${sources})
    target_include_directories(tiny PRIVATE early late)
    target_compile_definitions(tiny PRIVATE "ANSWER=${number}+VALUE+0${HAS_OPTIONAL}")
    file(COPY data DESTINATION ${CMAKE_BINARY_DIR})
    install(DIRECTORY ${CMAKE_BINARY_DIR}/data DESTINATION tiny)
    install(TARGETS tiny DESTINATION tiny)
"""
TEMPLATES = {
    "number.txt": "{}\n",
    "late/value.h": "#define VALUE {}\n",
    "early/value.h": "#define VALUE 1{}\n",
    "early/optional.h": "// {}\n",
    "more.c": "int more = {};\n",
    "data/more.txt": "{}",
    "tiny/more.py": "more = {}\n",
}
ABI3 = '[tool.scikit-build]\nwheel.py-api = "cp311"\n'
OVERRIDE = '[[tool.cibuildwheel.overrides]]\nselect = "cp313-*"\nenvironment = "A=1"\n'
ALWAYS_THERE = ("number.txt", "late/value.h")


def write_as_tar_does(folder, files):
    write_tree(folder, files)
    for name in files:
        os.utime(folder / name, LONG_AGO)


@pytest.mark.toolchain
def test_random_edits_give_what_a_clean_build_gives(tmp_path):
    def built(folder):
        files = contents(build_wheel(folder, "manylinux_2_17", test=False, output=tmp_path).path)
        return {name: each for name, each in files.items() if ".dist-info/" not in name}

    chance, tree = random.Random(14), tmp_path / "tree"
    source = '#include "value.h"\n' + C_PROJECT["tiny.c"]
    write_tree(tree, C_PROJECT | {"CMakeLists.txt": FORGETFUL, "tiny.c": source, "data/a": ""})
    write_tree(tree, {name: text.format(1) for name, text in TEMPLATES.items()})
    built(tree)
    for number in range(2, 5):
        for name in chance.sample(sorted(TEMPLATES), 4):
            if name not in ALWAYS_THERE and (tree / name).exists() and chance.random() < 0.7:
                (tree / name).unlink()
            else:
                write_as_tar_does(tree, {name: TEMPLATES[name].format(number)})
        assert built(tree) == built(shutil.copytree(tree, tmp_path / f"clean-{number}"))


@pytest.mark.toolchain
def test_a_header_and_an_archive_outside_the_tree_with_an_old_date(tmp_path):
    cmake = f"""
        target_include_directories(tiny PRIVATE "{tmp_path}/outside")
        target_link_libraries(tiny "{tmp_path}/outside/libdep.a")
    """
    source = '#include "dep.h"\nint dep(void); int answer(void) { return TENS + dep(); }'
    changes = {"CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + cmake, "tiny.c": source}
    tree, outside = write_tree(tmp_path / "tree", C_PROJECT | changes), tmp_path / "outside"
    for number in (1, 2):
        files = {"dep.h": f"#define TENS {number}0", "dep.c": f"int dep() {{ return {number}; }}"}
        write_as_tar_does(outside, files)
        tool("gcc", "-c", "-fPIC", outside / "dep.c", "-o", outside / "dep.o")
        tool("ar", "r", outside / "libdep.a", outside / "dep.o")
        os.utime(outside / "libdep.a", LONG_AGO)
        wheel = build_wheel(
            tree, "manylinux_2_17", test=False, output=tmp_path, allow_host_compiler=True
        )
        assert call(wheel.path, "answer()") == 11 * number


@pytest.mark.toolchain
def test_an_outside_header_counts_with_a_backend_that_keeps_no_list_of_headers(tmp_path):
    source = f'#include "{tmp_path}/it is/dep.h"\nint answer(void) {{ return NUMBER; }}'
    tree = write_tree(tmp_path / "tree", by_command("cc", source))
    for number in (1, 2):
        write_as_tar_does(tmp_path, {"it is/dep.h": f"#define NUMBER {number}"})
        wheel = build_wheel(tree, "manylinux_2_17", test=False, output=tmp_path)
        assert call(wheel.path, "answer()") == number


@pytest.mark.toolchain
@pytest.mark.parametrize("reader", ["python", "shell", "cmake"])
def test_a_file_that_a_script_reads_from_outside_is_an_input(tmp_path, reader):
    number, source = tmp_path / "out side/number", "int answer(void) { return NUMBER; }"
    if reader == "cmake":
        cmake = f'file(READ "{number}" N)\ntarget_compile_definitions(tiny PRIVATE NUMBER=${{N}})'
        files = C_PROJECT | {"tiny.c": source}
        files["CMakeLists.txt"] = f"{dedent(files['CMakeLists.txt'])}\n{cmake}"
    elif reader == "shell":
        files = by_command(f'cc -DNUMBER=$(cat "{number}")', source)
    else:  # by a path that no file spells out
        files = by_command("cc", '#include "number.h"\n' + source)
        read = f"open(bytes.fromhex({bytes(number).hex()!r})).read()"
        header = f"print('#define NUMBER', {read}, file=open('number.h', 'w'), flush=True)\n"
        files["setup.py"] = header + dedent(files["setup.py"])
    tree, seen = write_tree(tmp_path / "tree", files), []
    for text in "112":
        write_as_tar_does(number.parent, {"number": text})
        wheel = build_wheel(tree, "manylinux_2_17", test=False, output=tmp_path / "dist")
        seen.append((call(wheel.path, "answer()"), wheel.reused))
    assert seen == [(1, False), (1, True), (2, False)]


@pytest.mark.toolchain
@pytest.mark.parametrize("more", ["", OVERRIDE])
def test_one_abi3_wheel_is_delivered_and_tested_on_each_python(cli, tmp_path, more):
    cmake = """
        find_package(Python REQUIRED COMPONENTS Development.SABIModule)
        target_link_libraries(tiny PRIVATE Python::SABIModule)
    """
    changes = {
        "pyproject.toml": C_PROJECT["pyproject.toml"] + ABI3 + more,
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + cmake,
        "tiny.c": "#include <Python.h>\nint answer(void) { return PY_MINOR_VERSION; }",
    }
    tree, pythons = write_tree(tmp_path / "p", C_PROJECT | changes), ("3.11", "3.13")
    options = [f"--python={each}" for each in pythons]
    wheels = build_all(cli, tree, *OLD_GLIBC, *options, "-o", tmp_path)
    assert tuple(each["test"]["python"] for each in wheels) == pythons
    assert {each["sha256"] for each in wheels} == set(map(file_digest, tmp_path.glob("*.whl")))


def copy(folder):
    source_tree.copy_folder(Context(), folder / "tree", folder / "copy")
    return digests(folder)


def digests(folder):
    return source_tree.file_digests(Context(), folder / "tree", folder / "record.json")


NAMES = st.sampled_from(["a", "b", "a/a", "a/b", "b/a/a"])
EDITS = st.tuples(st.sampled_from(["tree", "tree", "copy"]), NAMES, st.sampled_from("xy-"))


@settings(max_examples=40)
@given(st.lists(st.lists(EDITS, max_size=4), max_size=4))
def test_the_copy_follows_any_edits_and_undoes_a_builds_own(rounds):
    with tempfile.TemporaryDirectory() as name:
        (tree := (folder := Path(name)) / "tree").mkdir()
        for edits in rounds:
            for side, file, text in edits:
                for each in filter(Path.is_file, (path := folder / side / file).parents):
                    each.unlink()
                if text == "-" or path.is_dir():
                    remove_tree(path)
                if text != "-":
                    write_as_tar_does(folder / side, {file: text})
            copy(folder)
            moved = {
                tree / it.relative_to(folder / "copy"): text
                for it, text in snapshot(folder / "copy").items()
            }
            assert moved == snapshot(tree)


def test_an_unchanged_tree_is_not_read_again(tmp_path, monkeypatch):
    write_tree(tmp_path / "tree", {f"{n % 7}/{n}.c": str(n) for n in range(50)})
    monkeypatch.setattr(source_tree, "_CLOCK_STEP_NS", 0)
    first = digests(tmp_path)
    monkeypatch.delattr(source_tree, "file_digest")
    assert digests(tmp_path) == first


def test_a_new_tag_changes_a_worktree(tmp_path):
    git = (
        "git",
        "-C",
        tmp_path / "main",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@example.invalid",
    )
    tool("git", "init", "-q", tmp_path / "main")
    tool(*git, "commit", "-q", "--allow-empty", "-m", "first")
    tool(*git, "worktree", "add", "-q", "--detach", tmp_path / "tree")
    before = copy(tmp_path)
    assert copy(tmp_path) == before
    tool(*git, "tag", "v2.0")
    assert copy(tmp_path) != before
    assert tool("git", "-C", tmp_path / "copy", "describe", "--tags") == "v2.0\n"
