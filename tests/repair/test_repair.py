"""Repaired wheels are unpacked and tried on the real loader, pip and auditwheel."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from buildkit.binary.read import wheel_binaries
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.repair.plan import host_library_dirs
from buildkit.repair.wheel import repair_wheel
from tests.support.elf import (
    AARCH64,
    GCC,
    GXX,
    MAIN,
    MUSL,
    NEEDS_GLIBC_2_34,
    OPENMP,
    PLAIN,
    PT_GNU_STACK,
    RPATH,
    RUNPATH,
    edit_segment,
    tool,
)
from tests.support.wheels import DIST_INFO, MANYLINUX, audit, jar, wheel, write_profile

PLAIN_TAG = "linux_x86_64"


@pytest.fixture
def repair(tmp_path):
    def run(built, **options):
        before = built.read_bytes()
        try:
            return repair_wheel(
                built, tmp_path / "out", context=Context(tmp_path / "home"), **options
            )
        finally:
            assert built.read_bytes() == before
            assert list((tmp_path / "home").glob("tmp/*")) == []

    return run


@pytest.fixture
def refusal(repair, tmp_path):
    def run(built, **options):
        with pytest.raises(CheckFailedError) as raised:
            repair(built, **options)
        assert not (tmp_path / "out").exists()
        return str(raised.value)

    return run


def unpacked(repaired):
    folder = repaired.wheel.with_suffix("")
    with zipfile.ZipFile(repaired.wheel) as archive:
        archive.extractall(folder)
    return folder


def tag_of(repaired):
    return repaired.wheel.stem.rpartition("-")[2]


@pytest.mark.parametrize(
    ("cc", "tag"), [(GCC, "manylinux_2_5_x86_64"), (MUSL, "musllinux_1_2_x86_64")]
)
def test_libraries_and_their_own_needs_are_bundled(tree, outside, dlopen, repair, cc, tag):
    last = outside.library("deep/liblast.so.2", cc=cc)
    needed = outside.library("libb.so.1", PLAIN, last, f"{RUNPATH}$ORIGIN/deep", cc=cc)
    tree.library("p/sub/a.so", PLAIN, needed, f"{RUNPATH}{outside.root}", cc=cc)
    repaired = repair(wheel(tree, "any"))
    shutil.rmtree(outside.root)

    assert dlopen(unpacked(repaired) / "p/sub/a.so", cc=cc) == ""
    assert (tag_of(repaired), audit(repaired.wheel).findings) == (tag, ())
    assert repaired.report.to_json()["artifacts"] == [audit(repaired.wheel).to_json()]
    binaries = wheel_binaries(repaired.wheel)
    assert binaries.pop("p/sub/a.so").rpath == ("$ORIGIN/../../p.libs",)
    assert [name.partition("-")[0] for name in binaries] == ["p.libs/libb", "p.libs/liblast"]
    assert all(name == f"p.libs/{facts.soname}" for name, facts in binaries.items())
    bundled = {each.file: each.origin for each in repaired.details if each.kind == "bundled"}
    assert bundled == dict(zip(binaries, (needed, last), strict=True))


def test_folders_are_searched_in_order_and_names_follow_contents(tree, outside, repair):
    outside.write("script/libb.so", "INPUT(libb.so.1)")
    outside.library("arm/libb.so", cc=AARCH64)
    outside.library("first/libb.so", "int first;")
    needed = outside.library("second/libb.so", "int second;")
    tree.library("p/a.so", PLAIN, needed, f"{RPATH}{needed.parent}")
    copies = []
    for folders in (["absent", "script", "arm", "first", "second"], []):
        repaired = repair(wheel(tree), library_dirs=[outside.root / name for name in folders])
        copies += [
            facts for name, facts in wheel_binaries(repaired.wheel).items() if ".libs" in name
        ]
    assert ["first" in copies[0].exports, "second" in copies[1].exports] == [True, True]
    assert copies[0].soname != copies[1].soname


def test_the_command_bundles_the_hosts_libgomp_and_auditwheel_agrees(cli, tree, tmp_path):
    tree.library("p/a.so", OPENMP, "-fopenmp")
    result = cli("repair", wheel(tree, PLAIN_TAG), "-o", tmp_path / "my dist", "--format", "json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["artifacts"][0]["ok"]) == (0, True)
    assert "libgomp.so.1" in report["changes"][0]
    shown = json.loads(tool(sys.executable, "-m", "auditwheel", "show", "--json", report["wheel"]))
    assert report["wheel"].endswith(f"-{shown['overall_tag']}.whl")
    assert shown["overall_tag"].startswith("manylinux")


def test_the_api_does_not_look_on_the_host(tree, refusal):
    tree.library("p/a.so", OPENMP, "-fopenmp")
    assert "needs libgomp.so.1" in refusal(wheel(tree, PLAIN_TAG))


def test_what_comes_from_elsewhere_is_not_bundled(tree, outside, repair):
    names = ("libnccl.so.2", "libcuda.so.1", "libmine.so", "libstdc++.so.6")
    tree.library("p/a.so", PLAIN, *map(outside.library, names))
    built = wheel(tree, requires=["nvidia-nccl-cu12"])
    repaired = repair(built, library_dirs=[outside.root], provided=["libmine.so"])
    assert list(wheel_binaries(repaired.wheel)) == ["p/a.so"]


def test_a_bundled_library_is_made_reachable(tree, dlopen, repair):
    last = tree.library("p/lib/liblast.so.1.2", PLAIN, "-Wl,-soname,liblast.so.1")
    between = tree.library("p/lib/libmiddle.so", PLAIN, last)
    library = tree.library("p/a.so", PLAIN, between, f"{RUNPATH}$ORIGIN/lib::/build:lib")
    assert dlopen(library)
    repaired = repair(wheel(tree))
    assert dlopen(unpacked(repaired) / "p/a.so") == ""
    assert wheel_binaries(repaired.wheel)["p/a.so"].runpath == ("$ORIGIN/lib",)


def test_a_script_runs_once_pip_has_installed_it(tree, outside, repair, tmp_path):
    needed = outside.library("libb.so")
    source = "int greet(void); int main(void) { greet(); }"
    tree.program("p-1.0.data/scripts/tool", source, needed, "-Wl,--dynamic-linker=/opt/ld.so")
    repaired = repair(wheel(tree), library_dirs=[outside.root])
    options = ["--no-index", "--no-cache-dir", "--ignore-installed", "--prefix", tmp_path / "env"]
    tool(sys.executable, "-m", "pip", "install", *options, repaired.wheel)
    assert subprocess.check_output([tmp_path / "env/bin/tool"], env={}) == b"hello\n"


def test_a_profiles_interpreter_and_rpath(tree, repair, tmp_path):
    libc = '[libc]\nversion = "2.36"\ninterpreter = "/opt/g/ld.so"\nrpath = ["/opt/g/lib"]'
    tree.program("p/tool", MAIN, f"{RPATH}/build:$ORIGIN")
    tree.program("p/static", MAIN, "-static", cc=MUSL)
    repaired = repair(wheel(tree), profile=write_profile(tmp_path, libc))
    facts = wheel_binaries(repaired.wheel)["p/tool"]
    assert (facts.interpreter, facts.rpath) == ("/opt/g/ld.so", ("$ORIGIN", "/opt/g/lib"))
    assert tag_of(repaired) == PLAIN_TAG


@pytest.mark.parametrize(
    ("settings", "needed", "tag"),
    [
        ('cpu = "x86-64-v2"', "libz.so.1", "manylinux_2_5_x86_64"),
        ('cpu = "x86-64-v3"', "libz.so.1", PLAIN_TAG),
        ('[runtime]\nlibraries = ["libsite.so"]', "libsite.so", PLAIN_TAG),
    ],
)
def test_the_tag_promises_only_what_is_true(tree, outside, repair, tmp_path, settings, needed, tag):
    tree.library("p/a.so", PLAIN, outside.library(needed))
    repaired = repair(wheel(tree), profile=write_profile(tmp_path, settings))
    assert tag_of(repaired) == tag
    assert f"Tag: py3-none-{tag}\n" in (unpacked(repaired) / DIST_INFO / "WHEEL").read_text()


def test_another_processors_wheel(tree, outside, repair):
    tree.library("p/a.so", PLAIN, outside.library("libb.so", cc=AARCH64), cc=AARCH64)
    repaired = repair(wheel(tree, "linux_aarch64"), library_dirs=[outside.root])
    assert (tag_of(repaired), repaired.report.ok) == ("manylinux_2_17_aarch64", True)


def test_an_extension_module_loses_libpython(tree, outside, repair):
    tree.library("p/a.so", "void PyInit_a(void) {}", outside.library("libpython3.11.so.1.0"))
    repaired = repair(wheel(tree), library_dirs=[outside.root])
    assert [facts.needed for facts in wheel_binaries(repaired.wheel).values()] == [("libc.so.6",)]


def test_a_needless_executable_stack_is_cleared(tree, dlopen, repair):
    tree.library("p/asks.so", PLAIN, "-Wl,-z,execstack")
    edit_segment(tree.library("p/silent.so"), PT_GNU_STACK, type=0)
    repaired = repair(wheel(tree))
    assert [facts.stack for facts in wheel_binaries(repaired.wheel).values()] == ["plain", "plain"]
    assert dlopen(*unpacked(repaired).glob("p/*.so")) == ""


@pytest.mark.parametrize(("cc", "level"), [(GCC, "-O0"), (GCC, "-O2"), (AARCH64, "-O2")])
def test_a_stack_that_is_executed_is_left_alone(tree, refusal, cc, level):
    nested = "int f(int n, int (*use)(int (*)(void))) { int g(void) { return n; } return use(g); }"
    tree.library("p/a.so", nested, level, cc=cc)
    assert "nested functions" in refusal(wheel(tree))


def test_what_only_a_rebuild_or_a_backport_can_fix(tree, outside, refusal):
    as_it_is = {"profile": "manylinux_2_17", "backport": False}
    tree.library("p/a.so", NEEDS_GLIBC_2_34)
    assert "GLIBC_2.34 (dlopen)" in refusal(wheel(tree), **as_it_is)
    tree.library("p/a.so", "#include <string>\nstd::string s(9, 'x');", cc=GXX)
    newer = outside.library("libstdc++.so.6").parent
    assert "GLIBCXX_3.4.21" in refusal(wheel(tree), library_dirs=[newer], **as_it_is)
    tree.library("p/b.so", cc=AARCH64)
    assert "mixes binaries" in refusal(wheel(tree))
    tree.write("p/b.so", b"\x7fELF")
    assert "damaged-elf" in refusal(wheel(tree))


def test_the_same_contents_give_the_same_bytes(tree, outside, repair):
    tree.write("p/data, é.txt", "text")
    tree.library("p/a.so", PLAIN, outside.library("libb.so"))
    first = repair(wheel(tree), library_dirs=[outside.root]).wheel.read_bytes()

    def shuffle(members):
        members["p/a.so"] = members.pop("p/a.so")
        members[f"{DIST_INFO}/RECORD"] = b""

    previous = os.umask(0o077)
    try:
        second = repair(wheel(tree, PLAIN_TAG, edit=shuffle), library_dirs=[outside.root])
    finally:
        os.umask(previous)
    assert second.wheel.read_bytes() == first
    assert "RECORD: rewritten" in second.changes[0]

    again = repair(second.wheel.rename(tree.root.parent / second.wheel.name))
    assert (again.wheel.read_bytes(), again.changes) == (first, ())


def test_the_input_is_never_replaced(tree, repair):
    tree.library("p/a.so")
    in_the_output_folder = repair(wheel(tree)).wheel
    with pytest.raises(InputError, match="would replace"):
        repair(in_the_output_folder)


def test_bad_input(tree, repair):
    tree.library("p/a.so")
    with pytest.raises(InputError, match="not a wheel"):
        repair(jar(tree))
    with pytest.raises(InputError, match="clashes"):
        repair(wheel(tree, MANYLINUX, edit=lambda members: members.update({"p": b""})))


def test_a_new_tag_is_among_the_changes(tree, repair):
    tree.library("p/a.so", NEEDS_GLIBC_2_34)
    assert repair(wheel(tree, "manylinux_2_17_x86_64")).changes == (
        f"{DIST_INFO}/WHEEL: tag is manylinux_2_34_x86_64 in place of manylinux_2_17_x86_64",
    )


def test_a_copy_that_is_too_new_is_named_with_its_origin(tree, outside, repair):
    needed = outside.library("libb.so", NEEDS_GLIBC_2_34)
    tree.library("p/a.so", PLAIN, needed)
    with pytest.raises(CheckFailedError) as refusal:
        repair(wheel(tree), profile="manylinux_2_17", library_dirs=[outside.root], backport=False)
    assert f"this is a copy of {needed}; name a folder with the target's" in str(refusal.value)


def test_another_systems_wheel_is_not_called_repaired(tree, repair):
    tree.write("p/a.pyd", b"MZ" + bytes(60))
    with pytest.raises(InputError, match="only wheels for Linux"):
        repair(wheel(tree, "win_amd64"))


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("cc", "profile"), [(GCC, "manylinux_2_17"), (AARCH64, "manylinux_2_28-aarch64")]
)
def test_a_runtime_that_is_too_new_here_comes_from_the_toolchain(tree, tmp_path, cc, profile):
    tree.library("p/a.so", OPENMP, "-fopenmp", "-nostartfiles", cc=cc)
    built = wheel(tree, "linux_x86_64" if cc == GCC else "linux_aarch64")
    folders = [*host_library_dirs(), Path("/usr/aarch64-linux-gnu/lib")]
    repaired = repair_wheel(built, tmp_path / "out", profile=profile, library_dirs=folders)
    assert f"bundled from {Context().home}" in repaired.changes[0]
    assert "manylinux_2_17" in repaired.wheel.name


@pytest.mark.toolchain
def test_zlib_comes_from_the_toolchain_for_a_target_that_lacks_it(tree, tmp_path):
    tree.library("p/a.so", "", "-lz", "-nostartfiles")
    repaired = repair_wheel(wheel(tree), tmp_path / "out", profile="occlum")
    assert re.match(rf".*libz-.*bundled from {Context().home}", repaired.changes[0])
