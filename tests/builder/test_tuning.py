"""A recipe's tuning, on a project that shows in its answers how it was compiled."""

import json
import re
import shutil
from pathlib import Path
from uuid import uuid4

import pytest

from buildkit import Context, InputError, plan_wheel
from buildkit.builder import planning
from buildkit.core.ledger import Input
from tests.support import servers
from tests.support.builds import OLD_GLIBC, build, evaluate
from tests.support.projects import C_PROJECT, write_recipe, write_tree

pytestmark = pytest.mark.toolchain

LEVEL = "#ifdef __OPTIMIZE__\n#define OPTIMISED 1\n#else\n#define OPTIMISED 0\n#endif\n"
PROJECT = C_PROJECT | {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(tiny C CXX)
        include_directories(include)
        add_subdirectory(parts)
        add_executable(generator generator.cpp)
        add_custom_command(OUTPUT generated.cpp COMMAND generator > generated.cpp DEPENDS generator)
        add_library(tiny SHARED tiny.cpp generated.cpp special.cpp plain.c)
        set_source_files_properties(special.cpp PROPERTIES COMPILE_OPTIONS -mavx)
        target_link_libraries(tiny parts vendored)
        install(TARGETS tiny DESTINATION tiny)
    """,
    "include/common.h": f"#pragma once\n#include <map>\n{LEVEL}#define COMMON 1\n",
    "generator.cpp": LEVEL
    + '#include <cstdio>\nint main() { printf("int tool() { return %d; }", OPTIMISED); }',
    "plain.c": "int plain;",
    "special.cpp": "#ifdef COMMON\n#error it has other flags than the header\n#endif",
    "tiny.cpp": """
        #ifdef COMMON
        const int precompiled = COMMON;
        #else
        const int precompiled = 0;
        #endif
        #include <common.h>
        int tool(), a(), b(), c(), used();
        extern "C" int answer(int question) {
            int answers[] = {OPTIMISED, tool(), precompiled, a(), b(), c(), used()};
            return answers[question];
        }
    """,
    "parts/CMakeLists.txt": """
        add_library(parts STATIC a.cpp b.cpp c.cpp)
        add_library(vendored STATIC used.cpp unused.cpp spare.cpp)
    """,
    **{f"parts/{name}.cpp": f"int {name}() {{ return __INCLUDE_LEVEL__; }}" for name in "abc"},
    "parts/used.cpp": "int used() { return 7; }",
    "parts/spare.cpp": "int spare() { return 9; }",
    "parts/unused.cpp": "int unused() { return 8; }",
}
TUNING = """
    versions = ["@VERSION@"]
    unoptimised = ["gen*"]
    tools = ["generator"]
    only.vendored = ["used.cpp", "spare.cpp"]
    omit.vendored = ["spare.*"]
    unity = [{ targets = ["parts"], batch = 2, alone = ["parts/b.cpp"] }]
    precompiled = [{ targets = ["tiny"], like = "tiny", headers = ["common.h"] }]
"""
ANSWERS = "[tiny.answer(question) for question in range(7)]"


def compiled(wheel):
    lines = Path(wheel["log"]).read_text().splitlines()
    return {line.rpartition("/")[2].removesuffix(".o") for line in lines if "] Building" in line}


def test_each_setting_applies_and_one_flag_turns_them_off(cli, tmp_path):
    options = {"env": write_recipe(tmp_path, PROJECT, {"tuning.toml": TUNING}), "cwd": tmp_path}
    tuned = build(cli, "recipe", *OLD_GLIBC, "--no-test", **options)
    assert evaluate(cli, tuned, ANSWERS, *OLD_GLIBC) == "[1, 0, 1, 1, 0, 1, 7]"
    assert "generator.cpp" in compiled(tuned)
    assert not {"unused.cpp", "spare.cpp"} & compiled(tuned)

    second_profile = build(cli, "recipe", "--profile", "manylinux_2_28", "--no-test", **options)
    assert "generator.cpp" not in compiled(second_profile)
    assert evaluate(cli, second_profile, ANSWERS) == "[1, 0, 1, 1, 0, 1, 7]"

    plain = build(cli, "recipe", *OLD_GLIBC, "--no-test", "--no-tuning", **options)
    assert evaluate(cli, plain, ANSWERS, *OLD_GLIBC) == "[1, 1, 0, 0, 0, 0, 7]"
    assert "unused.cpp" in compiled(plain)


def test_a_variable_drops_only_what_depends_on_the_link(cli, tmp_path):
    """It links a source that was left out, and a library that only a tool needed."""
    cmake = """
        add_library(generic STATIC generic.cpp)
        target_link_libraries(generator generic)
        if(MORE)
          target_link_libraries(parts $<$<BOOL:ON>:generic>)
        else()
          add_library(optional STATIC generic.cpp)
        endif()
    """
    more = "int unused(), generic(); int used() { return 10 * unused() + generic(); }"
    project = PROJECT | {
        "CMakeLists.txt": PROJECT["CMakeLists.txt"].replace("parts vendored", "vendored parts")
        + cmake,
        "generic.cpp": LEVEL + "int generic() { return OPTIMISED; }",
        "parts/used.cpp": more,
    }
    absent = '{ targets = ["parts"], like = "optional", headers = ["map"] }, '
    tuning = TUNING.replace("precompiled = [", f"precompiled = [{absent}")
    options = {"env": write_recipe(tmp_path, project, {"tuning.toml": tuning}), "cwd": tmp_path}
    wheel = build(cli, "recipe", *OLD_GLIBC, "--no-test", "-DMORE=ON", **options)
    assert evaluate(cli, wheel, ANSWERS, *OLD_GLIBC) == "[1, 0, 1, 1, 0, 1, 81]"
    summary = cli("wheel", "recipe", *OLD_GLIBC, "--no-test", "-DMORE=ON", **options).stdout
    assert "tuned: yes, but without 'only', 'omit', 'tools'" in summary


def test_a_variable_that_breaks_a_batch_is_told_of_no_tuning(cli, tmp_path):
    cmake = "if(MORE)\ntarget_sources(parts PRIVATE d.cpp e.cpp)\nendif()"
    project = PROJECT | dict.fromkeys(["d.cpp", "e.cpp"], "static int twice() { return 2; }")
    project["CMakeLists.txt"] += cmake
    tuning = 'versions = ["@VERSION@"]\nunity = [{ targets = ["parts"], batch = 9 }]'
    options = {"env": write_recipe(tmp_path, project, {"tuning.toml": tuning}), "cwd": tmp_path}
    result = cli("wheel", "recipe", *OLD_GLIBC, "--no-test", "-DMORE=ON", **options)
    assert (result.returncode, "Try --no-tuning" in result.stderr) == (4, True)


def test_profiles_side_by_side_build_the_tools_once(cli, tmp_path):
    project = PROJECT | {"plain.c": f'const char* unseen = "{uuid4()}";'}
    options = {"env": write_recipe(tmp_path, project, {"tuning.toml": TUNING}), "cwd": tmp_path}
    targets = (*OLD_GLIBC, "--profile", "manylinux_2_28", "-j2")
    result = cli("wheel", "recipe", *targets, "--no-test", "--format", "json", **options)
    wheels = json.loads(result.stdout)["wheels"]
    assert sorted("generator.cpp" in compiled(each) for each in wheels) == [False, True]


def test_named_batches_start_in_their_order_and_before_the_rest(cli, tmp_path):
    batches = '[["vendored.cpp"], ["c.cpp"], ["parts/a.cpp", "absent.cpp"]]'
    tuning = f'versions = ["@VERSION@"]\nunity = [{{ targets = ["parts"], batches = {batches} }}]'
    env = write_recipe(tmp_path, PROJECT, {"tuning.toml": tuning})
    wheel = build(cli, "recipe", *OLD_GLIBC, "--no-test", "-j1", env=env, cwd=tmp_path)
    started = re.findall(r"Building .*parts\.dir/(?:.*/)?(.+)\.o", Path(wheel["log"]).read_text())
    assert started[:3] == ["buildkit-parts-batch-1.cpp", "buildkit-parts-batch-2.cpp", "b.cpp"]
    assert evaluate(cli, wheel, ANSWERS, *OLD_GLIBC) == "[1, 1, 0, 1, 0, 1, 7]"


@pytest.mark.parametrize("first", [[], ["tiny"]])
def test_a_first_target_starts_before_its_libraries(cli, tmp_path, first):
    tuning = f'versions = ["@VERSION@"]\nearly_generators = true\nfirst = {first}'
    layers = """
        set(above parts)
        foreach(depth RANGE 9)
          add_library(layer${depth} STATIC plain.c)
          target_link_libraries(${above} layer${depth})
          set(above layer${depth})
        endforeach()
    """
    project = PROJECT | {"CMakeLists.txt": PROJECT["CMakeLists.txt"] + layers}
    env = write_recipe(tmp_path, project, {"tuning.toml": tuning})
    wheel = build(cli, "recipe", *OLD_GLIBC, "--no-test", "-j1", env=env, cwd=tmp_path)
    log = Path(wheel["log"]).read_text()
    assert (log.index("tiny.dir/tiny.cpp.o") < log.index("layer9.dir/plain.c.o")) == bool(first)
    assert evaluate(cli, wheel, ANSWERS, *OLD_GLIBC) == "[1, 1, 0, 0, 0, 0, 7]"


@pytest.mark.parametrize("early", ["true", "false"])
def test_an_early_generator_waits_for_its_tool_and_no_library(cli, tmp_path, early):
    tuning = f'versions = ["@VERSION@"]\nearly_generators = {early}'
    env = write_recipe(tmp_path, PROJECT, {"tuning.toml": tuning})
    wheel = build(cli, "recipe", *OLD_GLIBC, "--no-test", env=env, cwd=tmp_path)
    folder = re.search(r"written to: (.*)", Path(wheel["log"]).read_text())[1]
    rules = Path(folder, "build.ninja").read_text()
    waits_for = re.search(r"^build generated\.cpp .*: (.*)", rules, re.MULTILINE)[1].split()
    assert "generator" in waits_for
    assert ("parts/libparts.a" in waits_for) == (early == "false")


def test_a_lock_from_when_a_variable_turned_it_off_still_holds(tmp_path):
    files = {"tuning.toml": 'versions = ["@VERSION@"]\npatches = ["a.patch"]', "a.patch": ""}
    write_recipe(tmp_path, PROJECT, files)
    settings = plan_wheel(tmp_path / "recipe", defines={"A": "1"}).settings
    profile = Input("profile", "host", "host", "gcc 14, glibc 2.34", "0")
    for pins, tuned in (([], False), ([Input("patch", "tiny", "a.patch", "", "0")], True)):
        plan = planning.make_plan(Context(), settings, pins=frozenset([profile, *pins]))
        assert (bool(plan.tuning), bool(plan.patches)) == (tuned, tuned)


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_ccache_keeps_tuned_files_until_their_header_changes(cli, tmp_path, family):
    write_tree(tmp_path, {"p.toml": f'extends = "manylinux_2_17"\ncompiler.family = "{family}"'})
    changed = PROJECT | {"include/common.h": PROJECT["include/common.h"].replace("N 1", "N 2")}

    def run(name, project):
        env = write_recipe(tmp_path / name, project, {"tuning.toml": TUNING})
        options = ("--profile", tmp_path / "p.toml", "--no-test")
        return build(cli, "recipe", *options, env=env, cwd=tmp_path / name)

    run("first", PROJECT)
    assert run("in-another-folder", PROJECT)["timing"]["cache"]["misses"] == 0
    assert evaluate(cli, run("changed", changed), "tiny.answer(2)") == "2"


def test_an_unoptimised_header_is_passed_over_by_shipped_targets(cli, tmp_path):
    """The variable ships `generic`, which otherwise only the tool needs."""
    cmake = """
        add_library(generic STATIC generic.cpp)
        target_link_libraries(generator generic)
        if(MORE)
          target_link_libraries(tiny generic)
        endif()
    """
    project = PROJECT | {"CMakeLists.txt": PROJECT["CMakeLists.txt"] + cmake, "generic.cpp": ""}
    for_tools = '{ targets = ["gen*", "tiny"], like = "generator", headers = ["map"] }, '
    tuning = TUNING.replace("precompiled = [", f"precompiled = [{for_tools}")
    write_tree(tmp_path, {"p.toml": 'extends = "manylinux_2_17"\ncompiler.family = "clang"'})
    options = {"env": write_recipe(tmp_path, project, {"tuning.toml": tuning}), "cwd": tmp_path}
    wheel = build(cli, "recipe", "--profile", "p.toml", "--no-test", "-DMORE=ON", **options)
    assert evaluate(cli, wheel, ANSWERS) == "[1, 0, 1, 1, 0, 1, 7]"


def test_a_shared_tool_needs_no_precompiled_header(cli, tmp_path):
    """The header lies in a folder that the tool knows only from a library that it links."""
    cmake = "add_library(helper INTERFACE)\ntarget_include_directories(helper INTERFACE helper)\n"
    project = PROJECT | {
        "CMakeLists.txt": f"{PROJECT['CMakeLists.txt']}{cmake}"
        "target_link_libraries(generator helper)\ntarget_link_libraries(parts helper)",
        "helper/helper.h": "#pragma once",
    }
    group = '{ targets = ["generator"], like = "parts", headers = ["helper.h"] }'
    tuning = f'versions = ["@VERSION@"]\ntools = ["generator"]\nprecompiled = [{group}]'
    options = {"env": write_recipe(tmp_path, project, {"tuning.toml": tuning}), "cwd": tmp_path}
    for base in ("manylinux_2_17", "manylinux_2_28"):
        write_tree(tmp_path, {"p.toml": f'extends = "{base}"\ncompiler.family = "clang"'})
        wheel = build(cli, "recipe", "--profile", "p.toml", "--no-test", **options)
    assert "generator.cpp" not in compiled(wheel)


def test_the_bytes_are_the_same_where_ccache_steps_aside(cli, tmp_path, other_home):
    """It does so when a header is touched meanwhile. The compiler then gets absolute paths."""
    project = PROJECT | {"parts/a.cpp": "const char* place = __FILE__; int a() { return 1; }"}
    env = write_recipe(tmp_path, project, {"tuning.toml": TUNING})
    write_tree(other_home["BUILDKIT_HOME"], {"ccache/ccache.conf": "disable = true\n"})
    usual, aside = (
        build(cli, "recipe", *OLD_GLIBC, "--no-test", env=each, cwd=tmp_path)
        for each in (env, env | other_home)
    )
    assert aside["timing"]["cache"] == {"hits": 0, "shared_hits": 0, "misses": 0}
    assert aside["sha256"] == usual["sha256"]


def test_another_machine_gets_every_tuned_file_from_a_shared_cache(cli, tmp_path, other_home):
    env = write_recipe(tmp_path, PROJECT, {"tuning.toml": TUNING})
    with servers.redis(tmp_path / "redis") as redis:
        arguments = ("recipe", *OLD_GLIBC, "--no-test", "--compiler-cache", redis.address)
        first = build(cli, *arguments, env=env, cwd=tmp_path)
        second = build(cli, *arguments, env=env | other_home, cwd=tmp_path)
    counts = second["timing"]["cache"]
    assert (counts["misses"], counts["shared_hits"] >= 8) == (0, True)
    assert second["sha256"] == first["sha256"]


def test_only_the_tested_archive_is_tuned(tmp_path):
    write_recipe(tmp_path, PROJECT, {"tuning.toml": TUNING})
    recipe, (sdist,) = tmp_path / "recipe", (tmp_path / "index").iterdir()
    assert plan_wheel(recipe).tuning
    assert plan_wheel(recipe, tree=sdist).tuning
    assert not plan_wheel(f"{recipe}==99").tuning
    assert not plan_wheel(recipe, defines={"CMAKE_PROJECT_INCLUDE": "own.cmake"}).tuning
    own_unity = plan_wheel(recipe, defines={"CMAKE_UNITY_BUILD": "ON"})
    assert own_unity.untuned == ("only", "omit", "tools", "unity")
    flagged = write_tree(tmp_path, {"p.toml": 'extends = "host"\nflags.cxx = ["-g"]'}) / "p.toml"
    assert plan_wheel(recipe, flagged).untuned == ("only", "omit", "tools")
    shutil.unpack_archive(sdist, tmp_path / "unpacked")
    assert not plan_wheel(recipe, tree=next((tmp_path / "unpacked").iterdir())).tuning
    write_tree(recipe, {"tuning.toml": 'versions = ["0.1"]'})
    assert not plan_wheel(recipe).tuning


@pytest.mark.parametrize(
    ("line", "expected"),
    [("unoptimized = []", "Did you mean 'unoptimised'"), ('unoptimised = ["a)"]', "bad value")],
)
def test_a_mistake_in_the_file_is_located(tmp_path, line, expected):
    write_recipe(tmp_path, PROJECT, {"tuning.toml": f"versions = []\n{line}"})
    with pytest.raises(InputError, match=rf"(?s)tuning\.toml:2: .*{expected}"):
        plan_wheel(tmp_path / "recipe", context=Context(tmp_path / "home"))


@pytest.mark.parametrize("recipe", ["catboost", "xgboost"])
def test_the_built_in_recipes_are_tuned(cli, recipe):
    result = cli("wheel", recipe, "--dry-run", "--format", "json")
    assert json.loads(result.stdout)["plans"][0]["tuned"]
