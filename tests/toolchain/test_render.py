"""The rendered files, used as people would use them: with plain cmake, conan and sh."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from buildkit import Context, load_profile, render_toolchain
from buildkit.binary.elf import read_elf
from buildkit.network import conda
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from buildkit.toolchain.toolchain import get_ccache
from tests.support.projects import CONAN_DEPENDENCY, write_tree

pytestmark = pytest.mark.toolchain

PROGRAM = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(program CXX)
        find_package(Threads REQUIRED)
        add_executable(program main.cpp)
        target_link_libraries(program Threads::Threads)
    """,
    "main.cpp": """
        #include <iostream>
        #include <linux/limits.h>
        #include <thread>
        #if defined(LEAKED) || __has_include(<leaked.h>)
        #error the environment leaked
        #endif
        #ifndef TEXT
        #define TEXT ""
        #endif
        int main() { std::thread([] { std::cout << __GLIBC_MINOR__ << TEXT; }).join(); }
    """,
}


def run(*argv, env=None, cwd=None):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "CMAKE_GENERATOR": "Ninja"} | (env or {})
    result = subprocess.run(argv, env=env, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render(folder, text="", extends="manylinux_2_17", context=None):
    write_tree(folder, {"p.toml": f'extends = "{extends}"\n{text}'})
    return render_toolchain(folder / "p.toml", folder / "mon café", context=context)


def build_program(folder, files, env=None):
    source, build = write_tree(folder / "source", PROGRAM), folder / "build"
    run("cmake", "--toolchain", files.cmake_toolchain, "-S", source, "-B", build, env=env)
    run("cmake", "--build", build, env=env)
    return build / "program"


@pytest.fixture
def polluted(tmp_path):
    """An environment in which any variable that is obeyed breaks the build."""
    prefix = write_tree(tmp_path / "conda", {"leaked.h": "", "libm.so": "not a library"})
    return {
        **dict.fromkeys(("CC", "CXX"), "/bin/false"),
        **dict.fromkeys(("CFLAGS", "CXXFLAGS", "CPPFLAGS"), "-DLEAKED"),
        **dict.fromkeys(("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"), str(prefix)),
        **dict.fromkeys(("LD_RUN_PATH", "CONDA_PREFIX", "CMAKE_PREFIX_PATH"), str(prefix)),
        "LDFLAGS": "-lno-such-library",
    }


def test_cmake_builds_for_the_target_whatever_the_environment(tmp_path, polluted):
    program = build_program(tmp_path, render(tmp_path), polluted)
    facts = read_elf(program)
    assert run(program) == "17"
    assert "libstdc++.so.6" not in facts.needed
    assert not facts.rpath and not facts.runpath


def test_the_hosts_headers_libraries_and_packages_stay_out(tmp_path):
    checks = """
        cmake_minimum_required(VERSION 3.18)
        project(search C)
        find_path(header zlib.h HINTS /usr/include)
        find_library(library z)
        find_package(PkgConfig REQUIRED)
        pkg_check_modules(package zlib)
        message(STATUS "found: ${header} ${library} [${package_FOUND}]")
    """
    source = write_tree(tmp_path / "source", {"CMakeLists.txt": checks})
    assert "NOTFOUND" not in run("cmake", "-S", source, "-B", tmp_path / "host").split("found:")[1]
    toolchain = render(tmp_path).cmake_toolchain
    output = run("cmake", "--toolchain", toolchain, "-S", source, "-B", tmp_path / "target")
    assert "found: header-NOTFOUND library-NOTFOUND []" in output


def test_flags_stay_text_in_cmake_conan_and_the_shell(tmp_path, polluted):
    text = " a;b ${HOME} $(touch hit) `touch hit` {{ 1 / 0 }} #c 'd' ]] é"
    files = render(tmp_path, f"flags.cxx = [{json.dumps(f'-DTEXT={chr(34)}{text}{chr(34)}')}]")
    assert run(build_program(tmp_path, files)) == f"17{text}"

    compile_it = '"$CXX" $CXXFLAGS $LDFLAGS -pthread source/main.cpp -o by-hand && ./by-hand'
    script = f'. "$1" && {compile_it}'
    assert (
        run("sh", "-c", script, "sh", files.env_script, env=polluted, cwd=tmp_path) == f"17{text}"
    )

    write_tree(tmp_path, {"conanfile.txt": "[generators]\nAutotoolsToolchain\n"})
    conan(tmp_path, files, "install", tmp_path)
    assert run("sh", "-c", f". ./conanbuild.sh && {compile_it}", cwd=tmp_path) == f"17{text}"
    assert not list(tmp_path.rglob("hit"))


def conan(folder, files, *arguments, env=None):
    profiles = ["-pr:h", files.conan_host, "-pr:b", files.conan_build, "--no-remote"]
    env = {"CONAN_HOME": str(folder / "conan-home")} | (env or {})
    output = run("conan", *arguments, *profiles, "--format=json", env=env)
    return json.loads(output)["graph"]["nodes"]


def test_plain_conan_builds_for_the_target_and_never_mixes_libcs(tmp_path, polluted):
    recipe = write_tree(tmp_path / "recipe", CONAN_DEPENDENCY)
    ninja = ["-c", "tools.cmake.cmaketoolchain:generator=Ninja"]
    old = render(tmp_path / "old")
    built = conan(tmp_path, old, "create", recipe, *ninja, env=polluted)["1"]

    consumer = {
        "conanfile.txt": "[requires]\ntinydep/1.0\n[generators]\nCMakeDeps\nCMakeToolchain\n",
        "CMakeLists.txt": """
            cmake_minimum_required(VERSION 3.18)
            project(consumer CXX)
            find_package(tinydep REQUIRED)
            add_executable(program main.cpp)
            target_link_libraries(program tinydep::tinydep)
        """,
        "main.cpp": "#include <tinydep.h>\nint main() { return tinydep_glibc_minor() - 17; }\n",
    }
    source, build = write_tree(tmp_path / "consumer", consumer), tmp_path / "build"
    conan(tmp_path, old, "install", source, "-of", tmp_path / "generated", *ninja)
    toolchain = tmp_path / "generated/conan_toolchain.cmake"
    run("cmake", "--toolchain", toolchain, "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release")
    run("cmake", "--build", build)
    run(build / "program")

    # The same sysroot is used for glibc 2.18, so only the libc's version tells these two apart.
    newer = render(tmp_path / "newer", "libc.version = '2.18'")
    other = conan(tmp_path, newer, "graph", "info", "--requires=tinydep/1.0")["1"]
    assert other["package_id"] != built["package_id"]
    assert other["binary"] == "Missing"


def test_plain_conan_gives_autotools_our_flags_and_not_the_callers(tmp_path, polluted):
    recipe = """
        from conan import ConanFile

        class Program(ConanFile):
            name, version = "program", "1.0"
            settings = "os", "arch", "compiler", "build_type"
            generators = "AutotoolsToolchain"
            exports_sources = "main.cpp"

            def build(self):
                self.run("$CXX $CPPFLAGS $CXXFLAGS $LDFLAGS -pthread main.cpp -o program")
    """
    source = write_tree(tmp_path / "source", PROGRAM | {"conanfile.py": recipe})
    files = render(tmp_path, extends="manylinux_2_28")
    for options, glibc in (((), "28"), (("--build-require",), "17")):
        built = conan(tmp_path, files, "create", source, *options, env=polluted)["1"]
        assert run(Path(built["build_folder"], "program")) == glibc


def test_the_cxx_runtime_is_shared_only_where_the_target_has_a_new_enough_one(tmp_path):
    def is_static(version):
        files = render(tmp_path, f"runtime.glibcxx = '{version}'")
        return "-static-libstdc++" in files.cmake_toolchain.read_text()

    assert is_static("3.4.24")
    assert not is_static("3.4.40")


@pytest.mark.parametrize(("flags", "is_given"), [("[]", False), ("['-stdlib=libc++']", True)])
def test_clang_is_told_to_link_statically_only_for_libcxx(tmp_path, flags, is_given):
    files = render(tmp_path, f"compiler.family = 'clang'\nflags.cxx = {flags}")
    assert ("-static-libstdc++" in files.cmake_toolchain.read_text()) == is_given


CALLS_CXX = {
    "core.c": "int part(void);\nint core(void) { return part(); }\n",
    "part.cpp": """
        #include <sstream>
        extern "C" int part() { std::ostringstream s; s << 1; return s.str().size(); }
    """,
}


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_the_static_runtime_works_however_a_project_links(tmp_path, family):
    script = """
        . "$1"
        $CXX $CXXFLAGS -c part.cpp && $AR rc part.a part.o && $CC $CFLAGS -c core.c
        link="-shared -Wl,--no-undefined $LDFLAGS"
        $CXX $link core.o part.o -lstdc++ -o named.so
        $CC $link -lstdc++ core.o part.a -o named-first.so
        $CC $link core.o part.a -o unnamed.so
        $CC -shared $LDFLAGS core.o -o only-c.so
        $CC -shared $LDFLAGS core.o part.a -nodefaultlibs -o own-runtime.so
    """
    files = render(tmp_path, f"compiler.family = '{family}'")
    run("sh", "-ec", script, "sh", files.env_script, cwd=write_tree(tmp_path, CALLS_CXX))
    for name in ("named", "named-first", "unnamed"):
        facts = read_elf(tmp_path / f"{name}.so")
        assert "libstdc++.so.6" not in facts.needed
        assert "__cxa_throw" not in facts.exports
        assert ctypes.CDLL(tmp_path / f"{name}.so").core() == 1
    assert set(read_elf(tmp_path / "only-c.so").needed) <= {"libc.so.6"}
    assert "__gxx_personality_v0" in read_elf(tmp_path / "own-runtime.so").imports


@pytest.mark.parametrize("extends", ["manylinux_2_17", "manylinux_2_28-aarch64"])
def test_a_program_links_against_a_library_that_uses_openmp(tmp_path, extends):
    sources = {
        "part.c": "#include <omp.h>\nint threads(void) { return omp_get_max_threads(); }",
        "main.c": "int threads(void); int main(void) { return threads(); }",
    }
    script = """
        . "$1"
        $CC $CFLAGS -fopenmp -shared part.c $LDFLAGS -o libpart.so
        $CC $CFLAGS main.c $LDFLAGS -L. -lpart -o program
    """
    files = render(write_tree(tmp_path, sources), extends=extends)
    run("sh", "-ec", script, "sh", files.env_script, cwd=tmp_path)
    program = read_elf(tmp_path / "program")
    assert "libpart.so" in program.needed
    assert not (program.rpath or program.runpath)


@pytest.mark.parametrize(
    ("extends", "text"), [("manylinux_2_17", "runtime.glibcxx = '3.4.40'"), ("musllinux_1_2", "")]
)
def test_a_c_target_gets_the_other_cxx_runtimes_too(tmp_path, extends, text):
    project = """
        cmake_minimum_required(VERSION 3.18)
        project(core C)
        add_library(core SHARED core.c)
        target_link_libraries(core ${CMAKE_SOURCE_DIR}/part.o -Wl,--no-undefined)
    """
    files = render(write_tree(tmp_path, CALLS_CXX | {"CMakeLists.txt": project}), text, extends)
    script = '. "$1"; $CXX $CXXFLAGS -c part.cpp; cmake -B build; cmake --build build'
    run("sh", "-ec", script, "sh", files.env_script, cwd=tmp_path)


def test_the_script_optimises_and_leaves_cmake_to_its_build_type(tmp_path):
    script = """
        . "$1"
        $CC $CFLAGS -dM -E -x c /dev/null && $CXX $CXXFLAGS -dM -E -x c++ /dev/null
        cmake -S . -B build -DCMAKE_BUILD_TYPE=Debug -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
    """
    files = render(write_tree(tmp_path, PROGRAM))
    assert run("sh", "-ec", script, "sh", files.env_script, cwd=tmp_path).count("__OPTIMIZE__") == 2
    assert " -O" not in (tmp_path / "build/compile_commands.json").read_text()


def test_occlum_without_its_sdk_uses_an_older_glibc_and_says_so(tmp_path, context, events):
    files = render(tmp_path, "libc.sdk = 'absent'", extends="occlum", context=context)
    assert any("absent is not installed" in event.message for event in events)
    assert run(build_program(tmp_path, files)) == "28"


@pytest.fixture
def bare_prefix(tmp_path, context):
    """A real glibc 2.28, laid out as its `make install` would: no usr/ and no kernel headers."""
    root = get_sysroot(context, choose_sysroot(load_profile("manylinux_2_28"))).root
    prefix = tmp_path / "opt/glibc"
    kernel = shutil.ignore_patterns("linux", "asm", "asm-generic")
    shutil.copytree(root / "usr/include", prefix / "include", ignore=kernel)
    (prefix / "lib").mkdir()
    for library in [*(root / "lib64").iterdir(), *(root / "usr/lib64").iterdir()]:
        if library.is_file():
            content = library.read_bytes()
            if content.startswith(b"/* GNU ld script"):
                for folder in (b" /usr/lib64/", b" /lib64/"):
                    content = content.replace(folder, b" %s/lib/" % bytes(prefix))
            (prefix / "lib" / library.name).write_bytes(content)
            (prefix / "lib" / library.name).chmod(0o755)
    return prefix


def test_a_bare_glibc_prefix_with_its_own_interpreter_and_rpath(tmp_path, bare_prefix):
    loader = bare_prefix / "lib/ld-linux-x86-64.so.2"
    settings = f"""[libc]
        version = "2.28"
        sysroot = "{bare_prefix}"
        interpreter = "{loader}"
        rpath = ["{bare_prefix}/lib"]
    """
    program = build_program(tmp_path, render(tmp_path, settings))
    assert read_elf(program).interpreter == str(loader)
    assert run(program) == "28"
    assert f"{bare_prefix}/lib/libc.so.6" in run(program, env={"LD_TRACE_LOADED_OBJECTS": "1"})


def test_an_installed_sdk_is_used_only_for_its_own_version(tmp_path, bare_prefix):
    def choice(version):
        text = f'extends = "occlum"\nlibc = {{ version = "{version}", sdk = "{bare_prefix}" }}'
        return choose_sysroot(load_profile(write_tree(tmp_path, {"p.toml": text}) / "p.toml"))

    assert choice("2.28").folder == bare_prefix
    assert (choice("2.35").folder, choice("2.35").name) == (None, "glibc 2.34")
    assert "holds glibc 2.28" in choice("2.35").remark


def test_ccache_is_fetched_below_its_next_feature_release(tmp_path, monkeypatch):
    def install(context, name, prefix, specs, *_):
        raise LookupError(name, specs)

    monkeypatch.setattr(conda, "_install", install)
    with pytest.raises(LookupError, match=r"'ccache', .*'ccache<4\.15'"):
        get_ccache(Context(tmp_path))
    assert (tmp_path / "toolchains/.ccache-fe63e1a103c0.in-use").exists()  # as in earlier caches
