"""The ELF reader, against pyelftools and readelf, and on damaged files."""

from dataclasses import asdict
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from buildkit.binary import scan
from buildkit.binary.elf import read_elf
from buildkit.binary.elf_layout import DamagedElfError
from buildkit.binary.read import wheel_binaries
from tests.support.elf import (
    AARCH64,
    GCC,
    GXX,
    MAIN,
    MUSL,
    NEEDS_GLIBC_2_34,
    PLAIN,
    PT_DYNAMIC,
    PT_LOAD,
    RUNPATH,
    edit_dynamic,
    edit_segment,
    overwrite,
    remove_section_headers,
    tool,
)
from tests.support.elf_oracle import readelf_needed, readelf_version_needs, version_needs
from tests.support.wheels import wheel

DT_NEEDED, DT_SYMTAB, DT_RELASZ, DT_STRSZ, DT_GNU_HASH, DT_VERNEED = (
    1,
    6,
    8,
    10,
    0x6FFFFEF5,
    0x6FFFFFFE,
)
HUGE = 2**64 - 1


def assert_agrees_with_the_oracles(path):
    facts = read_elf(path)
    with path.open("rb") as file:
        table = ELFFile(file).get_section_by_name(".dynsym")
        symbols = [
            s for s in table.iter_symbols() if s.name and s["st_info"]["bind"] != "STB_LOCAL"
        ]
    assert facts.imports == {s.name for s in symbols if s["st_shndx"] == "SHN_UNDEF"}
    assert facts.exports == {s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF"}
    assert facts.needed == readelf_needed(path)
    assert version_needs(facts) == readelf_version_needs(path)
    return facts


@pytest.mark.parametrize("cc", [GCC, MUSL, AARCH64])
@pytest.mark.parametrize(
    "flag", ["-Wl,--hash-style=gnu", "-Wl,--hash-style=sysv", "-fvisibility=hidden"]
)
def test_generated_libraries(tree, cc, flag):
    facts = assert_agrees_with_the_oracles(tree.library("a.so", NEEDS_GLIBC_2_34, flag, cc=cc))
    assert "dlopen" in facts.required_imports
    assert "__cxa_finalize" in facts.imports - facts.required_imports
    assert facts.libc == ("musl" if cc == MUSL else "glibc")


@pytest.mark.parametrize("name", ["libstdc++.so.6", "libc.so.6"])
def test_large_real_libraries(name):
    facts = assert_agrees_with_the_oracles(Path(tool(GXX, f"-print-file-name={name}").strip()))
    assert (facts.kind, facts.soname) == ("library", name)
    assert {"GLIBCXX_3.4.21", "GLIBC_2.17"} & set(facts.versions_defined)


@pytest.mark.parametrize(
    ("cc", "flags", "machine"),
    [(GCC, ["-m32"], "i686"), (AARCH64, ["-mbig-endian"], "machine-183-64be")],
)
def test_other_word_sizes_and_byte_orders(tree, cc, flags, machine):
    options = [*flags, "-nostdlib", "-ftls-model=initial-exec"]
    script = tree.write("map", "V_1 { given; };")
    needed = tree.library(
        "libb.so", "void given(void) {}", *options, f"-Wl,--version-script={script}", cc=cc
    )
    source = "__thread int own[5]; void given(void); int f(void) { given(); return own[0]; }"
    facts = assert_agrees_with_the_oracles(tree.library("a.so", source, *options, needed, cc=cc))
    assert (facts.machine, facts.required_imports) == (machine, {"given"})
    assert (facts.uses_static_tls, facts.tls_size) == (True, 20)
    assert facts.version_needs[0].symbols == ("given",)


def test_section_headers_play_no_part(tree):
    program = tree.program("tool", f"{PLAIN}\n{MAIN}", f"{RUNPATH}$ORIGIN:/x")
    before = read_elf(program)
    assert (before.kind, before.interpreter) == ("program", "/lib64/ld-linux-x86-64.so.2")
    assert (before.rpath, before.runpath) == ((), ("$ORIGIN", "/x"))
    remove_section_headers(program)
    assert asdict(read_elf(program)) == asdict(before)


def test_an_endless_search_path_is_refused(tree):
    library = tree.library("a.so", PLAIN, RUNPATH + ":".join(f"/{n}" for n in range(2001)))
    with pytest.raises(DamagedElfError, match="2001 rpath entries"):
        read_elf(library)


def test_a_wheel_gives_the_same_facts_without_its_debug_files(tree):
    library = tree.library("p/a.so", PLAIN, "-g")
    tool("objcopy", "--only-keep-debug", library, tree.root / "p/a.debug")
    binaries = wheel_binaries(wheel(tree))
    assert {name: asdict(facts) for name, facts in binaries.items()} == {
        "p/a.so": asdict(read_elf(library))
    }


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: overwrite(path, 4, b"\7"), "word size"),
        (lambda path: overwrite(path, 16, b"\x99"), "its type"),
        (lambda path: overwrite(path, 32, b"\xff" * 8), "program header table ends"),
        (lambda path: overwrite(path, 54, b"\1\0"), "a program header has 1 bytes"),
        (lambda path: overwrite(path, 56, b"\xff\xff"), "program header table ends"),
        (lambda path: overwrite(path, 56, b"\0\0"), "no loadable segment"),
        (lambda path: edit_segment(path, PT_LOAD, size=HUGE), "loadable segment ends"),
        (lambda path: edit_segment(path, PT_DYNAMIC, address=HUGE), "no segment maps"),
        (lambda path: edit_segment(path, PT_DYNAMIC, type=0), "no dynamic segment"),
        (lambda path: edit_segment(path, PT_DYNAMIC, size=0), "dynamic segment"),
        (lambda path: edit_dynamic(path, DT_NEEDED, HUGE), "outside the string table"),
        (lambda path: edit_dynamic(path, DT_STRSZ, HUGE), "string table runs past"),
        (lambda path: edit_dynamic(path, DT_SYMTAB, HUGE), "symbol table is at"),
        (lambda path: edit_dynamic(path, DT_RELASZ, HUGE), "relocation table runs past"),
        (lambda path: edit_dynamic(path, DT_GNU_HASH, 0), "hash table"),
        (lambda path: edit_dynamic(path, DT_VERNEED, 0), "outside the string table|runs past"),
    ],
)
def test_absurd_counts_and_offsets(tree, spoil, cause):
    library = tree.library("a.so")
    spoil(library)
    with pytest.raises(DamagedElfError, match=cause):
        read_elf(library)
    with pytest.raises(DamagedElfError, match=cause):
        wheel_binaries(wheel(tree))


USES_NUMPY = """
void *PyImport_ImportModule(const char *);
const char *why = "numpy._core.umath failed to import";
void *start(void) { return PyImport_ImportModule("numpy"); }
"""


@pytest.mark.parametrize("layout", ["separate-code", "noseparate-code"])
def test_numpy_is_found_in_a_large_library_in_one_pass(tree, monkeypatch, layout):
    raw = tree.library("libbig.so", USES_NUMPY, f"-Wl,-z,{layout}").read_bytes()
    # Its tables stay at hand, but its strings are dropped before the section headers come.
    strings = raw.index(b"numpy._core")
    monkeypatch.setattr(scan, "KEPT_AT_START", strings // 64 * 64)
    monkeypatch.setattr(scan, "CHUNK_BYTES", strings // 64 * 64)
    monkeypatch.setattr(scan, "_KEPT_BEHIND", len(raw) - strings - 1024)
    passes = []

    def chunks():
        passes.append(None)
        return (raw[start : start + 64] for start in range(0, len(raw), 64))

    [found] = scan.scan_all([scan.FileToScan("libbig.so", len(raw), chunks)], kernel_paths=False)
    assert (found.elf.numpy.binding, found.elf.numpy.major, len(passes)) == ("Cython", 2, 1)
