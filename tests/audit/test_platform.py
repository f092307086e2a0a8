"""Symbol versions, libc, processor and interpreter, against tags and profiles."""

import subprocess

import pytest

from tests.support.elf import (
    AARCH64,
    GXX,
    MAIN,
    MUSL,
    NEEDS_GLIBC_2_34,
    PLAIN,
    RPATH,
    remove_section_headers,
)
from tests.support.wheels import (
    MANYLINUX,
    MUSLLINUX,
    audit,
    only_finding,
    verdict,
    wheel,
    write_profile,
)

FILESYSTEM = """
namespace std::filesystem::__cxx11 { class path; }
namespace std::filesystem { void status(const __cxx11::path &); }
void look(const std::filesystem::__cxx11::path &p) { std::filesystem::status(p); }
"""
PACKED = f"static int x; int *p = &x;\n{PLAIN}"


def test_a_wrong_tag_names_the_file_the_symbols_and_the_compatible_tag(tree):
    tree.library("p/a.so", NEEDS_GLIBC_2_34)
    built = wheel(tree, "manylinux_2_31_x86_64")
    found = only_finding(built, "error", "glibc-too-new")
    assert found.file == "p/a.so"
    assert found.message == "needs GLIBC_2.34 (dlopen); manylinux_2_31 has 2.31"
    assert audit(built).tag == "manylinux_2_34_x86_64"
    assert "RHEL 9" in audit(built).runs_on
    assert "Ubuntu 20.04" not in audit(built).runs_on


@pytest.mark.parametrize(
    ("tag", "is_compatible"),
    [
        ("manylinux1_x86_64", False),
        ("MANYLINUX2014_X86_64", False),
        ("manylinux_2_33_x86_64", False),
        ("manylinux_2_34_x86_64.manylinux_2_17_x86_64", False),
        ("manylinux_2_34_x86_64.manylinux_2_34_aarch64", False),
        ("manylinux_2_34_x86_64.musllinux_1_2_x86_64", False),
        ("manylinux_2_34_x86_64.win_amd64", False),
        ("linux_aarch64", False),
        ("any", False),
        ("manylinux_2_34_x86_64", True),
        ("manylinux_2_99_x86_64", True),
        ("linux_x86_64", True),
    ],
)
def test_every_tag_in_the_name_must_be_compatible(tree, tag, is_compatible):
    tree.library("p/a.so", NEEDS_GLIBC_2_34)
    assert audit(wheel(tree, tag)).ok is is_compatible


def test_binaries_are_found_by_content_and_read_without_section_headers(tree, dlopen):
    library = tree.library("p/model.dat", NEEDS_GLIBC_2_34)
    remove_section_headers(library)
    assert dlopen(library) == ""
    assert verdict(wheel(tree, "manylinux_2_17_x86_64")) == [("error", "glibc-too-new")]


def test_a_profile_replaces_the_tags(tree):
    tree.library("p/a.so", NEEDS_GLIBC_2_34)
    built = wheel(tree, "linux_x86_64")
    found = only_finding(built, "error", "glibc-too-new", profile="manylinux_2_17")
    assert found.fix.endswith("# backports it; or rebuild with --profile manylinux_2_17")
    assert verdict(built, profile="occlum-2.35") == []


def test_a_tag_that_pip_refuses_on_the_target(tree):
    tree.write("p/__init__.py", "")
    only_finding(wheel(tree, "win_amd64"), "error", "wrong-tag", profile="manylinux_2_17")
    only_finding(wheel(tree, "win_amd64"), "note", "not-examined")
    tree.library("p/a.so")
    only_finding(wheel(tree), "warning", "wrong-tag", profile="manylinux_2_17")


def test_a_libstdcxx_that_is_too_new(tree, tmp_path):
    tree.library("p/a.so", FILESYSTEM, "-std=c++17", cc=GXX)
    built = wheel(tree, "manylinux_2_28_x86_64")
    found = only_finding(built, "error", "runtime-too-new")
    assert "GLIBCXX_3.4.26 (_ZNSt10filesystem6status" in found.message
    assert found.message.endswith("has GLIBCXX_3.4.24")
    assert audit(built).tag == "manylinux_2_31_x86_64"
    assert audit(built, profile=write_profile(tmp_path, '[runtime]\nglibcxx = "3.4.26"')).ok
    assert not audit(built, profile=write_profile(tmp_path, '[runtime]\nglibcxx = "3.4.25"')).ok


@pytest.mark.parametrize(
    ("library", "version", "rule"),
    [
        ("libstdc++.so.6", "CXXABI_1.3.9", "runtime-too-new"),
        ("libstdc++.so.6", "CXXABI_FLOAT128", "runtime-too-new"),
        ("libgcc_s.so.1", "GCC_7.0.0", "runtime-too-new"),
        ("libz.so.1", "ZLIB_1.2.9", "runtime-too-new"),
        ("libatomic.so.1", "LIBATOMIC_1.2", "runtime-too-new"),
        ("ld-linux-x86-64.so.2", "GLIBC_2.35", "glibc-too-new"),
        ("libm.so.6", "GLIBC_2.100", "glibc-too-new"),
        ("libm.so.6", "GLIBC_ABI_GNU2_TLS", "glibc-too-new"),
        ("libm.so.6", "GLIBC_ABI_NOT_INVENTED_YET", "glibc-too-new"),
        ("libm.so.6", "GLIBC_PRIVATE", "private-version"),
    ],
)
def test_versions_of_every_kind(tree, outside, library, version, rule):
    script = outside.write("map", f"{version} {{ fancy; }};")
    stub = outside.library(library, "void fancy(void) {}", f"-Wl,--version-script={script}")
    tree.library("p/a.so", "void fancy(void); void f(void) { fancy(); }", stub)
    built = wheel(tree, "manylinux_2_17_x86_64")
    found = only_finding(built, "error", rule, ignore=["seldom-installed"])
    assert f"{version} (fancy)" in found.message


def test_the_copy_that_wins_is_named_with_its_newest_version(tree, outside, dlopen):
    script = outside.write("map", "GLIBCXX_3.4 { greet; }; GLIBCXX_3.4.19 { };")
    tree.library("p/libstdc++.so.6", PLAIN, f"-Wl,--version-script={script}")
    library = tree.library("p/a.so", FILESYSTEM, "-std=c++17", f"{RPATH}$ORIGIN", cc=GXX)
    assert "version `GLIBCXX_3.4.26' not found" in dlopen(library)
    [found] = [f for f in audit(wheel(tree)).errors if f.rule == "bundled-too-old"]
    assert "p/libstdc++.so.6, stops at GLIBCXX_3.4.19" in found.message


def test_packed_relocations_need_glibc_2_36(tree):
    tree.library("p/a.so", PACKED, "-Wl,-z,pack-relative-relocs")
    found = only_finding(wheel(tree, "manylinux_2_35_x86_64"), "error", "glibc-too-new")
    assert "GLIBC_ABI_DT_RELR" in found.message
    assert "nopack-relative-relocs" in found.fix
    assert verdict(wheel(tree, "manylinux_2_36_x86_64")) == []


def test_packed_relocations_need_musl_1_2_4(tree, tmp_path):
    tree.library("p/a.so", PACKED, "-Wl,-z,pack-relative-relocs", cc=MUSL)
    built = wheel(tree, MUSLLINUX)
    only_finding(built, "warning", "packed-relocations")
    assert audit(built).runs_on == ("Alpine 3.20",)
    newer = write_profile(tmp_path, '[libc]\nkind = "musl"\nversion = "1.2.4"')
    assert verdict(built, profile=newer) == []


def test_a_glibc_library_on_musl(tree, dlopen):
    source = """#include <stdio.h>
    void Py_Initialize(void) __attribute__((weak));
    void f(int n) { printf("%d", n); Py_Initialize(); puts(""); }"""
    library = tree.library("p/a.so", source, "-O2", "-D_FORTIFY_SOURCE=2")
    assert "__printf_chk: symbol not found" in dlopen(library, cc=MUSL)
    found = only_finding(wheel(tree, MUSLLINUX), "error", "wrong-libc")
    assert "glibc (libc.so.6)" in found.message
    assert found.message.endswith("which lacks __printf_chk")


def test_a_musl_program_under_a_manylinux_tag(tree):
    tree.program("p-1.0.data/scripts/p", cc=MUSL)
    found = only_finding(wheel(tree, f"{MANYLINUX}.{MUSLLINUX}"), "error", "wrong-libc")
    assert "musl (libc.so)" in found.message
    tree.program("p-1.0.data/scripts/p", MAIN, "-static", cc=MUSL)
    assert verdict(wheel(tree, f"{MANYLINUX}.{MUSLLINUX}")) == []


def test_the_wrong_processor_names_both(tree, dlopen):
    assert dlopen(tree.library("p/a.so", cc=AARCH64))
    found = only_finding(wheel(tree), "error", "wrong-cpu")
    assert "aarch64" in found.message
    assert "x86_64" in found.message
    assert audit(wheel(tree)).tag == "manylinux_2_17_aarch64"
    assert verdict(wheel(tree, "manylinux2014_aarch64")) == []


def test_object_files_for_other_processors_are_data(tree):
    tree.program("p/start.o", MAIN, "-c", cc=AARCH64)
    assert verdict(wheel(tree, "any")) == []


def test_a_cpu_level_counts_only_where_it_is_recorded(tree, tmp_path):
    loop = "void f(float *a, int n) { for (int i = 0; i < n; i++) a[i] *= a[i] + 1; }"
    tree.library("p/a.so", loop, "-O3", "-march=x86-64-v3", "-mneeded")
    built = wheel(tree, "manylinux_2_17_x86_64")
    assert "x86-64-v3" in only_finding(built, "error", "cpu-level").message
    assert audit(built).tag == "linux_x86_64"
    assert "only x86-64-v2" in only_finding(built, "error", "cpu-level", profile="occlum").message
    assert verdict(built, profile=write_profile(tmp_path, 'cpu = "x86-64-v3"')) == []

    tree.library("p/a.so", loop, "-O3", "-march=x86-64-v3")
    tree.program("p/b", MAIN, "-march=x86-64-v3")
    described = audit(wheel(tree)).to_json()
    assert described["ok"]
    assert [binary["cpu_level"] for binary in described["binaries"]] == [None, None]


def test_an_interpreter_that_the_target_lacks(tree, tmp_path):
    loader = "/opt/enclave/lib/ld-linux-x86-64.so.2"
    program = tree.program("p/tool", MAIN, f"-Wl,--dynamic-linker={loader}")
    with pytest.raises(FileNotFoundError):
        subprocess.run([program])
    assert loader in only_finding(wheel(tree), "error", "missing-interpreter").message
    profile = write_profile(tmp_path, f'[libc]\nversion = "2.36"\ninterpreter = "{loader}"')
    assert verdict(wheel(tree), profile=profile) == []
    assert audit(wheel(tree), profile=profile).tag == "linux_x86_64"
    tree.program("p/tool")
    only_finding(wheel(tree), "error", "missing-interpreter", profile=profile)


@pytest.mark.parametrize(
    ("flag", "fault"),
    [("-no-pie", "is not PIE"), ("-static-pie", "is static"), ("-static", "is static")],
)
def test_occlum_starts_only_pie_programs_with_an_interpreter(tree, flag, fault):
    program = tree.program("tool", MAIN, flag)
    [found] = audit(program, profile="occlum-2.35").errors
    assert (found.rule, found.message.partition(";")[0]) == ("not-pie", fault)
    assert audit(program).ok
    assert verdict(tree.program("tool"), profile="occlum-2.35") == []


def test_occlum_expects_program_headers_in_their_usual_place(tree):
    program = tree.program("tool")
    raw = program.read_bytes()
    table = raw[64 : 64 + 56 * raw[56]]
    program.write_bytes(raw[:32] + len(raw).to_bytes(8, "little") + raw[40:] + table)
    only_finding(program, "warning", "moved-headers", profile="occlum-2.35")


def test_what_occlum_lacks_is_grouped_and_points_to_the_proof(tree):
    source = """#include <stdio.h>
    #include <sys/resource.h>
    #include <unistd.h>
    const char *paths[] = {
        "/proc/self/statm", "/proc/%d/status", "/proc/meminfo", "/proc/%d/maps", "/proc/self/fd/%d",
        "/sys/devices/system/cpu/online", "/sys/devices/system/cpu/cpu%d/cache", "/sys/types.h",
        "/usr/share/proc/loadavg"};
    int f(struct rusage *usage) { return getrusage(0, usage) + fork() + getpid(); }"""
    tree.library("p/a.so", source)
    built = wheel(tree, "manylinux_2_17_x86_64")
    paths, calls = audit(built, profile="occlum").findings
    assert paths.message.endswith(": /proc/self/statm, /proc/self/status, /sys/devices/system")
    assert calls.message.endswith(": fork, getrusage")
    assert verdict(built, profile="occlum") == [
        ("warning", "missing-path"),
        ("warning", "missing-syscall"),
    ]
    assert paths.fix == f"buildkit test {built} --profile occlum"
    assert verdict(built, profile="manylinux_2_17") == []
