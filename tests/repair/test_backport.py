"""Wheels from this machine's compilers are backported, and run on the real glibc 2.17."""

import hashlib
import json
import subprocess
import sys
import zipfile

import pytest

from buildkit.binary.read import wheel_binaries
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError
from buildkit.repair.wheel import repair_wheel
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot
from tests.support.elf import (
    AARCH64,
    GCC,
    GXX,
    MAIN,
    NEEDS_GLIBC_2_34,
    PLAIN,
    PT_NOTE,
    RPATH,
    RUNPATH,
    edit_segment,
    overwrite,
    segments,
    tool,
)
from tests.support.pip import pip
from tests.support.wheels import DIST_INFO, audit, wheel, write_profile

ARCHES = {GCC: "x86_64", AARCH64: "aarch64"}
NEW = "manylinux_2_34_x86_64"

# Each line of `check` uses something that glibc 2.17 lacks, or has in another library.
LIBRARY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <pty.h>
#include <stdio.h>
#include <time.h>
extern int pidfd_open(int, unsigned) __attribute__((weak));
static const char *words[200] = {"first", [70] = "middle", "next", [199] = "last"};
static void *work(void *number) { return (void *)(long)pow(2, (long)number); }
int has_weak(void) { return pidfd_open != 0; }
void check(int place) {
    pthread_t thread; void *result; timer_t timer;
    pthread_create(&thread, 0, work, (void *)5), pthread_join(thread, &result);
    printf("%ld %d ", (long)result, dlopen("libm.so.6", RTLD_NOW) != 0);
    printf("%d %d ", timer_create(CLOCK_MONOTONIC, 0, &timer), (void *volatile){openpty} != 0);
    printf("%s %s %s\n", words[place], words[place + 71], words[place + 199]);
}
"""
PROGRAM = r"""
#include <stdio.h>
#include <sys/single_threaded.h>
#include <sys/stat.h>
void check(int); int has_weak(void);
static int constructed;
static char large[1 << 20];
__attribute__((constructor)) static void construct(void) { constructed++; }
int main(int count, char **words) {
    struct stat status;
    check(large[count]);
    int is_folder = !stat("/", &status) && S_ISDIR(status.st_mode);
    printf("%d %d %d %d\n", constructed, is_folder, __libc_single_threaded, has_weak());
}
"""
PRINTED = "32 1 0 1 first next last\n1 1 0 {weak}\n"


@pytest.fixture
def backport(tmp_path):
    def run(built, profile="manylinux_2_17", output="out", **options):
        return repair_wheel(built, tmp_path / output, profile=profile, **options)

    return run


def installed(repaired, tmp_path):
    """Unpack the wheel, and check that binutils finds nothing amiss in its binaries."""
    with zipfile.ZipFile(repaired.wheel) as archive:
        archive.extractall(folder := tmp_path / "installed")
    for name in wheel_binaries(repaired.wheel):
        (folder / name).chmod(0o755)
        done = subprocess.run(["readelf", "-a", folder / name], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    return folder


def on_glibc_2_17(*command, cc=GCC):
    root = get_sysroot(Context(), SysrootChoice("2.17", None, arch=ARCHES[cc])).root
    # As a command, that loader runs a PIE's constructors twice. qemu makes it the interpreter.
    libraries = f"LD_LIBRARY_PATH={root}/lib64"
    return tool(f"qemu-{ARCHES[cc]}-static", "-L", root, "-E", libraries, *command)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("cc", "flags"),
    [
        (GCC, ["-Wl,-z,now,-z,pack-relative-relocs"]),
        (GCC, ["-no-pie", "-fuse-ld=gold"]),
        (AARCH64, []),
    ],
)
def test_a_program_and_its_library_run_on_an_old_glibc(tree, backport, tmp_path, cc, flags):
    library = tree.library("p/lib/libb.so", LIBRARY, "-lm", *flags[-1:], cc=cc)
    tree.program("p/tool", PROGRAM, library, f"{RUNPATH}$ORIGIN/lib", *flags, cc=cc)
    profile = write_profile(tmp_path, f'arch = "{ARCHES[cc]}"', "manylinux_2_17")
    repaired = backport(wheel(tree, f"manylinux_2_36_{ARCHES[cc]}"), profile)
    assert repaired.wheel.name.endswith(f"-manylinux_2_17_{ARCHES[cc]}.whl")
    assert (audit(repaired.wheel).findings, repaired.runtime) == ((), None)
    assert not wheel_binaries(repaired.wheel)["p/tool"].headers_moved
    program = installed(repaired, tmp_path) / "p/tool"
    assert on_glibc_2_17(program, cc=cc) == PRINTED.format(weak=0)
    if cc == GCC:  # the tag promises later releases too
        assert tool(program) == PRINTED.format(weak=1)


@pytest.mark.toolchain
def test_a_backport_can_be_backported_further(tree, backport, tmp_path):
    library = tree.library("p/libb.so", LIBRARY, "-lm")
    tree.program("p/tool", PROGRAM, library, f"{RPATH}$ORIGIN")
    first = backport(wheel(tree, NEW), "manylinux_2_28", "first")
    repaired = backport(first.wheel)
    assert not [each for each in repaired.details if each.file.startswith("p.libs/")]
    assert on_glibc_2_17(installed(repaired, tmp_path) / "p/tool") == PRINTED.format(weak=0)


@pytest.mark.toolchain
def test_a_program_with_no_header_to_spare(tree, backport, tmp_path):
    program = tree.program("p/tool", f"char large[1 << 20];\n{MAIN}")
    while any(each["type"] == PT_NOTE for each in segments(program).values()):
        edit_segment(program, PT_NOTE, type=0x60000000)
    program = installed(backport(wheel(tree, NEW)), tmp_path) / "p/tool"
    assert tool(program) == on_glibc_2_17(program) == ""
    # Linux before 5.18 finds the headers only if they are mapped as the start of the file is.
    headers = next(iter(segments(program).values()))
    assert headers["address"] == headers["offset"] > 1 << 20


@pytest.mark.toolchain
def test_a_library_that_loses_its_last_version(tree, backport, tmp_path):
    source = "int pidfd_open(void) __attribute__((weak)); int has(void) { return !!pidfd_open; }"
    library = tree.library("p/libb.so", source, "-nostartfiles")
    source = "int has(void); int main(void) { return has(); }"
    tree.program("p/tool", source, library, f"{RPATH}$ORIGIN")
    repaired = backport(wheel(tree, NEW))
    assert wheel_binaries(repaired.wheel)["p/libb.so"].version_needs == ()
    assert on_glibc_2_17(installed(repaired, tmp_path) / "p/tool") == ""


@pytest.mark.toolchain
def test_relocations_that_an_old_loader_would_misread(tree, backport, tmp_path):
    library = tree.library("p/libb.so", PLAIN, "-Wl,-z,now,--section-start=.rela.plt=0x800")
    source = "int greet(void); int main(void) { greet(); }"
    tree.program("p/tool", source, library, f"{RPATH}$ORIGIN")
    assert on_glibc_2_17(installed(backport(wheel(tree, NEW)), tmp_path) / "p/tool") == "hello\n"


@pytest.mark.parametrize(("binding", "is_reported"), [("now", True), ("lazy", False)])
def test_the_audit_reports_such_relocations(tree, binding, is_reported):
    apart = f"-Wl,-z,{binding},--section-start=.rela.plt=0x800"
    tree.library("p/libb.so", PLAIN, apart)  # Python binds at once, whatever the file says
    source = "int puts(); void *p = &p; void _start(void) { puts(p); }"
    tree.program("p/tool", source, apart, "-nostartfiles")
    errors = audit(wheel(tree, "manylinux_2_17_x86_64")).errors
    assert {each.file for each in errors} == {"p/libb.so", *["p/tool"] * is_reported}
    assert all("2.23" in each.message and "buildkit repair" in each.fix for each in errors)
    assert not audit(wheel(tree, "manylinux_2_24_x86_64")).errors


def test_a_tag_does_not_reach_a_glibc_whose_functions_are_wrong(tree, backport, tmp_path):
    older = write_profile(tmp_path, 'libc.version = "2.24"', "manylinux_2_17")
    tree.library("p/a.so", "double _Complex catanh(); void *f = catanh;", "-lm", "-w")
    built = wheel(tree, "manylinux_2_28_x86_64")
    assert "CentOS 7" not in audit(built).runs_on
    for profile, adapt in (("manylinux_2_28", True), (older, True), (None, False)):
        assert backport(built, profile, backport=adapt).wheel.name.endswith("_2_18_x86_64.whl")
    with pytest.raises(CheckFailedError, match=r"p/a.so: calls catanh"):
        backport(built, backport=False)
    tree.library("p/a.so")
    assert "_2_5_" in backport(wheel(tree, "manylinux_2_28_x86_64"), None).wheel.name


@pytest.mark.toolchain
def test_a_newer_tag_alone_brings_the_fixed_functions(tree, backport):
    tree.library("p/a.so", "double _Complex catanh(); void *f = catanh;", "-lm", "-w")
    for tag, is_replaced in (("manylinux_2_28_x86_64", True), ("manylinux_2_17_x86_64", False)):
        imports = wheel_binaries(backport(wheel(tree, tag)).wheel)["p/a.so"].imports
        assert ("catanh" not in imports) == is_replaced


@pytest.mark.toolchain
def test_the_command_writes_the_cxx_runtime_and_pip_installs_both(cli, tree, tmp_path):
    source = """#include <filesystem>
        #include <iostream>
        int main() { std::cout << std::filesystem::path("/a/b.c").stem(); }"""
    tree.program("p-1.0.data/scripts/tool", source, cc=GXX)
    tree.program("p/tool", source, f"{RUNPATH}$ORIGIN", cc=GXX)
    tree.library("p/old.so", "int *make() { return new int; }", cc=GXX)
    arguments = ["repair", wheel(tree, NEW), "--profile", "manylinux_2_17", "-o", tmp_path / "out"]
    refused = cli(*arguments, "--no-backport")
    assert (refused.returncode, "GLIBCXX_3.4.26" in refused.stderr) == (1, True)
    assert "fix: rebuild with --profile manylinux_2_17" in refused.stderr
    assert ".whl --profile" not in refused.stderr
    assert not (tmp_path / "out").exists()

    report = json.loads(cli(*arguments, "--format", "json").stdout)
    assert {report["wheel"], report["runtime"]} == set(map(str, (tmp_path / "out").iterdir()))
    options = ["--no-index", "--find-links", tmp_path / "out", "--prefix", tmp_path / "env"]
    pip("install", "-q", "--ignore-installed", *options, "p")
    [package] = tmp_path.glob("env/lib/*/site-packages/p")
    system_first = "LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu"
    for binary in (tmp_path / "env/bin/tool", package / "tool", package / "old.so"):
        assert f"libstdc++.so.6 => {tmp_path / 'env'}" in tool("env", system_first, "ldd", binary)
    assert tool(tmp_path / "env/bin/tool") == tool(package / "tool") == '"b"'

    again = repair_wheel(next(tmp_path.glob("out/p-*")), tmp_path, profile="manylinux_2_17")
    assert again.changes == ()


def test_the_changes_and_the_sbom_name_each_changed_file(tree, outside, backport):
    tree.library("p/a.so", NEEDS_GLIBC_2_34, outside.library("libb.so", NEEDS_GLIBC_2_34))
    tree.library("p/old.so")
    built = wheel(tree, NEW)
    repaired = backport(built, "manylinux_2_28", library_dirs=[outside.root])
    changed = set(wheel_binaries(repaired.wheel)) - {"p/old.so"}
    assert {each.file for each in repaired.details if each.kind == "backported"} == changed
    assert (
        "p/a.so: backported: does without dlopen@GLIBC_2.34; needs libdl.so.2" in repaired.changes
    )
    assert repaired.wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(repaired.wheel) as archive:
        text = archive.read(f"{DIST_INFO}/sboms/buildkit-manylinux_2_28_x86_64.cdx.json").decode()
    assert {each["name"] for each in json.loads(text)["components"]} == changed
    assert hashlib.sha256(built.read_bytes()).hexdigest() in text
    assert str(outside.root) not in text
    again = backport(built, "manylinux_2_28", "again", library_dirs=[outside.root])
    assert again.wheel.read_bytes() == repaired.wheel.read_bytes()


def test_what_is_not_known_is_refused_by_name(tree, outside, backport, tmp_path):
    script = outside.write("versions", "GLIBC_2.99 { future; puts; }; GLIBC_ABI_NEW { mark; };")
    source = "void future(void) {} void puts(void) {} void mark(void) {}"
    libc = outside.library("libc.so.6", source, "-nostdlib", "-w", f"-Wl,--version-script={script}")
    source = """void future(void), mark(void), puts(void) __attribute__((weak));
        void use(void) { future(), mark(), puts(); }"""
    tree.library("p/a.so", source, "-nostdlib", "-w", libc)
    source = "extern int __signgam; int main(void) { return __signgam; }"
    tree.program("p/copies", source, "-lm")
    marked = tree.library("p/marked.so")  # its DT_RELACOUNT becomes DT_X86_64_PLT
    overwrite(marked, marked.read_bytes().index(b"\xf9\xff\xff\x6f\0"), b"\0\0\0\x70")
    with pytest.raises(CheckFailedError) as refusal:
        backport(wheel(tree, NEW))
    for name in ("future@GLIBC_2.99", "puts@GLIBC_2.99", "GLIBC_ABI_NEW", "__signgam@GLIBC_2.23"):
        assert name in str(refusal.value)
    assert "p/marked.so: uses -z mark-plt" in str(refusal.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.toolchain
def test_a_program_that_reads_its_own_end_is_refused(tree, backport):
    with tree.program("p/tool").open("ab") as program:
        program.write(b"an archive, and then its length")
    with pytest.raises(CheckFailedError, match=r"tool cannot be changed: .* its own end"):
        backport(wheel(tree, NEW))


@pytest.mark.parametrize("source", [PLAIN, NEEDS_GLIBC_2_34])
def test_unchanged_files_are_not_compressed_again(tree, backport, tmp_path, source):
    tree.library("p/a.so", source)
    tree.library("p/old.so")
    tree.write("p/é.txt", " ".join(map(str, range(9999))))
    built = wheel(tree, NEW)
    with zipfile.ZipFile(built) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(built, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    for recompress in (False, True):
        with zipfile.ZipFile(backport(built, recompress=recompress).wheel) as archive:
            assert archive.testzip() is None
            for entry in map(archive.getinfo, ("p/old.so", "p/é.txt")):
                assert archive.read(entry) == members[entry.filename]
                assert (entry.compress_size < entry.file_size) == recompress


def test_a_large_library_is_repaired_without_being_held_in_memory(tree, outside, dlopen, tmp_path):
    needed = outside.library("libb.so")
    flags = [needed, f"{RUNPATH}{outside.root}", "-Wl,-z,execstack"]
    library = tree.library("p/a.so", NEEDS_GLIBC_2_34, *flags)
    with library.open("r+b") as file:
        file.truncate(200 << 20)
    built = wheel(tree, NEW)
    # The peak of a child includes what its parent held, so a new Python starts it.
    measure = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"""
    command = [
        "-m",
        "buildkit",
        "repair",
        built,
        "--profile",
        "manylinux_2_28",
        "-o",
        tmp_path / "o",
    ]
    assert int(tool(sys.executable, "-c", measure, sys.executable, *command)) < 200
    needed.unlink()
    with zipfile.ZipFile(next(tmp_path.glob("o/*.whl"))) as archive:
        archive.extractall(tmp_path / "installed")
    assert dlopen(tmp_path / "installed/p/a.so") == ""
