"""`buildkit build` on a plain CMake project."""

import subprocess

import pytest

from buildkit import InputError, build_library, plan_wheel
from tests.support.builds import OLD_GLIBC
from tests.support.elf import tool
from tests.support.projects import C_PROJECT, write_tree

pytestmark = pytest.mark.toolchain

PROJECT = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(answer C)
        find_package(OpenMP REQUIRED)
        add_library(answer SHARED answer.c)
        set_target_properties(answer PROPERTIES VERSION 1.2.3 SOVERSION 1)
        target_link_libraries(answer PRIVATE OpenMP::OpenMP_C)
        install(TARGETS answer DESTINATION lib)
        install(FILES answer.h DESTINATION include)
    """,
    "answer.h": "int answer(void);\n",
    "answer.c": """
        int answer(void) {
            int sum = 0;
            #pragma omp parallel num_threads(2) reduction(+ : sum)
            sum += 21;
            return sum;
        }
    """,
}


def test_the_folder_stands_alone_and_a_rebuild_keeps_the_users_files(tmp_path, context, events):
    project = write_tree(tmp_path / "answer", PROJECT)
    built = build_library(project, "manylinux_2_17", output=project / "dist", context=context)
    assert built.path == project / "dist/libanswer"
    assert "libanswer.so.1" in built.build.test.output
    assert not [each.message for each in events if "libanswer-0" in each.message]
    libraries = {each.name: each.is_symlink() for each in (built.path / "lib").iterdir()}
    assert libraries == {
        "libanswer.so": True,
        "libanswer.so.1": False,
        "libanswer.so.1.2.3": True,
        "libgomp.so.1": False,
    }
    program, main = tmp_path / "main", "#include <answer.h>\nint main() { return answer(); }"
    search = (f"-I{built.path}/include", f"-L{built.path}/lib", f"-Wl,-rpath,{built.path}/lib")
    tool("gcc", "-xc", "-", "-o", program, *search, "-lanswer", stdin=main)
    assert subprocess.run([program]).returncode == 42

    (built.path / "lib/mine.txt").write_text("mine")
    cmake = project / "CMakeLists.txt"
    cmake.write_text(cmake.read_text().replace("1.2.3", "1.2.4"))
    build_library(project, "manylinux_2_17", output=project / "dist", test=False, context=context)
    assert (built.path / "lib/mine.txt").exists()
    assert not (built.path / "lib/libanswer.so.1.2.3").is_symlink()
    assert not [each for each in events if "prebuilt" in each.message]  # dist is not source

    options = {"output": project / "dist", "test": False}
    before = (built.path / "lib/libanswer.so.1").read_bytes()
    other = build_library(project, "manylinux_2_28", **options)
    assert other.path == project / "dist/manylinux_2_28/libanswer"
    assert (built.path / "lib/libanswer.so.1").read_bytes() == before

    (header := built.path / "include/answer.h").write_text("// edited")
    with pytest.raises(InputError, match=r"answer\.h would be replaced"):
        build_library(project, "manylinux_2_17", **options)
    assert header.read_text() == "// edited"


def test_two_builds_are_reported(cli, tmp_path):
    write_tree(tmp_path, {name: C_PROJECT[name] for name in ("CMakeLists.txt", "tiny.c")})
    result = cli("build", ".", *OLD_GLIBC, "--verify-reproducible", "--no-test", cwd=tmp_path)
    assert "reproducible: the same in two builds" in result.stdout, result.stderr


def test_a_folder_of_the_users_is_not_written_into(cli, tmp_path):
    project = write_tree(tmp_path / "libanswer", PROJECT)
    result = cli("build", project, *OLD_GLIBC, "-o", tmp_path)
    assert (result.returncode, "buildkit did not write it" in result.stderr) == (2, True)


def test_a_project_that_installs_no_shared_library(cli, tmp_path):
    cmake = "cmake_minimum_required(VERSION 3.18)\nproject(a C)\nadd_library(a answer.c)\n"
    project = write_tree(tmp_path / "answer", PROJECT | {"CMakeLists.txt": cmake})
    result = cli("build", project, *OLD_GLIBC, "-o", tmp_path / "dist")
    assert (result.returncode, "BUILD_SHARED_LIBS" in result.stderr) == (4, True)


def test_recipes_answer_to_their_librarys_name(cli):
    assert "catboostmodel" in plan_wheel("libcatboostmodel", as_library=True).recipe.cmake.targets
    assert "name:     xgboost" in cli("build", "libxgboost", "--dry-run").stdout
    with pytest.raises(InputError, match=r"no \[library\] table"):
        plan_wheel("lightgbm", as_library=True)
