"""Wheels that share a process or an installation, and what systems bring with them."""

import shlex

import pytest

from buildkit.audit import audit_paths
from buildkit.audit.report import format_text
from tests.support.elf import (
    AARCH64,
    GCC,
    NEEDS_GLIBC_2_34,
    OPENMP,
    PLAIN,
    RUNPATH,
    Tree,
    complaint_of_python,
    module,
)
from tests.support.wheels import audit, jar, only_finding, verdict, wheel, write_profile

BESIDE = RUNPATH + "$ORIGIN"


def with_library(folder, project, function):
    tree = Tree(folder / project)
    library = tree.library(f"{project}/libtensor.so", f"void {function}(void) {{}}")
    source = module(before=f"void {function}(void);", first=f"{function}()")
    tree.library(f"{project}/core.so", source, library, BESIDE)
    return tree, wheel(tree, project=project)


def test_one_soname_for_two_libraries(tmp_path):
    (one, first), (two, second) = (with_library(tmp_path, it, f"op_{it}") for it in ("a", "b"))
    assert "op_b" in complaint_of_python("import a.core, b.core", one, two)
    findings = [each.findings for each in audit_paths([first, second]).artifacts]
    assert [(each.rule, each.severity) for [each] in findings] == [("soname-clash", "warning")] * 2
    assert "the other lacks op_b" in findings[1][0].message
    _, same = with_library(tmp_path, "c", "op_a")
    assert [each.findings for each in audit_paths([first, same]).artifacts] == [(), ()]


def test_a_library_from_a_required_wheel(tree, outside):
    tree.library("p/a.so", PLAIN, outside.library("p/libinference.so"), BESIDE)
    back = wheel(outside, project="engine")
    assert not audit_paths([wheel(tree), back]).ok
    front = wheel(tree, requires=["engine==1.0"])
    assert [each.findings for each in audit_paths([front, back]).artifacts] == [(), ()]
    assert not audit_paths([wheel(tree, requires=["engine==2.0"]), back]).ok


def test_fast_math_flushes_for_the_whole_process(tree):
    tree.library("p/core.so", module(), "-ffast-math")
    check = "import p.core; tiny = 2.0 ** -1022; assert repr(tiny / 4) != '0.0'"
    assert complaint_of_python(check, tree) == "AssertionError"
    only_finding(wheel(tree), "warning", "fast-math")


@pytest.mark.parametrize(("cc", "arch"), [(GCC, "x86_64"), (AARCH64, "aarch64")])
def test_fast_math_is_found_in_a_stripped_library_and_not_in_a_program(tree, cc, arch):
    tree.program("p/solver", "int main(void) {}", "-Ofast", cc=cc)
    tree.library("p/a.so", PLAIN, "-Ofast", "-s", cc=cc)
    built = wheel(tree, f"manylinux_2_36_{arch}")
    assert only_finding(built, "warning", "fast-math").file == "p/a.so"


def test_libraries_that_the_tag_allows_or_implies(tree, outside, tmp_path):
    x11, xcb = outside.library("libX11.so.6"), outside.library("libxcb.so.1")
    tree.library("p/a.so", PLAIN, x11, xcb)
    built = wheel(tree, "manylinux_2_28_x86_64")
    assert "libx11-6" in only_finding(built, "note", "seldom-installed").fix
    profile = write_profile(tmp_path, 'runtime.libraries = ["libX11.so.6"]')
    assert verdict(built, profile=profile) == []


def test_a_report_on_many_leads_with_the_failures_and_counts_the_clean(tree):
    tree.library("p/a.so")
    wheels = [wheel(tree, project=name) for name in "abc"]
    tree.library("z/a.so", NEEDS_GLIBC_2_34)
    wheels.append(wheel(tree, "manylinux_2_17_x86_64", project="z"))
    first, failure, *_, last = format_text(audit_paths(wheels)).split("\n\n")
    assert (first, last) == ("1 of 4 failed", "3 more passed with no finding")
    assert failure.startswith(f"FAIL {wheels[-1]}")


@pytest.mark.toolchain
@pytest.mark.parametrize("profile", [None, "manylinux_2_17"])
@pytest.mark.parametrize("folder", ["it's here", "dist"])
def test_the_printed_repair_works_when_pasted(cli, tmp_path, monkeypatch, profile, folder):
    monkeypatch.chdir(tmp_path)
    tree = Tree(tmp_path / folder / "tree")
    tree.library("p/a.so", OPENMP, "-lgomp")
    [error] = audit(wheel(tree, "manylinux_2_17_x86_64"), profile=profile).errors
    program, *arguments = shlex.split(error.fix, comments=True)
    result = cli(*arguments)
    assert (program, result.returncode) == ("buildkit", 0), result.stderr
    assert "bundled from" in result.stdout


def test_a_library_that_distributions_split_off_gets_a_note(tree, outside, tmp_path):
    tree.library("p/core.so", module(), outside.library("libnsl.so.1"))
    built = wheel(tree)
    assert "dnf install libnsl" in only_finding(built, "note", "seldom-installed").fix
    listed = write_profile(tmp_path, '[runtime]\nlibraries = ["libnsl.so.1"]')
    assert ("note", "seldom-installed") not in verdict(built, profile=listed)


@pytest.mark.parametrize(
    ("archive", "name", "source"),
    [
        ("function.zip", "demo/core.abi3.so", module()),
        ("function.zip", "demo/lib/libio.so", PLAIN),
        ("fat.jar", "linux-aarch64/librank.so", PLAIN),
    ],
)
def test_an_archive_may_not_have_a_binary_only_for_another_processor(tree, archive, name, source):
    tree.write("demo/__init__.py", "")
    tree.library("other/core.so", module())
    tree.library("other/libio.so")
    tree.library(name, source, cc=AARCH64)
    profile = "manylinux_2_28"
    assert only_finding(jar(tree, archive), "error", "wrong-cpu", profile=profile).file == name
    assert audit(jar(tree, archive)).ok == (source == PLAIN)
    tree.library(name.replace("/", "-x86_64/", 1), source)
    assert audit(jar(tree, archive), profile=profile).ok
