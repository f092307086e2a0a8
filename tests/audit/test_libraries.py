"""The library search, held against the real loaders of glibc and musl."""

import pytest

from buildkit.audit import audit_paths
from tests.support.elf import AARCH64, GCC, MAIN, MUSL, OPENMP, PLAIN, RPATH, RUNPATH, Tree
from tests.support.wheels import (
    MANYLINUX,
    MUSLLINUX,
    audit,
    jar,
    only_finding,
    verdict,
    wheel,
    write_profile,
)

TAGS = {GCC: MANYLINUX, MUSL: MUSLLINUX}


@pytest.mark.parametrize("cc", [GCC, MUSL])
@pytest.mark.parametrize(
    ("top", "middle", "loads_on"),
    [
        (f"{RUNPATH}$ORIGIN/lib", None, [MUSL]),
        (f"{RPATH}$ORIGIN/lib", None, [GCC, MUSL]),
        (f"{RUNPATH}${{ORIGIN}}/lib", f"{RUNPATH}$ORIGIN", [GCC, MUSL]),
        (f"{RPATH}$ORIGIN/lib", f"{RUNPATH}$ORIGIN/elsewhere", [MUSL]),
        (f"{RPATH}$ORIGIN/lib", f"{RPATH}$ORIGIN/elsewhere", [GCC, MUSL]),
        (f"{RPATH}$ORIGIN/../p/./lib/", None, [GCC, MUSL]),
        (f"{RPATH}$ORIGIN/$LIB:$ORIGIN/lib", None, [GCC]),
        (f"{RPATH}$ORIGIN", None, []),
        (None, f"{RPATH}$ORIGIN", []),
    ],
)
def test_the_search_agrees_with_the_real_loader(tree, dlopen, cc, top, middle, loads_on):
    last = tree.library("p/lib/liblast.so", cc=cc)
    between = tree.library("p/lib/libmiddle.so", PLAIN, last, *filter(None, [middle]), cc=cc)
    library = tree.library("p/a.so", PLAIN, between, *filter(None, [top]), cc=cc)
    works = cc in loads_on
    assert (dlopen(library, cc=cc) == "") is works
    expected = [] if works else [("error", "unreachable-library")]
    assert verdict(wheel(tree, TAGS[cc])) == expected
    assert verdict(tree.root) == expected
    assert audit(library).ok is works


def test_an_unreachable_library_says_where_it_is_and_how_to_reach_it(tree):
    tree.library("p/a.so", PLAIN, tree.library("p.libs/libb.so"))
    found = only_finding(tree.root, "error", "unreachable-library")
    assert "bundled as p.libs/libb.so" in found.message
    assert found.fix == "relink with '-Wl,-rpath,$ORIGIN/../p.libs'"


def test_what_is_already_loaded_needs_no_search(tree, dlopen):
    last = tree.library("p/lib/liblast.so")
    between = tree.library("p/lib/libmiddle.so", PLAIN, last)
    library = tree.library("p/a.so", PLAIN, between, last, f"{RUNPATH}$ORIGIN/lib")
    assert dlopen(library) == ""
    assert verdict(wheel(tree)) == []


@pytest.mark.parametrize("cc", [GCC, MUSL])
def test_only_glibc_knows_a_loaded_library_by_its_soname(tree, outside, dlopen, cc):
    tree.library("p/libfile.so", PLAIN, "-Wl,-soname,libreal.so.1", cc=cc)
    needs = [outside.library(name, cc=cc) for name in ("libfile.so", "libreal.so.1")]
    library = tree.library("p/a.so", PLAIN, *needs, f"{RPATH}$ORIGIN", cc=cc)
    assert (dlopen(library, cc=cc) == "") is (cc == GCC)
    assert audit(wheel(tree, TAGS[cc])).ok is (cc == GCC)


def test_a_library_that_python_loads_first_is_only_a_warning(tree, dlopen):
    first = tree.library("p/lib/libb.so")
    library = tree.library("p/a.so", PLAIN, first)
    assert dlopen(first, library) == ""
    tree.write("p/__init__.py", 'import ctypes\nctypes.CDLL(__path__[0] + "/lib/libb.so")')
    only_finding(wheel(tree), "warning", "unreachable-library")


def test_a_library_for_another_processor_is_passed_over(tree, dlopen):
    tree.library("p/arm/libb.so", cc=AARCH64)
    needed = tree.library("p/x86/libb.so")
    library = tree.library("p/a.so", PLAIN, needed, f"{RPATH}$ORIGIN/arm:$ORIGIN/x86")
    assert dlopen(library) == ""
    [load] = [each for each in audit(tree.root).loads if each.root.name == "a.so"]
    assert [member.path for member in load.members] == ["p/a.so", "p/x86/libb.so"]


def test_a_cycle_ends_and_is_still_judged(tree, outside, dlopen):
    first = tree.library("p/liba.so")
    second = tree.library("p/libb.so", PLAIN, first, f"{RPATH}$ORIGIN")
    tree.library("p/liba.so", PLAIN, second, f"{RPATH}$ORIGIN")
    assert dlopen(first) == ""
    assert verdict(wheel(tree)) == []
    tree.library("p/liba.so", PLAIN, second, outside.library("libgone.so"), f"{RPATH}$ORIGIN")
    only_finding(wheel(tree), "error", "missing-library")


def test_origin_is_where_a_file_is_installed(tree):
    needed = tree.library("p-1.0.data/platlib/p/libb.so")
    tree.library("p/a.so", PLAIN, needed, f"{RPATH}$ORIGIN")
    to_package = f"{RPATH}$ORIGIN/../lib/python3.11/site-packages/p"
    tree.program("p-1.0.data/scripts/tool", MAIN, needed, to_package)
    assert verdict(wheel(tree)) == []
    tree.program("p-1.0.data/scripts/tool", MAIN, needed, f"{RPATH}$ORIGIN/../platlib/p")
    only_finding(wheel(tree), "error", "unreachable-library")


def test_links_in_a_folder_are_followed(tree):
    real = tree.library("lib/libb.so.1.2", PLAIN, "-Wl,-soname,libb.so.1")
    tree.program("bin/tool", MAIN, real, f"{RPATH}$ORIGIN/../lib")
    assert not audit(tree.root).ok
    (tree.root / "lib/libb.so.1").symlink_to(real.name)
    (tree.root / "lib/loop").symlink_to("loop")
    (tree.root / "lib/up").symlink_to("..")
    assert verdict(tree.root) == []


def test_a_link_to_a_folder_is_followed(tree, dlopen):
    library = tree.library(
        "bin/a.so", PLAIN, tree.library("lib/libb.so"), f"{RPATH}$ORIGIN/../lib64"
    )
    (tree.root / "lib64").symlink_to("lib")
    assert (dlopen(library), verdict(tree.root)) == ("", [])


def test_a_library_of_the_host_is_still_missing_on_the_target(tree, dlopen, tmp_path):
    assert dlopen(tree.library("p/a.so", OPENMP, "-fopenmp")) == ""
    for packed in (wheel(tree), jar(tree), tree.root, tree.root / "p/a.so"):
        assert "needs libgomp.so.1" in only_finding(packed, "error", "missing-library").message
        assert verdict(packed, provided=["libgomp.so.1"]) == []
    only_finding(wheel(tree, "linux_x86_64"), "warning", "missing-library")
    has_it = write_profile(tmp_path, '[runtime]\nlibraries = ["libgomp.so.1"]')
    assert verdict(jar(tree), profile=has_it) == []
    assert audit(jar(tree), profile=has_it).tag == "linux_x86_64"


def test_a_bare_libc_has_none_of_the_other_libraries_of_manylinux(tree, outside):
    library = tree.library("a.so", PLAIN, outside.library("libz.so.1"), "-lm")
    assert verdict(library, profile="manylinux_2_17") == []
    assert (
        "libz.so.1" in only_finding(library, "error", "missing-library", profile="occlum").message
    )


@pytest.mark.parametrize(
    ("needed", "requires", "expected"),
    [
        ("libnccl.so.2", ['nvidia-nccl-cu12; platform_system == "Linux"'], []),
        ("libcublasLt.so.12", ["NVIDIA_cublas.cu12>=12"], []),
        ("libcudart.so.12", ["nvidia-cuda-runtime-cu12"], []),
        ("libc10.so", ["torch (==2.9)"], []),
        ("libtbb.so.12", ["tbb"], []),
        ("libtbb.so.12", ['tbb; extra == "fast"'], [("warning", "optional-dependency")]),
        ("libcuda.so.1", [], [("warning", "driver-library")]),
        ("libpython3.13t.so.1.0", [], [("warning", "libpython")]),
        ("libcudart.so.11.0", ["nvidia-cuda-runtime-cu12"], [("error", "missing-library")]),
        ("libcudart.so.12", ["nvidia-nccl-cu12"], [("error", "missing-library")]),
        ("libgomp.so.1", ["torch", "numpy"], [("error", "missing-library")]),
        ("liblz4.so.1", ["lz4"], [("error", "missing-library")]),
        ("libc10.so", [], [("error", "missing-library")]),
        ("libp.so", ['p[fast]; extra == "all"'], [("error", "missing-library")]),
    ],
)
def test_libraries_from_declared_dependencies(tree, outside, needed, requires, expected):
    tree.library("p/a.so", PLAIN, outside.library(needed))
    assert verdict(wheel(tree, requires=requires)) == expected


def test_an_rpath_into_a_declared_dependency(tree, outside):
    tree.library("p/a.so", PLAIN, outside.library("libq.so"), f"{RPATH}$ORIGIN/../big_lib/lib")
    assert verdict(wheel(tree, requires=["big-lib"])) == []
    assert not audit(wheel(tree, requires=["numpy"])).ok


def test_a_missing_cuda_runtime_is_named_by_version(tree, outside):
    tree.library("a.so", PLAIN, outside.library("libcudart.so.8.0"))
    assert "CUDA 8 runtime" in only_finding(jar(tree), "error", "missing-library").message


def test_an_absolute_rpath_warns_unless_a_library_is_only_there(tree, outside, tmp_path):
    library = tree.library("p/a.so", PLAIN, f"{RUNPATH}/opt/lib/")
    assert "/opt/lib/" in only_finding(library, "warning", "absolute-rpath").message
    assert verdict(library, profile=write_profile(tmp_path, '[libc]\nrpath = ["/opt/lib"]')) == []
    tree.library("p/a.so", PLAIN, outside.library("libb.so"), f"{RUNPATH}{outside.root}")
    assert verdict(library) == [("error", "missing-library"), ("warning", "absolute-rpath")]


@pytest.mark.parametrize("rpath", [".", "$ORIGIN:", ":$ORIGIN", "../outside"])
def test_an_rpath_relative_to_the_working_directory(tree, outside, dlopen, rpath):
    library = tree.library("p/a.so", PLAIN, outside.library("libb.so"), f"{RPATH}{rpath}")
    assert dlopen(library, cwd=outside.root) == ""
    assert "libb.so" in dlopen(library)
    only_finding(wheel(tree), "warning", "relative-rpath", provided=["libb.so"])
    assert ("error", "missing-library") in verdict(wheel(tree))


@pytest.mark.parametrize(
    ("one", "other", "severities"),
    [
        ("libomp.so", "libiomp5.so", ["error", "error"]),
        ("libgomp.so.1", "libomp.so.5", ["warning", "warning"]),
        ("libgomp-a34b3233.so.1.0.0", "libgomp-e985bcbb.so.1.0.0", ["warning", "warning"]),
        ("libgomp-a34b3233.so.1.0.0", "libgomp-a34b3233.so.1.0.0", []),
    ],
)
def test_openmp_runtimes_across_the_inputs(tmp_path, one, other, severities):
    wheels = []
    for project, runtime in (("p", one), ("q", other)):
        tree = Tree(tmp_path / project)
        tree.library(
            f"{project}/a.so", PLAIN, tree.library(f"{project}/{runtime}"), f"{RPATH}$ORIGIN"
        )
        wheels.append(wheel(tree, project=project))
    findings = [each for artifact in audit_paths(wheels).artifacts for each in artifact.findings]
    assert [(f.rule, f.severity) for f in findings] == [("openmp-runtimes", s) for s in severities]
    assert verdict(wheels[0]) == []


def test_a_known_plugin_may_lack_a_library(tree, outside):
    absent = outside.library("libibverbs.so.1")
    tree.library("p/libcufile_rdma.so.1", PLAIN, absent)
    assert verdict(wheel(tree)) == [("warning", "optional-dependency")]
    tree.library("p/libcufile.so.0", PLAIN, absent)
    assert ("error", "missing-library") in verdict(wheel(tree))


def test_what_a_backport_adds_to_a_jar_needs_a_setting_and_is_checked(tree):
    added = tree.library("META-INF/buildkit/x86_64/libadded.so", "void f(void) {}")
    tree.library("p/libp.so", "void f(void); void g(void) { f(); }", added)
    assert "LD_LIBRARY_PATH" in only_finding(jar(tree), "warning", "library-path").fix
    tree.library("META-INF/buildkit/x86_64/libadded.so", "void other(void) {}")
    assert ("error", "undefined-symbol") in verdict(jar(tree))


def test_mpi_may_be_left_only_to_a_target_that_can_install_it(tree, outside):
    tree.library("p/a.so", PLAIN, outside.library("libmpi.so.12"))
    assert "MPICH" in only_finding(wheel(tree), "warning", "target-library").message
    assert verdict(wheel(tree), provided=["libmpi.so.12"]) == []
    assert ("error", "missing-library") in verdict(wheel(tree), profile="occlum")
