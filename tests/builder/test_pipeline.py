"""Small projects through the real command, with real compilers, CMake, Conan and the sandbox."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from buildkit.binary.read import wheel_binaries
from tests.support.builds import OLD_GLIBC, build, evaluate
from tests.support.projects import C_PROJECT, snapshot, write_cxx_project, write_tree

pytestmark = pytest.mark.toolchain


def test_cxx17_with_threads_exceptions_openmp_and_conan_runs_on_glibc_2_17(cli, tmp_path):
    project = write_cxx_project(tmp_path / "mon café")
    before = snapshot(project)
    polluted = {"CC": "/bin/false", "CXX": "/bin/false", "CXXFLAGS": "-x", "CMAKE_ARGS": "-x"}
    wheel = build(cli, project, *OLD_GLIBC, "-o", tmp_path / "mes roues", env=polluted)

    assert wheel["test"]["passed"]
    assert evaluate(cli, wheel, "tiny.report()", *OLD_GLIBC) == "('thrown', 3, 17)"
    assert snapshot(project) == before
    binaries = wheel_binaries(Path(wheel["path"]))
    (module,) = (facts for name, facts in binaries.items() if "_tiny" in name)
    (openmp,) = (name for name in module.needed if "gomp" in name)
    assert openmp.startswith("libgomp-")
    assert "libstdc++.so.6" not in module.needed
    assert "__cxa_throw" not in module.exports
    for facts in binaries.values():
        assert all(entry.startswith("$ORIGIN") for entry in (*facts.rpath, *facts.runpath))

    auditwheel = [sys.executable, "-m", "auditwheel", "show", "--json", wheel["path"]]
    verdict = json.loads(subprocess.check_output(auditwheel))
    assert verdict["overall_tag"] in wheel["path"]


def test_the_same_project_built_with_the_hosts_compiler_is_refused(cli, tmp_path):
    profile = """
        extends = "manylinux_2_17"
        libc.sysroot = "/"
        compiler = { cc = "gcc", cxx = "g++" }
    """
    write_tree(tmp_path, {"p.toml": profile})
    project = write_cxx_project(tmp_path / "project")
    result = cli("wheel", project, "--profile", "p.toml", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert "GLIBC_2.3" in result.stderr
    assert list((tmp_path / "dist").iterdir()) == []


def test_clang_in_the_occlum_simulation_for_another_python(cli, tmp_path):
    python = "3.13" if sys.version_info[:2] == (3, 12) else "3.12"
    write_tree(tmp_path, {"p.toml": 'extends = "occlum"\ncompiler.family = "clang"'})
    options = ("--profile", tmp_path / "p.toml", "--python", python)
    wheel = build(cli, write_cxx_project(tmp_path / "project"), *options, "-o", tmp_path)
    assert f"-cp{python.replace('.', '')}-" in wheel["path"]
    assert "simulation" in wheel["test"]["summary"]
    assert evaluate(cli, wheel, "tiny.report()", *options) == "('thrown', 3, 28)"


def test_edits_and_options_always_reach_the_wheel(cli, tmp_path):
    project = write_tree(tmp_path / "project", C_PROJECT | {"tiny/libtiny.so": "old"})

    def answer(*options):
        wheel = build(cli, project, *OLD_GLIBC, "-o", tmp_path, "--no-test", *options)
        assert wheel["test"] is None
        assert zipfile.ZipFile(wheel["path"]).read("tiny/libtiny.so").startswith(b"\x7fELF")
        return evaluate(cli, wheel, "tiny.answer()", *OLD_GLIBC)

    assert answer("-D", "ANSWER=7") == "7"
    assert answer() == "42"
    write_tree(project, {"tiny.c": "int answer(void) { return -ANSWER; }"})
    assert answer("--offline") == "-42"
    write_tree(project, {"CMakeLists.txt": C_PROJECT["CMakeLists.txt"].replace("42", "43")})
    assert answer() == "-43"


def test_nested_builds_and_extra_flags_keep_the_targets_toolchain(cli, tmp_path):
    outer = """
        include(ExternalProject)
        ExternalProject_Add(inner SOURCE_DIR ${CMAKE_SOURCE_DIR}/inner BINARY_DIR inner
                            INSTALL_COMMAND "" BUILD_BYPRODUCTS inner/libinner.a)
        target_link_libraries(tiny ${CMAKE_BINARY_DIR}/inner/libinner.a)
    """
    changes = {
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + outer,
        "tiny.c": "int inner(void); int answer(void) { return inner() + PROFILE + USER; }",
        "inner/CMakeLists.txt": "cmake_minimum_required(VERSION 3.18)\nproject(inner C)\n"
        "add_library(inner STATIC inner.c)",
        "inner/inner.c": "#include <features.h>\nint inner(void) { return __GLIBC_MINOR__; }",
        "p.toml": 'extends = "manylinux_2_17"\nflags.c = ["-DPROFILE=100"]',
    }
    write_tree(tmp_path, C_PROJECT | changes)
    options = ("--profile", "p.toml", "-D", "CMAKE_C_FLAGS=-DUSER=1000", "--no-test")
    wheel = build(cli, ".", *options, cwd=tmp_path)
    assert evaluate(cli, wheel, "tiny.answer()", *OLD_GLIBC) == "1117"


def test_a_project_below_its_cmake_folder_with_its_version_from_git(cli, tmp_path):
    pyproject = """
        [build-system]
        requires = ["scikit-build-core>=0.11", "setuptools-scm"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "tiny"
        dynamic = ["version"]
        [tool.scikit-build]
        cmake.source-dir = ".."
        metadata.version.provider = "scikit_build_core.metadata.setuptools_scm"
        [tool.setuptools_scm]
        root = ".."
    """
    files = {name: C_PROJECT[name] for name in ("CMakeLists.txt", "tiny.c")}
    files |= {"python/tiny/__init__.py": C_PROJECT["tiny/__init__.py"]}
    project = write_tree(tmp_path / "project", files)
    (project / "python/pyproject.toml").write_text(pyproject, newline="\r\n")
    (project / "python/tiny/alias.py").symlink_to("__init__.py")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "first"], ["tag", "v1.1"]):
        subprocess.run([*git, *command], cwd=project, check=True)
    assert "/tiny-1.1-" in build(cli, project / "python", *OLD_GLIBC, "-o", tmp_path)["path"]


def test_a_library_from_a_named_prefix_is_bundled(cli, tmp_path):
    prefix = write_tree(tmp_path / "prefix", {"lib/extra.c": "int extra(void) { return 9; }"})
    compiler = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libextra.so", "extra.c", "-olibextra.so"]
    subprocess.run(compiler, cwd=prefix / "lib", check=True)
    linking = "find_library(EXTRA extra REQUIRED)\ntarget_link_libraries(tiny ${EXTRA})\n"
    changes = {
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + linking,
        "tiny.c": "int extra(void); int answer(void) { return extra(); }",
    }
    project = write_tree(tmp_path / "project", C_PROJECT | changes)
    wheel = build(cli, project, *OLD_GLIBC, "-D", f"CMAKE_PREFIX_PATH={prefix}", "-o", tmp_path)
    assert evaluate(cli, wheel, "tiny.answer()", *OLD_GLIBC) == "9"


def test_an_sdist_with_no_recipe(cli, tmp_path):
    write_tree(tmp_path / "tiny-1.0", C_PROJECT)
    sdist = shutil.make_archive(tmp_path / "tiny-1.0", "gztar", tmp_path, "tiny-1.0")
    result = cli("wheel", sdist, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.splitlines()[0]).parent == tmp_path / "dist"
    assert "==> Compiling" in result.stderr


def test_a_users_recipe_for_another_backend(cli, tmp_path):
    hatch = C_PROJECT["pyproject.toml"].replace("scikit-build-core>=0.11", "hatchling")
    project = C_PROJECT | {"pyproject.toml": hatch.replace("scikit_build_core", "hatchling")}
    recipe = {
        "recipe.toml": """
            name = "tiny"
            smoke_test = "smoke.py"
            cmake = { targets = ["tiny"], defines = { ANSWER = 5 } }
            package.files = { "libtiny.so" = "tiny/libtiny.so" }
            patches = [{ file = "double.patch", when_lacking = "getrusage" }]
        """,
        "smoke.py": "import tiny\nassert tiny.answer() == 10, f'the answer is {tiny.answer()}'\n",
        "double.patch": """
            --- a/tiny.c
            +++ b/tiny.c
            @@ -1 +1 @@
            -int answer(void) { return ANSWER; }
            +int answer(void) { return 2 * ANSWER; }
        """,
    }
    source = write_tree(tmp_path / "source", project)
    arguments = (
        write_tree(tmp_path / "recipe", recipe),
        "--source",
        source,
        "-o",
        tmp_path / "out",
    )
    build(cli, *arguments, "--profile", "occlum")
    earlier = snapshot(tmp_path / "out")

    unpatched = cli("wheel", *arguments, *OLD_GLIBC)
    assert unpatched.returncode == 1
    assert "the answer is 5" in unpatched.stderr
    assert snapshot(tmp_path / "out") == earlier

    without_recipe = cli("wheel", source, "-o", tmp_path / "out")
    assert without_recipe.returncode == 1  # hatchling alone does not run CMake
    assert "libtiny.so: cannot open" in without_recipe.stderr


def test_a_compiler_error_shows_the_step_the_error_and_the_log(cli, tmp_path):
    write_tree(tmp_path, C_PROJECT | {"tiny.c": "int answer(void) { return nonsense; }"})
    result = cli("wheel", ".", *OLD_GLIBC, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (4, "")
    message = result.stderr.partition("error: Compiling")[2]
    assert "tiny.c:1:27: error:" in message.splitlines()[1]
    assert "nonsense" in Path(message.rpartition("log is ")[2].strip()).read_text()


def test_openmp_is_never_dropped_silently(cli, tmp_path):
    optional = C_PROJECT["CMakeLists.txt"] + "find_package(OpenMP)\n"
    write_tree(tmp_path, C_PROJECT | {"CMakeLists.txt": optional})
    write_tree(tmp_path, {"broken/omp.h": "#error this compiler has no OpenMP"})
    arguments = ("wheel", ".", *OLD_GLIBC, "--no-test", "-D", f"CMAKE_C_FLAGS=-I{tmp_path}/broken")
    result = cli(*arguments, cwd=tmp_path)
    assert result.returncode == 4
    assert "without it" in result.stderr
    accepted = cli(*arguments, "-D", "CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON", cwd=tmp_path)
    assert accepted.returncode == 0, accepted.stderr


def test_a_recipe_that_promises_openmp_must_deliver_it(cli, tmp_path):
    write_tree(tmp_path / "source", C_PROJECT)
    write_tree(tmp_path, {"recipe.toml": 'name = "tiny"\ncmake.openmp_option = "USE_OPENMP"'})
    result = cli("wheel", ".", "--source", "source", *OLD_GLIBC, cwd=tmp_path)
    assert result.returncode == 4
    assert "-D USE_OPENMP=OFF" in result.stderr


@pytest.mark.parametrize(
    ("code", "cmake", "advice"),
    [
        ("#include <absent.h>", "", "the compiler cannot find absent.h"),
        ("", "target_link_libraries(tiny absent)", "the linker cannot find the library absent"),
    ],
)
def test_a_real_build_gets_advice_on_what_is_missing(cli, tmp_path, code, cmake, advice):
    files = {
        "tiny.c": f"{code}\n",
        "CMakeLists.txt": f"{C_PROJECT['CMakeLists.txt']}\n{cmake}\nmessage(WARNING harmless)",
    }
    result = cli("wheel", write_tree(tmp_path, C_PROJECT | files), *OLD_GLIBC, cwd=tmp_path)
    assert (result.returncode, advice in result.stderr) == (4, True), result.stderr
    assert not code or f"{tmp_path}/tiny.c:1:" in result.stderr
