"""Cross builds for another CPU, and the tools that run during them."""

import json
import re
from pathlib import Path

import pytest

from buildkit import Context, InputError, load_profile, plan_wheel
from buildkit.binary.read import wheel_binaries
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from tests.support.builds import OLD_GLIBC, build, evaluate, new_home
from tests.support.confinement import confined_cli
from tests.support.projects import C_PROJECT, write_cxx_project, write_recipe, write_tree
from tests.support.wheels import write_profile

pytestmark = pytest.mark.toolchain

ARM = ("--profile", "manylinux_2_28-aarch64", "--python", "3.13")

# The generator tells which CPU it ran on. A cross build wants it in TOOLS, as catboost's does.
WITH_GENERATOR = C_PROJECT | {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(tiny C)
        message(STATUS "Cross: ${CMAKE_CROSSCOMPILING}, with ${LIBRARY}")
        add_executable(generator EXCLUDE_FROM_ALL generator.c)
        set(run generator)
        if(CMAKE_CROSSCOMPILING)
          set(run "${TOOLS}/generator")
        endif()
        add_custom_command(OUTPUT tiny.c COMMAND ${run} > tiny.c DEPENDS ${run})
        add_library(tiny SHARED "${CMAKE_BINARY_DIR}/tiny.c")
        install(TARGETS tiny DESTINATION tiny)
    """,
    "generator.c": """
        #include <stdio.h>
        #ifndef __x86_64__
        #error built for the target
        #endif
        int main(void) { puts("int answer(void) { return 8664; }"); return 0; }
    """,
}
del WITH_GENERATOR["tiny.c"]
RECIPE = {
    "recipe.toml": """
        cmake.defines = { LIBRARY = "the library" }

        [cross]
        cmake.defines = { TOOLS = "{tools}" }
        tools = { generator = "generator" }
        for_tools.cmake.defines = { LIBRARY = "nothing" }
    """,
    "tuning.toml": 'versions = ["@VERSION@"]\ntools = ["generator"]\n',
}


@pytest.fixture(scope="module")
def cxx_wheel(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cxx")
    return build(cli, write_cxx_project(folder / "project"), *ARM, "-o", folder)


def test_cxx_gets_the_targets_suffix_and_tags_and_runs_under_qemu(cli, cxx_wheel):
    assert "-cp313-cp313-manylinux_2_" in cxx_wheel["path"]
    binaries = wheel_binaries(Path(cxx_wheel["path"]))
    assert "tiny/_tiny.cpython-313-aarch64-linux-gnu.so" in binaries
    assert {each.machine for each in binaries.values()} == {"aarch64"}
    assert "for aarch64, under qemu" in cxx_wheel["test"]["summary"]
    child = "['python', '-c', 'import os; print(os.uname().machine)']"
    calls = f"tiny.report(), __import__('subprocess').check_output({child})"
    assert evaluate(cli, cxx_wheel, calls, *ARM) == r"('thrown', 3, 28) b'aarch64\n'"


def test_the_weaker_check_runs_under_qemu_too(cxx_wheel):
    result = confined_cli("test", cxx_wheel["path"], *ARM, "--format", "json")
    report = json.loads(result.stdout)
    assert (report["passed"], report["isolation"]) == (True, "weak"), report["output"]


def test_tools_are_built_for_this_machine_once_and_shared_with_other_profiles(cli, tmp_path):
    env, recipe = write_recipe(tmp_path, WITH_GENERATOR, RECIPE), tmp_path / "recipe"
    first = build(cli, recipe, *ARM, "-o", tmp_path, env=env)
    assert "generator are built for this machine" in first["stderr"]
    configured = re.findall("-- Cross: (.*)", Path(first["log"]).read_text())
    assert configured == ["FALSE, with nothing", "TRUE, with the library"]
    assert evaluate(cli, first, "tiny.answer()", *ARM) == "8664"
    older = write_profile(tmp_path, '[libc]\nversion = "2.17"', "manylinux_2_28-aarch64")
    for options in (("--profile", older, "--python", "3.13"), OLD_GLIBC):
        again = build(cli, recipe, *options, "--no-test", "-o", tmp_path, env=env)
        assert "generator.c" not in Path(again["log"]).read_text()


def test_the_build_of_the_tools_cannot_have_patches_or_needs_of_its_own(tmp_path):
    write_recipe(tmp_path, WITH_GENERATOR, {"recipe.toml": "cross.for_tools.needs.disk_mb = 1"})
    with pytest.raises(InputError, match="may have only 'conan' and 'cmake'"):
        plan_wheel(tmp_path / "recipe", "manylinux_2_28-aarch64")


def test_a_missing_emulator_is_named_before_the_build(cli, tmp_path, cxx_wheel):
    env = new_home(tmp_path / "home")
    (toolchains := env["BUILDKIT_HOME"] / "toolchains").mkdir()
    for entry in Context().folder("toolchains").iterdir():
        if "qemu" not in entry.name and entry.is_dir():
            (toolchains / entry.name).symlink_to(entry)
    project = write_tree(tmp_path / "project", C_PROJECT)
    result = cli("wheel", project, *ARM, "--offline", "-o", tmp_path, env=env)
    assert (result.returncode, "need the emulator qemu-aarch64" in result.stderr) == (3, True)
    assert "Compiling" not in result.stderr


def test_a_sysroot_or_compiler_for_another_cpu_is_named(tmp_path):
    def plan(settings, source="lightgbm"):
        return plan_wheel(source, write_profile(tmp_path, settings, "manylinux_2_28-aarch64"))

    of_x86 = get_sysroot(Context(), choose_sysroot(load_profile("manylinux_2_17"))).root
    with pytest.raises(InputError, match="glibc for x86_64, and the profile is for glibc on aarch"):
        plan(f'[libc]\nsysroot = "{of_x86}"')
    with pytest.raises(InputError, match="does not compile for aarch64"):
        plan('[compiler]\ncc = "gcc"\ncxx = "g++"')
    assert plan('[libc]\nkind = "musl"\nversion = "1.2"').libc.kind == "musl"
    with pytest.raises(InputError, match="cannot be simulated"):
        plan("[limits]\nlast_syscall = 334")
    with pytest.raises(InputError, match="builds only for x86_64"):
        plan("", "catboost")
