"""Native code that is absent, for another system, unable to run, or only data."""

import resource
import struct
import subprocess
import sys
import zipfile

import pytest

from buildkit.repair.wheel import repair_wheel
from tests.support.elf import AARCH64, MAIN, PT_LOAD, module, overwrite, segments, tool
from tests.support.wheels import files_of, jar, only_finding, verdict, wheel, write_zip

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 7340032\n"
MACH_O = struct.pack("<8I", 0xFEEDFACF, 0x0100000C, 0, 8, 0, 0, 0, 0) + bytes(4096)
PE = b"MZ" + bytes(58) + struct.pack("<I", 64) + b"PE\0\0" + bytes(4096)
LINUX = {"profile": "manylinux_2_28"}


@pytest.mark.parametrize("pointer", [POINTER, POINTER.replace("\n", "\r\n")], ids=["LF", "CRLF"])
@pytest.mark.parametrize("pack", [wheel, jar, lambda tree: tree.root])
def test_a_library_that_is_an_lfs_pointer(tree, pack, pointer):
    tree.write("p/libranker.so.1", pointer)
    assert only_finding(pack(tree), "error", "lfs-pointer").file == "p/libranker.so.1"


def test_a_pointer_to_data_is_only_a_warning(tree):
    tree.library("p/a.so")
    tree.write("p/weights.bin", POINTER)
    only_finding(wheel(tree), "warning", "lfs-pointer")


@pytest.mark.parametrize(("name", "content"), [("core.abi3.so", MACH_O), ("core.pyd", PE)], ids=len)
def test_a_zip_whose_only_copy_of_a_module_is_for_another_system(tree, tmp_path, name, content):
    tree.write("p/__init__.py", "")
    tree.write(f"p/{name}", content)
    tree.library("q/core.so", module())
    packed = write_zip(tmp_path / "function.zip", files_of(tree))
    assert only_finding(packed, "error", "wrong-system", **LINUX).file == f"p/{name}"


@pytest.mark.parametrize(("name", "content"), [("libz4j.dylib", MACH_O), ("z4j.dll", PE)], ids=len)
def test_a_jar_needs_a_copy_of_its_library_for_linux(tree, name, content):
    tree.write(f"other/{name}", content)
    assert ("error", "wrong-system") in verdict(jar(tree), **LINUX)
    tree.library("linux/libz4j.so")
    assert verdict(jar(tree), **LINUX) == []


def test_a_platform_wheel_with_no_binary(tree):
    tree.write("p/__init__.py", "from p.core import *")
    only_finding(wheel(tree), "warning", "no-binary")
    assert verdict(wheel(tree, "any")) == []


def test_a_program_without_its_run_bit_is_reported_and_repaired(tree, tmp_path):
    tree.program("p/bin/solver")
    tree.library("p/a.so")
    built = wheel(tree, elf_mode=0o644)
    assert only_finding(built, "warning", "not-executable").file == "p/bin/solver"
    repaired = repair_wheel(built, tmp_path / "out").wheel
    assert zipfile.ZipFile(repaired).getinfo("p/bin/solver").external_attr >> 16 & 0o111
    assert verdict(repaired) == []


def test_elf_files_that_are_data_or_samples_are_not_judged(tree):
    tree.library("p/a.so")
    header = struct.pack("<HHIQQQIHHHHHH", 0xFF04, 0, 1, 0, 0, 0, 0, 64, 0, 0, 64, 0, 0)
    tree.write("p/kernels/reduce.ir", b"\x7fELF\2\1\1" + bytes(9) + header + bytes(256))
    assert verdict(wheel(tree)) == []
    tree.program("p/tests/data/arm", cc=AARCH64)
    assert verdict(wheel(tree)) == [("note", "not-examined")]


def test_tables_in_the_rest_of_a_segments_last_page_are_only_untidy(tree):
    program = tree.program("p/solver", MAIN, "-no-pie")
    places = segments(program)
    first = next(at for at, each in places.items() if each["type"] == PT_LOAD)
    overwrite(program, first + 32, struct.pack("<QQ", *[max(places) + 56] * 2))
    tool(program)
    only_finding(wheel(tree), "warning", "damaged-elf")


def test_a_nested_jar_that_is_larger_than_the_memory_gets_its_verdict(tree, tmp_path):
    megabytes = 600
    with (
        zipfile.ZipFile(tmp_path / "app.jar", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as outer,
        outer.open("lib/big.jar", "w") as member,
        zipfile.ZipFile(member, "w") as inner,
    ):
        inner.write(tree.library("a.so", cc=AARCH64), "liba.so")
        with inner.open("weights.bin", "w") as weights:
            for _ in range(megabytes):
                weights.write(bytes(1 << 20))

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes << 19,) * 2)

    command = [sys.executable, "-m", "buildkit", "audit", tmp_path / "app.jar"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert (result.returncode, result.stderr) == (0, "")
    assert "aarch64" in result.stdout
