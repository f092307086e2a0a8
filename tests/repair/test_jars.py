"""A tiny JNI project's jar, audited, repaired, and loaded by a real JVM on glibc 2.17."""

import json
import os
import zipfile

import pytest

from buildkit import CheckFailedError, InputError, UnavailableError, repair_jar, smoke_test_jar
from buildkit.java.repair import expand_class_path, with_manifests_class_paths
from tests.support.builds import OLD_GLIBC, contents
from tests.support.elf import AARCH64, GXX, NEEDS_GLIBC_2_34, RUNPATH, Tree
from tests.support.java import javac, write_jar
from tests.support.projects import write_tree
from tests.support.wheels import audit, files_of, verdict, write_zip

pytestmark = pytest.mark.toolchain

LIBRARY = "demo/linux-x86_64/libdemo.so"
JNI = "int help(void); int Java_demo_Native_answer(void) { return help(); }"
# Like most loaders, it unpacks the files that it names, and lets an absent one pass.
LOADER = """
    package demo;
    import java.nio.file.*;

    public class Native {
        static {
            try {
                Path folder = Files.createTempDirectory("demo");
                for (String name : new String[] {"libhelp.so", "libdemo.so"}) {
                    var content = Native.class.getResourceAsStream("linux-x86_64/" + name);
                    if (content != null) Files.copy(content, folder.resolve(name));
                }
                System.load(folder.resolve("libdemo.so").toString());
            } catch (java.io.IOException error) {
                throw new IllegalStateException(error);
            }
        }
        public static native int answer();
    }
"""
# It needs a replacement for glibc 2.26's reallocarray, and a new libstdc++.
TOO_NEW = """
    #include <cstdlib>
    #include <stdexcept>
    #include <string>
    extern "C" int Java_demo_Native_answer() {
        try { throw std::runtime_error(reallocarray(nullptr, 2, 2) ? "42" : "0"); }
        catch (const std::exception &error) { return std::stoi(error.what()); }
    }
"""
PROGRAM = """
    public class Main {
        public static void main(String[] none) { System.out.println("is " + demo.Native.answer()); }
    }
"""


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    return javac(tmp_path_factory.mktemp("classes"), {"demo/Native.java": LOADER})


@pytest.fixture
def jar_needing(classes, tree, outside):
    def make(name, source=JNI, **more):
        needed = outside.library(name, "int help(void) { return 42; }")
        library = tree.library("libdemo.so", source, needed, f"{RUNPATH}{outside.root}")
        files = classes | {LIBRARY: library.read_bytes()} | more
        return write_jar(tree.root / "demo.jar", files)

    return make


def test_the_audit_and_the_jvm_agree_before_and_after_a_repair(cli, jar_needing, outside, tmp_path):
    foreign = (
        Tree(tmp_path / "arm").library("libdemo.so", NEEDS_GLIBC_2_34, cc=AARCH64).read_bytes()
    )
    others = {"demo/linux-aarch64/libdemo.so": foreign, "META-INF/A.SF": "of the old contents"}
    jar = jar_needing("libhelp.so", **others)
    assert cli("audit", jar, *OLD_GLIBC).returncode == 1

    result = cli("repair", jar, *OLD_GLIBC, "-L", outside.root, "--format", "json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    repaired = json.loads(result.stdout)["jar"]
    files = contents(repaired := tmp_path / repaired)
    assert files.keys() ^ contents(jar).keys() == {"demo/linux-x86_64/libhelp.so", "META-INF/A.SF"}
    assert files["demo/linux-aarch64/libdemo.so"] == foreign
    assert verdict(repaired, profile="manylinux_2_17") == [("note", "not-examined")]

    failed = smoke_test_jar(jar_needing("libhelp.so"), "manylinux_2_17")
    assert (failed.passed, "libhelp.so: cannot open" in failed.output) == (False, True)
    script = write_tree(tmp_path, {"Main.java": PROGRAM}) / "Main.java"
    result = cli("test", repaired, *OLD_GLIBC, "--script", script)
    summary = "CPU not proved. The test ran without error on glibc 2.17 with Java"
    assert f"through demo.Native\nis 42\n{summary}" in result.stdout


def test_a_backported_jar_runs_with_the_setting_that_repair_prints(classes, tree, tmp_path):
    tree.library(LIBRARY, TOO_NEW, cc=GXX)
    jar = write_jar(tmp_path / "demo.jar", classes | files_of(tree))
    fixes = [each.fix for each in audit(jar, profile="manylinux_2_17").errors]
    assert fixes and all(each.startswith(f"buildkit repair {jar} --profile") for each in fixes)
    with pytest.raises(CheckFailedError, match="GLIBC_2") as refusal:
        repair_jar(jar, tmp_path / "out", profile="manylinux_2_17", backport=False)
    assert f"buildkit repair {jar} " in str(refusal.value)

    repaired = repair_jar(jar, tmp_path / "out", profile="manylinux_2_17")
    [warning] = repaired.report.artifacts[0].findings
    assert warning.rule == "library-path"
    assert warning.fix == f"start Java with LD_LIBRARY_PATH={repaired.library_path}"
    names = sorted(each.name.partition("-")[0] for each in repaired.library_path.iterdir())
    assert names == ["libbuildkit_compat", "libstdc++.so.6"]
    assert "META-INF/buildkit/x86_64/COPYING" in contents(repaired.jar)
    script = write_tree(tmp_path, {"Main.java": PROGRAM}) / "Main.java"
    result = smoke_test_jar(repaired.jar, "manylinux_2_17", script=script)
    assert (result.passed, "is 42" in result.output) == (True, True), result.output

    again = repair_jar(repaired.jar, tmp_path / "again", profile="manylinux_2_17")
    assert (again.changes, contents(again.jar)) == ((), contents(repaired.jar))


def test_a_jar_with_an_unknown_symbol_is_refused(classes, tree, tmp_path):
    tree.library(LIBRARY, "#include <malloc.h>\nlong used(void) { return mallinfo2().arena; }")
    jar = write_jar(tmp_path / "demo.jar", classes | files_of(tree))
    assert audit(jar, profile="manylinux_2_17").errors[0].fix.startswith("rebuild")
    with pytest.raises(CheckFailedError, match="mallinfo2"):
        repair_jar(jar, tmp_path / "out", profile="manylinux_2_17")
    assert not list(tmp_path.glob("out/*"))


def test_a_fat_jar_keeps_its_repeated_names_and_the_jvm_reads_the_last(
    jar_needing, outside, tmp_path
):
    files = contents(jar_needing("libhelp.so"))
    entries = [("LICENSE", b"one"), ("LICENSE", b"two"), *files.items()]
    stale = [(name, b"stale") for name in files if name.endswith(".class")]
    fat = write_zip(tmp_path / "fat.jar", stale + entries)
    repaired = repair_jar(
        fat, tmp_path / "out", profile="manylinux_2_17", library_dirs=[outside.root]
    ).jar
    with zipfile.ZipFile(repaired) as archive:
        assert archive.namelist().count("LICENSE") == 2
    script = write_tree(tmp_path, {"Main.java": PROGRAM}) / "Main.java"
    assert "is 42" in smoke_test_jar(repaired, "manylinux_2_17", script=script).output


def test_a_library_for_a_newer_glibc_fails_in_the_jvm_and_needs_a_backport(
    jar_needing, outside, tmp_path
):
    helper = outside.library("libhelp.so", "int help(void) { return 42; }").read_bytes()
    source = f"{NEEDS_GLIBC_2_34}\n{JNI}"
    jar = jar_needing("libhelp.so", source, **{"demo/linux-x86_64/libhelp.so": helper})
    with pytest.raises(CheckFailedError, match=r"(?s)cannot be repaired.*GLIBC_2\.34"):
        repair_jar(jar, tmp_path / "out", profile="manylinux_2_17", backport=False)
    assert not list(tmp_path.glob("out/*"))
    repaired = repair_jar(jar, tmp_path / "out").jar
    assert "GLIBC_2.34' not found" in smoke_test_jar(repaired, "manylinux_2_17").output


def test_a_library_that_the_loader_would_not_unpack_is_not_bundled(jar_needing, outside, tmp_path):
    jar, how = jar_needing("libother.so"), {"library_dirs": [outside.root]}
    with pytest.raises(CheckFailedError, match=r"no class names libother\.so.*--provided libother"):
        repair_jar(jar, tmp_path / "out", **how)
    assert repair_jar(jar, tmp_path / "out", provided=["libother.so"], **how).report.ok


def test_one_that_is_there_but_is_not_unpacked_keeps_its_warning(jar_needing, outside, tmp_path):
    other = outside.library("libother.so", "int help(void) { return 42; }").read_bytes()
    jar = jar_needing("libother.so", **{"demo/linux-x86_64/libother.so": other})
    assert verdict(repair_jar(jar, tmp_path / "out").jar) == [("warning", "unreachable-library")]


def test_a_library_is_pointed_at_the_copy_beside_it_and_not_at_a_variants(
    jar_needing, outside, tmp_path
):
    helper = outside.library("libhelp.so", "int help(void) { return 42; }").read_bytes()
    folders = ("demo/linux-x86_64-avx2", "demo/linux-x86_64")
    jar = jar_needing("libhelp.so", **{f"{folder}/libhelp.so": helper for folder in folders})
    assert repair_jar(jar, tmp_path / "out").changes == (f"{LIBRARY}: rpath is $ORIGIN",)


def test_an_executable_jar_keeps_its_script(jar_needing, outside, tmp_path):
    jar, script = jar_needing("libhelp.so"), b'#!/bin/sh\nexec java -jar "$0"\n'
    jar.write_bytes(script + jar.read_bytes())
    jar.chmod(0o755)
    repaired = repair_jar(jar, tmp_path / "out", library_dirs=[outside.root]).jar
    assert repaired.read_bytes().startswith(script + b"PK")
    assert (os.access(repaired, os.X_OK), verdict(repaired)) == (True, [])


def test_a_class_path_is_read_as_java_reads_it(tmp_path):
    write_tree(tmp_path, {"classes/demo/A.class": ""})
    manifest = "Manifest-Version: 1.0\r\nClass-Path: gone.jar ../my%20lib/\r\n b.jar\r\n"
    jar = write_jar(tmp_path / "classes/a.jar", {"META-INF/MANIFEST.MF": manifest})
    other = write_jar(tmp_path / "my lib/b.jar", {"META-INF/MANIFEST.MF": "Class-Path: b.jar"})
    entries = with_manifests_class_paths(expand_class_path([tmp_path / "classes"]))
    assert [each.resolve() for each in entries] == [jar.parent, jar, other]


def test_bad_input(classes, jar_needing, tmp_path):
    jar = jar_needing("libhelp.so")
    with pytest.raises(InputError, match="would replace"):
        repair_jar(jar, jar.parent)
    with pytest.raises(InputError, match="no native library"):
        smoke_test_jar(write_jar(tmp_path / "pure.jar", classes), "manylinux_2_17")
    with pytest.raises(InputError, match="not a Java source file"):
        smoke_test_jar(jar, script=tmp_path / "test.py")
    with pytest.raises(UnavailableError, match=r"(?s)no JVM for musl.*--java"):
        smoke_test_jar(jar, "musllinux_1_2")
