"""Symbols that carry no version, and version tables that have fallen out of step."""

import pytest

from tests.support.elf import (
    GXX,
    PLAIN,
    PT_DYNAMIC,
    RUNPATH,
    overwrite,
    segments,
)
from tests.support.wheels import only_finding, verdict, wheel

DT_DEBUG = 21


def uses(symbol):
    return f"void {symbol}(void); void use(void) {{ {symbol}(); }}"


@pytest.mark.parametrize("symbol", ["__pow_finite", "__expf_finite"])
def test_a_function_that_glibc_keeps_only_for_versioned_references(tree, dlopen, symbol):
    library = tree.library("p/a.so", uses(symbol), "-lm")
    assert symbol in dlopen(library)
    finding = only_finding(wheel(tree), "error", "undefined-symbol")
    assert f"{symbol} with no version, which glibc refuses from 2.31 on" in finding.message


def test_a_name_that_only_the_static_filesystem_library_has(tree, dlopen):
    source = """
        #include <experimental/filesystem>
        bool there(const char *path) { return std::experimental::filesystem::exists(path); }
    """
    assert "filesystem" in dlopen(tree.library("p/a.so", source, cc=GXX))
    assert "-lstdc++fs" in only_finding(wheel(tree), "error", "undefined-symbol").fix
    assert dlopen(tree.library("p/a.so", source, "-lstdc++fs", cc=GXX)) == ""
    assert verdict(wheel(tree)) == []


def test_a_bare_name_of_a_newer_libstdcxx(tree, outside):
    old = outside.library("libstdc++.so.6", PLAIN)
    tree.library("p/a.so", uses("_ZNSt10filesystem6statusERKNS_7__cxx114pathE"), old)
    finding = only_finding(wheel(tree, "manylinux_2_17_x86_64"), "error", "runtime-too-new")
    assert "std::filesystem::status" in finding.message
    assert verdict(wheel(tree)) == []


@pytest.mark.parametrize("symbol", ["__isoc23_strtoll", "strlcpy"])
def test_a_bare_name_of_glibc_2_38_is_too_new_and_not_undefined(tree, symbol):
    tree.library("p/a.so", uses(symbol), "-nostdlib", "-fno-builtin")
    finding = only_finding(wheel(tree, "manylinux_2_28_x86_64"), "error", "glibc-too-new")
    assert f"{symbol} (2.38)" in finding.message
    assert verdict(wheel(tree, "manylinux_2_39_x86_64")) == []


def test_a_version_table_that_names_a_library_no_longer_needed(tree, outside, dlopen):
    versions = f"-Wl,--version-script={outside.write('versions', 'TREE_1 { global: grow; };')}"
    grow = "void grow(void) {}"
    old, new = (
        outside.library("libt.so.1", grow, versions),
        tree.library("p/libn.so", grow, versions),
    )
    library = tree.library("p/a.so", uses("grow"), old, new, RUNPATH + "$ORIGIN")
    [dynamic] = (each for each in segments(library).values() if each["type"] == PT_DYNAMIC)
    overwrite(library, dynamic["offset"], DT_DEBUG.to_bytes(8, "little"))  # the first DT_NEEDED
    assert dlopen(library)
    assert "asks libt.so.1" in only_finding(wheel(tree), "error", "stale-version-need").message


def test_packed_relocations_need_a_new_loader_even_if_no_version_says_so(tree):
    source = "static int x; int *pointer = &x;"  # with no version of libc's, ld adds none for them
    library = tree.library("libp.so", source, "-nostartfiles", "-Wl,-z,pack-relative-relocs")
    assert b"GLIBC_ABI_DT_RELR" not in library.read_bytes()
    found = only_finding(library, "error", "glibc-too-new", profile="manylinux_2_28")
    assert "2.36" in found.message
