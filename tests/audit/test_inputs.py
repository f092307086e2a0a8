"""Jars, folders, RECORD, and input that is damaged or hostile."""

import os
import struct
import zipfile

import pytest

from buildkit.audit import audit_paths
from buildkit.audit.report import format_text
from buildkit.binary import zips
from buildkit.core.errors import InputError
from tests.support.elf import AARCH64, MUSL, NEEDS_GLIBC_2_34, PLAIN, overwrite
from tests.support.wheels import (
    DIST_INFO,
    audit,
    jar,
    only_finding,
    record_row,
    verdict,
    wheel,
    write_zip,
)

RECORD = f"{DIST_INFO}/RECORD"


def nested(folder, content, depth):
    for _ in range(depth):
        content = write_zip(folder / "uber.jar", {"lib/inner.jar": content}).read_bytes()
    return folder / "uber.jar"


def test_nested_jars_are_opened(tree, tmp_path):
    tree.library("linux/a.so", NEEDS_GLIBC_2_34)
    uber = nested(tmp_path, jar(tree).read_bytes(), 2)
    found = only_finding(uber, "error", "glibc-too-new", profile="manylinux_2_17")
    assert found.file == "lib/inner.jar!/lib/inner.jar!/linux/a.so"


def test_only_the_targets_part_of_a_jar_is_judged(tree):
    tree.library("aarch64/a.so", NEEDS_GLIBC_2_34, cc=AARCH64)
    assert verdict(jar(tree), profile="manylinux_2_17") == [("error", "wrong-cpu")]
    tree.library("musl/a.so", cc=MUSL)
    assert ("error", "wrong-libc") in verdict(jar(tree), profile="manylinux_2_17")
    tree.library("x86_64/a.so")
    overwrite(tree.library("freebsd/a.so", NEEDS_GLIBC_2_34), 7, b"\x09")
    tree.write("macos/a.so", b"\xcf\xfa\xed\xfe" + bytes(60))
    only_finding(jar(tree), "note", "not-examined", profile="manylinux_2_17")
    assert audit(jar(tree), profile="manylinux_2_17").tag == "manylinux_2_5_x86_64"
    unprofiled = audit(jar(tree))
    assert (unprofiled.ok, unprofiled.tag, len(unprofiled.targets)) == (True, None, 3)


def test_java_may_load_a_jars_libraries_in_order(tree):
    tree.library("linux/libjni.so", PLAIN, tree.library("linux/libcore.so"))
    only_finding(jar(tree), "warning", "unreachable-library")


def test_each_archive_in_a_folder_is_an_artifact(tree, tmp_path):
    tree.library("p/a.so", NEEDS_GLIBC_2_34)
    (dist := tmp_path / "my dist é").mkdir()
    for built in (wheel(tree, "manylinux_2_17_x86_64"), jar(tree, "A.JAR")):
        built.rename(dist / built.name)
    report = audit_paths([dist])
    assert [(each.path.suffix, each.ok) for each in report.artifacts] == [
        (".JAR", True),
        (".whl", False),
    ]
    assert not report.ok


@pytest.mark.parametrize(
    ("edit", "evidence"),
    [
        (lambda m: m.update({"p/a.py": b"x = 2"}), "wrong size, for p/a.py"),
        (lambda m: m.update({"p/extra.py": b""}), "does not list p/extra.py"),
        (lambda m: m.pop("p/a.py"), "lacks: p/a.py"),
        (lambda m: m.pop(RECORD), "is missing"),
        (lambda m: m.update({RECORD: b"one,two\n"}), "three columns"),
        (lambda m: m.update({RECORD: m[RECORD].replace(b",5\n", b",6\n")}), "wrong size"),
        (
            lambda m: m.update(
                {RECORD: m[RECORD] + record_row("p/a.py", b"x = 1", "md5").encode()}
            ),
            "weak hash",
        ),
    ],
)
def test_a_wrong_record(tree, edit, evidence):
    tree.write("p/a.py", "x = 1")
    assert evidence in only_finding(wheel(tree, "any", edit=edit), "error", "wrong-record").message


def test_a_record_with_a_bom_crlf_and_a_stronger_hash(tree):
    def edit(members):
        rows = members[RECORD].decode().splitlines(keepends=True)
        rows[0] = record_row("p/a,é.py", b"x = 1", "sha512")
        members[RECORD] = "".join(rows).replace("\n", "\r\n").encode("utf-8-sig")

    tree.write("p/a,é.py", "x = 1")
    assert verdict(wheel(tree, "any", edit=edit)) == []


def test_a_renamed_wheel_disagrees_with_its_wheel_file(tree):
    tree.library("p/a.so")
    built = wheel(tree)
    renamed = built.rename(built.with_name("p-1.0-py3-none-manylinux_2_17_x86_64.whl"))
    only_finding(renamed, "warning", "wrong-tag")


@pytest.mark.parametrize(
    "spoil",
    [lambda raw: raw[:10], lambda raw: raw[:5000], lambda raw: b"", lambda raw: bytes(4) + raw[4:]],
)
def test_a_damaged_library_is_an_error(tree, dlopen, spoil):
    library = tree.library("p/a.so")
    library.write_bytes(spoil(library.read_bytes()))
    assert dlopen(library)
    for packed in (wheel(tree), jar(tree), tree.root):
        assert only_finding(packed, "error", "damaged-elf").file == "p/a.so"


def test_a_linker_script_is_not_a_damaged_library(tree):
    tree.write("p/liba.so", "INPUT(liba.so.1)")
    tree.library("p/liba.so.1")
    assert verdict(wheel(tree)) == []


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda raw: b"", "is empty"),
        (lambda raw: raw[: len(raw) // 2], "list of files cannot be read"),
        (lambda raw: b"<html>404</html>", "list of files cannot be read"),
        (lambda raw: raw[:100] + bytes(200) + raw[300:], "p/a.so"),
        (lambda raw: b"XX" + raw[2:], "not where the list of files says"),
        (lambda raw: raw.replace(b".dist-info/WHEEL", b".dist-info/WHALE"), "is not a wheel"),
    ],
)
def test_a_damaged_wheel_is_refused(tree, spoil, cause):
    tree.library("p/a.so")
    built = wheel(tree)
    built.write_bytes(spoil(built.read_bytes()))
    with pytest.raises(InputError, match=cause):
        audit(built)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["lib/a.so", "lib/./a.so"], "twice"),
        (["../a.so"], "leads out"),
        (["lib/../../a.so"], "leads out"),
        (["..\\a.so"], "leads out"),
        (["/etc/a.so"], "leads out"),
    ],
)
def test_unsafe_names_are_refused(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        audit(write_zip(tmp_path / "a.jar", [(name, b"text") for name in names]))


def test_of_a_name_that_a_jar_repeats_the_last_entry_counts(tree, tmp_path):
    sound = tree.library("libdemo.so").read_bytes()
    copies = [("libdemo.so", sound[:200]), ("libdemo.so", sound)]
    assert audit(write_zip(tmp_path / "a.jar", copies)).ok
    assert not audit(write_zip(tmp_path / "b.jar", copies[::-1])).ok
    with pytest.raises(InputError, match="twice"):
        audit(write_zip(tmp_path / "p-1.0-py3-none-any.whl", copies))


def test_other_things_that_cannot_be_audited(tree, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in {
        tmp_path / "absent.whl": "No such file",
        tmp_path / "pipe": "not a regular file",
        tree.write("notes.txt", "hello"): "neither a zip archive nor an ELF file",
        tree.root: "holds no wheel, jar or ELF file",
        write_zip(tmp_path / "p (1).whl", {"a": b""}): "not named like a wheel",
        write_zip(tmp_path / "a.jar", {"a": b"a"}, zipfile.ZIP_LZMA): "another method",
    }.items():
        with pytest.raises(InputError, match=cause):
            audit(path)


def set_directory_field(path, offset, value):
    """Change a 32-bit field in every entry of the central directory."""
    head, *entries = path.read_bytes().split(b"PK\1\2")
    edited = [e[: offset - 4] + struct.pack("<I", value) + e[offset:] for e in entries]
    path.write_bytes(b"PK\1\2".join([head, *edited]))
    return path


def test_limits_on_size_count_and_nesting(tmp_path):
    def small(count):
        return write_zip(tmp_path / "a.jar", {f"{n}": bytes(1000) for n in range(count)})

    size_field, offset_field = 24, 42
    with pytest.raises(InputError, match="64 GiB"):
        audit(set_directory_field(small(17), size_field, 0xFFFFFFF0))
    with pytest.raises(InputError, match="recorded size"):
        audit(set_directory_field(small(1), size_field, 10))
    with pytest.raises(InputError, match="overlaps"):
        audit(set_directory_field(small(2), offset_field, 0))

    crowded = small(1)
    raw = crowded.read_bytes()
    zip64_end = struct.pack("<4s28xQ16x4s16x", b"PK\6\6", zips.MAX_MEMBERS + 1, b"PK\6\7")
    crowded.write_bytes(raw[:-22] + zip64_end + raw[-22:])
    with pytest.raises(InputError, match="1,000,000 files"):
        audit(crowded)

    assert audit(nested(tmp_path, small(1).read_bytes(), zips.MAX_NESTING)).ok
    with pytest.raises(InputError, match="nested more than 4 deep"):
        audit(nested(tmp_path, small(1).read_bytes(), zips.MAX_NESTING + 1))


@pytest.mark.parametrize("system", ["OpenBSD", "NetBSD", "Android"])
def test_a_note_alone_marks_another_systems_library(tree, system):
    """JNA's libraries for OpenBSD have Linux's ABI byte, and name no libc."""
    note = f'.section .note.ident,\\"a\\"; .balign 4; .long {len(system) + 1}, 4, 1'
    source = f'__asm__("{note}; .asciz \\"{system}\\"; .balign 4; .long 0; .text");'
    source += "extern int __sF; int *files = &__sF;"
    tree.library("other/a.so", source, "-nostdlib")
    only_finding(wheel(tree), "error", "wrong-libc")
    tree.library("linux/a.so")
    only_finding(jar(tree), "note", "not-examined", profile="manylinux_2_17")


def test_a_wheel_in_a_zip_archive_is_opened(tree, tmp_path):
    tree.library("p/a.so", NEEDS_GLIBC_2_34)
    built = wheel(tree)
    packed = write_zip(tmp_path / "artifacts.zip", {built.name: built.read_bytes()})
    only_finding(packed, "error", "glibc-too-new", profile="manylinux_2_17")


@pytest.mark.parametrize(
    ("name", "start"),
    [("p/a.cpython-311-darwin.so", b"\xcf\xfa\xed\xfe"), ("p/a.pyd", b"MZ\x90\0")],
)
def test_another_systems_build_under_a_linux_tag(tree, name, start):
    tree.write(name, start + bytes(60))
    assert name in only_finding(wheel(tree), "error", "wrong-tag").message
    assert audit(wheel(tree)).tag is None
    honest = audit(wheel(tree, "macosx_11_0_arm64"))
    assert (honest.ok, honest.tag) == (True, None)
    tree.library("p/a.so")
    assert verdict(wheel(tree)) == []


def test_a_wheel_for_another_system_that_uses_elf(tree):
    overwrite(tree.library("p/a.so"), 7, b"\x09")
    assert verdict(wheel(tree, "freebsd_14_0_amd64")) == [("note", "not-examined")]
    assert not audit(wheel(tree, "any")).ok


@pytest.mark.parametrize(("offset", "byte"), [(6, b"\2"), (15, b"\1"), (20, b"\0")])
def test_a_file_header_that_the_loader_refuses(tree, dlopen, offset, byte):
    overwrite(library := tree.library("p/a.so"), offset, byte)
    assert dlopen(library)
    only_finding(wheel(tree), "error", "damaged-elf")


def test_an_extension_module_that_is_only_an_object_file(tree, dlopen):
    assert dlopen(tree.program("p/a.cpython-311-x86_64-linux-gnu.so", PLAIN, "-c"))
    only_finding(wheel(tree), "error", "damaged-elf")


def test_a_member_whose_two_names_differ(tree):
    tree.write("p/a.py", "x = 1")
    built = wheel(tree, "any")
    built.write_bytes(built.read_bytes().replace(b"p/a.py", b"p/b.py", 1))
    with zipfile.ZipFile(built) as archive, pytest.raises(zipfile.BadZipFile):
        archive.read("p/a.py")
    with pytest.raises(InputError, match="not where the list of files says"):
        audit(built)


def test_a_wheel_in_which_a_file_is_also_a_folder(tree):
    def edit(members):
        members["p/a/b.py"] = b""
        members[RECORD] += record_row("p/a/b.py", b"").encode()

    tree.write("p/a", "text")
    with pytest.raises(InputError, match="'p/a' clashes with a folder"):
        audit(wheel(tree, "any", edit=edit))


def test_a_linux_tag_that_no_installer_knows(tree):
    tree.write("p/a.py", "x = 1")
    assert (
        "not a valid" in only_finding(wheel(tree, "manylinux_2_17"), "error", "wrong-tag").message
    )


@pytest.mark.parametrize("needed", ["libdl.so.1", "libm.so.2"])
def test_a_jars_library_for_solaris_may_name_no_libc(tree, outside, needed):
    tree.library("SunOS/a.so", "", "-nostdlib", outside.library(needed))
    tree.library("Linux/a.so")
    only_finding(jar(tree), "note", "not-examined", profile="manylinux_2_17")


def test_java_has_loaded_libjvm_already(tree, outside):
    tree.library("a.so", PLAIN, outside.library("libjvm.so"))
    assert verdict(jar(tree)) == []
    only_finding(wheel(tree), "error", "missing-library")


def test_a_jars_parts_for_rare_processors(tree, outside):
    """MIPS calls its loader ld.so.1, and its programs have executable stacks as a rule."""
    for number in (8, 20, 43, 50):
        flags = (outside.library("ld.so.1"), "-Wl,-z,execstack")
        overwrite(tree.library(f"{number}/a.so", PLAIN, *flags), 18, bytes([number]))
    assert verdict(jar(tree)) == [("warning", "executable-stack")]
    assert " against 4 platforms: " in format_text(audit_paths([jar(tree)]))
