"""Stacks, thread-local storage, alignment and relocations."""

import pytest

from tests.support.elf import (
    AARCH64,
    MAIN,
    MUSL,
    PLAIN,
    PT_GNU_STACK,
    PT_LOAD,
    PT_NOTE,
    RPATH,
    edit_segment,
)
from tests.support.wheels import MUSLLINUX, audit, only_finding, verdict, wheel

INITIAL_EXEC = "-ftls-model=initial-exec"
ARM_TAG = "manylinux_2_28_aarch64"


def thread_local(size):
    return f"__thread char buffer[{size}]; char *get(void) {{ return buffer; }}"


def test_an_executable_stack_fails_every_manylinux_tag(tree):
    tree.library("p/a.so", PLAIN, "-Wl,-z,execstack")
    built = wheel(tree, "manylinux_2_17_x86_64")
    assert "2.41" in only_finding(built, "error", "executable-stack").message
    only_finding(built, "error", "executable-stack", profile="manylinux_2_17")
    only_finding(built, "warning", "executable-stack", profile="occlum")


def test_a_program_may_have_an_executable_stack(tree):
    assert verdict(tree.program("tool", MAIN, "-Wl,-z,execstack")) == []


def test_no_word_on_the_stack_means_executable_on_x86_only(tree):
    edit_segment(tree.library("p/a.so"), PT_GNU_STACK, type=0)
    assert "no PT_GNU_STACK" in only_finding(wheel(tree), "error", "executable-stack").message
    edit_segment(tree.library("p/a.so", cc=AARCH64), PT_GNU_STACK, type=0)
    assert verdict(wheel(tree, ARM_TAG)) == []


@pytest.mark.parametrize(
    ("size", "severity"), [(8, "warning"), (1600, "warning"), (1800, "error"), (65536, "error")]
)
def test_static_tls_against_glibcs_reserve(tree, dlopen, size, severity):
    library = tree.library("p/a.so", thread_local(size), INITIAL_EXEC)
    assert ("static TLS block" in dlopen(library)) is (severity == "error")
    assert f"{size} bytes" in only_finding(wheel(tree), severity, "static-tls").message


def test_dynamic_tls_has_no_limit(tree, dlopen):
    assert dlopen(tree.library("p/a.so", thread_local(65536))) == ""
    assert verdict(wheel(tree)) == []


def test_static_tls_is_seen_on_aarch64_where_no_flag_marks_it(tree):
    tree.library("p/a.so", f"static {thread_local(65536)}", INITIAL_EXEC, cc=AARCH64)
    only_finding(wheel(tree, ARM_TAG), "error", "static-tls")


def test_static_tls_that_another_library_forces(tree, dlopen):
    owner = tree.library("p/libowner.so", thread_local(65536))
    source = "extern __thread char buffer[]; char first(void) { return buffer[0]; }"
    user = tree.library("p/a.so", source, INITIAL_EXEC, owner, f"{RPATH}$ORIGIN")
    assert "static TLS block" in dlopen(user)
    assert only_finding(wheel(tree), "error", "static-tls").file == "p/libowner.so"


def test_static_tls_is_fine_when_a_program_starts(tree):
    library = tree.library("p/libb.so", thread_local(65536), INITIAL_EXEC)
    tree.program("p/tool", MAIN, library, f"{RPATH}$ORIGIN")
    assert verdict(wheel(tree)) == []


def test_an_allocator_may_be_meant_for_ld_preload(tree):
    allocator = f"{thread_local(4096)} char malloc, free;"
    tree.library("p/libjemalloc.so", allocator, INITIAL_EXEC, "-fno-builtin")
    assert "LD_PRELOAD" in only_finding(wheel(tree), "warning", "static-tls").message
    tree.library("p/a.so", PLAIN, tree.root / "p/libjemalloc.so", f"{RPATH}$ORIGIN")
    only_finding(wheel(tree), "error", "static-tls")


def test_musl_cannot_dlopen_any_static_tls(tree, dlopen):
    library = tree.library("p/a.so", thread_local(4), INITIAL_EXEC, cc=MUSL)
    assert "initial-exec TLS resolves to dynamic definition" in dlopen(library, cc=MUSL)
    only_finding(wheel(tree, MUSLLINUX), "error", "static-tls")


def test_misalignment_as_patchelf_0_18_leaves_it(tree, dlopen):
    library = tree.library("p/a.so")
    edit_segment(library, PT_LOAD, align=0x200000)
    only_finding(wheel(tree, "manylinux_2_34_x86_64"), "error", "misaligned-segment")
    assert dlopen(library) == ""
    only_finding(wheel(tree, "manylinux_2_35_x86_64"), "warning", "misaligned-segment")


def test_misalignment_within_a_page_fails_everywhere(tree, dlopen):
    library = tree.library("p/a.so")
    edit_segment(library, PT_NOTE, type=PT_LOAD, offset=0, address=0x10008, align=0x1000)
    assert "not page-aligned" in dlopen(library)
    only_finding(wheel(tree), "error", "misaligned-segment")


def test_small_pages_on_aarch64(tree):
    tree.library("p/a.so", PLAIN, "-Wl,-z,max-page-size=4096", cc=AARCH64)
    assert "4096" in only_finding(wheel(tree, ARM_TAG), "error", "page-size").message


def test_text_relocations(tree, dlopen):
    library = tree.library("p/a.so", 'int x; __asm__(".text\\n.quad x");', "-Wl,-z,notext")
    assert dlopen(library) == ""
    only_finding(wheel(tree), "warning", "text-relocations")


def test_the_static_tls_of_libraries_that_load_together_adds_up(tree, dlopen):
    source = f"static {thread_local(1000)}"
    needed = tree.library("p/libb.so", source, INITIAL_EXEC)
    library = tree.library("p/a.so", source, INITIAL_EXEC)
    assert verdict(wheel(tree)) == [("warning", "static-tls")]
    tree.library("p/a.so", source, INITIAL_EXEC, needed, f"{RPATH}$ORIGIN")
    assert "static TLS block" in dlopen(library)
    [error] = audit(wheel(tree)).errors
    assert (error.rule, error.file) == ("static-tls", "p/a.so")
    assert "2000 bytes" in error.message


@pytest.mark.parametrize("flags", [("-shared", "-Wl,-z,nodlopen"), ("-pie", "-rdynamic")])
def test_a_module_that_dlopen_refuses(tree, dlopen, flags):
    module = tree.program("p/a.so", f"void PyInit_a(void) {{}}\n{MAIN}", "-fPIC", *flags)
    assert "cannot" in dlopen(module)
    only_finding(wheel(tree), "error", "dlopen-refused")
