"""Rust, Fortran and named libraries, and what a project leaves out or downloads."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from buildkit import BuildFailedError, InputError, UnavailableError, build_wheel, load_profile
from buildkit.binary.read import wheel_binaries
from buildkit.builder.env.libraries import choose_libraries
from tests.support.backends import BINDINGS, FORTRAN, OPTIONAL_YAML, by_command, by_setuptools
from tests.support.builds import OLD_GLIBC, build, contents, evaluate
from tests.support.confinement import confined_cli
from tests.support.projects import C_PROJECT, write_tree
from tests.support.servers import serve_folder
from tests.support.wheels import write_profile

NUMBERED_GCC = min(Path("/usr/bin").glob("gcc-[0-9]*")).name


def components(wheel):
    (sbom,) = (text for name, text in contents(wheel["path"]).items() if "/sboms/buildkit" in name)
    return {each["name"] for each in json.loads(sbom)["components"]}


def bundled(wheel):
    return [Path(name).name for name in wheel_binaries(Path(wheel["path"])) if ".libs/" in name]


@pytest.mark.toolchain
def test_maturin_builds_with_crates_and_without_this_machines_cpu(cli, tmp_path):
    project = write_tree(tmp_path / "p", BINDINGS["maturin"])
    wheel = build(cli, project, *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert evaluate(cli, wheel, "__import__('tiny._tiny').total(40, 2)", *OLD_GLIBC) == "42"
    assert "Rust flags choose the CPU" in wheel["stderr"]
    assert {"rust", "pyo3-ffi"} <= {each["name"] for each in wheel["inputs"]}
    assert "pyo3-ffi" in components(wheel)
    assert "pyo3-build-config" not in components(wheel)  # only the build uses it


@pytest.mark.toolchain
def test_a_rust_that_cannot_be_had_is_refused_with_the_fix(tmp_path):
    project = write_tree(tmp_path / "p", BINDINGS["setuptools-rust"])
    profile = write_profile(tmp_path, 'compiler.rust = "0.1"', "manylinux_2_17")
    with pytest.raises(UnavailableError, match=r"(?s)Rust cannot be had.*rustup target add x86_64"):
        build_wheel(project, profile, test=False, output=tmp_path)


@pytest.mark.toolchain
def test_fortran_gets_its_compiler_and_its_runtime(cli, tmp_path):
    wheel = build(cli, write_tree(tmp_path / "p", FORTRAN), *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert evaluate(cli, wheel, "tiny.total(40, 2)", *OLD_GLIBC) == "42"
    assert any(name.startswith("libgfortran") for name in bundled(wheel))


@pytest.mark.toolchain
def test_a_dropped_extension_fails_with_fixes_that_work(cli, tmp_path):
    options = (write_tree(tmp_path / "p", OPTIONAL_YAML), *OLD_GLIBC, "-o", tmp_path)
    options += ("--no-find-libraries",)
    result = cli("wheel", *options, "--no-test")
    assert (result.returncode, list(tmp_path.glob("*.whl"))) == (4, [])
    said = " ".join(result.stderr.split())
    assert "went on without its extension tiny._tiny" in said
    assert "name it with --native-library libyaml" in said
    assert "pass --allow-missing-extensions" in said

    pure = build(cli, *options, "--no-test", "--allow-missing-extensions")
    assert "tiny._tiny" in json.loads(Path(pure["report"]).read_text())["accepted"][0]
    assert cli("wheel", *options, "--no-test").returncode == 4  # nor is that wheel reused

    test = ("--test-command", "python -c 'import tiny._tiny'")
    wheel = build(cli, *options, "--native-library", "libyaml", *test)
    assert "went on without" not in wheel["stderr"]
    assert [name[:8] for name in bundled(wheel)] == ["libyaml-"]
    assert "libyaml-0" in components(wheel)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "lost",
    [
        "'tiny.b.fast', ['broken.c']",
        "'tiny.other', ['good.c'], extra_compile_args=['--no-such-flag']",
        "'tiny.other', ['good.c'], extra_link_args=['-Wl,--no-such-flag']",
    ],
)
def test_so_does_one_beside_an_extension_that_compiled(tmp_path, lost):
    modules = f"Extension('tiny.a.fast', ['good.c']), Extension({lost}, optional=True)"
    setup = f"from setuptools import *; setup(packages=[], ext_modules=[{modules}])"
    files = {"pyproject.toml": by_setuptools(), "good.c": "int a;", "broken.c": "#error no"}
    project = write_tree(tmp_path / "p", files | {"setup.py": setup})
    with pytest.raises(BuildFailedError, match=r"without its extension tiny\.(b\.fast|other)"):
        build_wheel(project, "manylinux_2_17", test=False, output=tmp_path)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("missing", "command", "source", "is_whole"),
    [
        ("ZLIB", "cc main.c -o tiny/program", "main.c", True),
        ("ZLIB", "true", "main.h", True),
        ("Doxygen", "true", "example.c", True),
        ("ZLIB", "true", "main.c", False),
    ],
)
def test_a_failed_search_counts_only_if_it_may_have_cost_the_compiled_code(
    tmp_path, missing, command, source, is_whole
):
    files = by_command(f"echo '-- Could NOT find {missing} (missing: X)'; {command}; true", "")
    files["setup.py"] = files["setup.py"].replace("*.so", "program")
    del files["tiny.c"]
    project = write_tree(tmp_path / "p", files | {source: "int main(void) { return 0; }"})
    with nullcontext() if is_whole else pytest.raises(BuildFailedError, match="any compiled code"):
        build_wheel(project, "manylinux_2_17", test=False, find_libraries=False, output=tmp_path)


@pytest.mark.toolchain
def test_without_a_sandbox_a_program_from_the_host_compiler_is_refused(tmp_path):
    command = "/usr/bin/gcc -c tiny.c && cc tiny.o -o tiny/program; true"
    files = by_command(command, "int main(void) { return 0; }")
    files["setup.py"] = files["setup.py"].replace("*.so", "program")
    project = write_tree(tmp_path / "p", files)
    result = confined_cli("wheel", project, *OLD_GLIBC, "--no-test", cwd=tmp_path)
    assert result.returncode == 4
    assert "tiny/program holds code from this machine's" in result.stderr


@pytest.mark.toolchain
def test_a_download_while_configuring_is_named(tmp_path, context, events):
    shutil.make_archive(tmp_path / "served/dep", "tar", write_tree(tmp_path / "dep", {"a.h": ""}))

    def fetching(address):
        cmake = f"include(FetchContent)\nFetchContent_Declare(dep URL {address})\n"
        cmake = f"{C_PROJECT['CMakeLists.txt']}{cmake}FetchContent_MakeAvailable(dep)\n"
        project = write_tree(tmp_path / "p", C_PROJECT | {"CMakeLists.txt": cmake})
        return build_wheel(project, "manylinux_2_17", test=False, output=tmp_path, context=context)

    with serve_folder(tmp_path / "served") as site:
        with pytest.raises(UnavailableError, match=f"downloads {site}/gone.tar as it configures"):
            fetching(f"{site}/gone.tar")
        fetching(f"{site}/dep.tar")
    assert any(f"downloads {site}/dep.tar as it configures" in each.message for each in events)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("compiler", "source", "words"),
    [
        ("cc", '#include "/usr/include/zconf.h"', "/usr/include/zconf.h: No such file"),
        (NUMBERED_GCC, "#include <zconf.h>", "zconf.h: No such file"),
        ("echo 'urlopen error, going on'; cc", "#error the real fault", "#error the real fault"),
    ],
)
def test_what_the_build_machine_has_stays_out(tmp_path, compiler, source, words):
    project = write_tree(tmp_path / "p", by_command(compiler, source))
    with pytest.raises(BuildFailedError, match=words):
        build_wheel(project, "manylinux_2_17", test=False, output=tmp_path, find_libraries=False)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("compiler", "source", "words"),
    [
        ("cc", '#include "/usr/include/zconf.h"', "includes /usr/include/zconf.h, which belongs"),
        ("/usr/bin/gcc", "int answer;", "libtiny.so holds code from this machine's /"),
    ],
)
def test_without_a_sandbox_it_is_detected(tmp_path, compiler, source, words):
    project = write_tree(tmp_path / "p", by_command(compiler, source))
    result = confined_cli("wheel", project, *OLD_GLIBC, "--no-test", cwd=tmp_path)
    assert (result.returncode, words in result.stderr) == (4, True), result.stderr


@pytest.mark.toolchain
def test_a_part_from_the_host_compiler_must_be_accepted(tmp_path):
    both = "/usr/bin/gcc -c -fPIC -xc /dev/null -o host.o && cc host.o"
    project = write_tree(tmp_path / "p", by_command(both, "int answer;"))
    options = {"test": False, "output": tmp_path}
    result = confined_cli("wheel", project, *OLD_GLIBC, "--no-test", cwd=tmp_path)
    assert "pass --allow-host-compiler" in result.stderr
    wheel = build_wheel(project, "manylinux_2_17", allow_host_compiler=True, **options)
    assert "holds code from this machine's" in json.loads(wheel.report.read_text())["accepted"][0]


@pytest.mark.toolchain
@pytest.mark.parametrize("way", ["cmake", "python"])
def test_a_locked_build_downloads_nothing_of_its_own(cli, tmp_path, way):
    shutil.make_archive(tmp_path / "served/dep", "tar", write_tree(tmp_path / "dep", {"a.h": ""}))
    with serve_folder(tmp_path / "served") as site:
        cmake = f"include(FetchContent)\nFetchContent_Declare(dep URL {site}/dep.tar)\n"
        cmake = f"{C_PROJECT['CMakeLists.txt']}{cmake}FetchContent_MakeAvailable(dep)\n"
        fetch = f"import urllib.request as r; r.urlopen('{site}/dep.tar')"
        files = {
            "cmake": C_PROJECT | {"CMakeLists.txt": cmake},
            "python": by_command(f'python -c "{fetch}"; cc', "int answer;"),  # which goes on
        }
        options = (write_tree(tmp_path / "p", files[way]), *OLD_GLIBC, "--no-test")
        assert cli("lock", *options, cwd=tmp_path).returncode == 0
        build(cli, *options, "--locked", "--allow-unpinned-downloads", cwd=tmp_path)
        result = cli("wheel", *options, "--locked", cwd=tmp_path)
    assert result.returncode == 2
    assert f"{site}/dep.tar" in result.stderr
    assert "--allow-unpinned-downloads" in result.stderr


@pytest.mark.parametrize(
    ("name", "profile", "packages", "references"),
    [
        ("LibYAML", "manylinux_2_17", ("yaml",), ()),
        ("zstd==1.5", "manylinux_2_17", ("zstd=1.5",), ()),
        ("yaml", "musllinux_1_2", (), ("libyaml/0.2.5@buildkit",)),
        ("zstd/1.5.7", "musllinux_1_2", (), ("zstd/1.5.7",)),
    ],
)
def test_where_a_library_comes_from(name, profile, packages, references):
    choice = choose_libraries([name], load_profile(profile))
    assert (choice.packages, choice.references) == (packages, references)


@pytest.mark.parametrize(("name", "words"), [("zstd", "nothing for musl"), ("a;b", "not name")])
def test_a_library_that_cannot_be_had(name, words):
    with pytest.raises(InputError, match=words):
        choose_libraries([name], load_profile("musllinux_1_2"))


@pytest.mark.toolchain
def test_cmake_finds_a_python_that_comes_without_its_library(tmp_path):
    cmake = "find_package(Python REQUIRED COMPONENTS Interpreter Development)\n"
    cmake = f"{C_PROJECT['CMakeLists.txt']}{cmake}target_link_libraries(tiny Python::Python)\n"
    project = write_tree(tmp_path / "p", C_PROJECT | {"CMakeLists.txt": cmake})
    wheel = build_wheel(project, "manylinux_2_17", python="3.15", test=False, output=tmp_path)
    assert "-cp315-" in wheel.path.name
