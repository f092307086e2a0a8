"""The libnd4j recipe, on a stand-in for its tree. See tests/upstream for the real one."""

import json
import os
import shutil
from pathlib import Path
from uuid import uuid4

import pytest

from buildkit import Context, InputError, plan_wheel
from buildkit.binary import read_elf
from buildkit.core.context import fingerprint
from buildkit.core.files import link_tree
from tests.support import wheels
from tests.support.builds import OLD_GLIBC, build
from tests.support.elf import Tree, tool
from tests.support.fatbins import cuobjdump, toolkit
from tests.support.libnd4j import write_deeplearning4j, write_repositories
from tests.support.projects import snapshot, write_tree
from tests.support.servers import serve_folder

pytestmark = pytest.mark.toolchain

# What JavaCPP's plugin does: compile a JNI library against LIBND4J_HOME, and put both in a jar.
MAVEN = """
    #!/bin/sh -e
    for argument; do
        case $argument in -Djavacpp.platform.compiler=*) compiler=${argument#*=} ;; esac
    done
    built=$LIBND4J_HOME/blasbuild/cpu
    mkdir -p nd4j/native/target && cd nd4j/native/target
    printf '#include <%s.h>\\n' legacy/NativeOps config flatbuffers dlfcn >jni.cpp
    echo 'void* jni() { return dlopen(buildInfo(), 0); }' >>jni.cpp
    "${JNI_COMPILER:-$compiler}" -shared -fPIC jni.cpp -o libjnind4jcpu.so \\
        -ldl -Wl,-rpath,'$ORIGIN/' \\
        -I"$LIBND4J_HOME/include" -I"$built/include" -I"$built/flatbuffers-src/include" \\
        -L"$built/blas" -lnd4jcpu
    cp "$built/blas/libnd4jcpu.so" "$built/blas/libgomp.so.1" .
    python -m zipfile -c nd4j-native-1.0.0-linux-x86_64.jar *.so*
"""
NVIDIA = {"cublas": 12, "cusolver": 11, "cudnn": 9}


@pytest.fixture(scope="module")
def git(tmp_path_factory):
    return write_repositories(tmp_path_factory.mktemp("repositories"))


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    """Options for an installed toolkit: the real nvcc, and empty libraries for the huge ones."""
    folder = tmp_path_factory.mktemp("cuda")
    link_tree(toolkit("12.9").root, root := folder / "toolkit")
    options = ["--cuda", root]
    for name, major in NVIDIA.items():
        package, soname = Tree(folder / name), f"lib{name}.so.{major}"
        (library := package.root / "nvidia" / name / "lib" / soname).parent.mkdir(parents=True)
        tool(
            "gcc", "-shared", "-nostdlib", f"-Wl,-soname,{soname}", "-xc", os.devnull, "-o", library
        )
        shutil.copy(library, root / f"targets/x86_64-linux/lib/lib{name}.so")
        platform = "manylinux_2_17_x86_64"
        options += ["--with", wheels.wheel(package, platform, project=f"nvidia_{name}_cu12")]
    (root / "targets/x86_64-linux/include/cudnn.h").touch()
    return options


def build_library(cli, tree, *arguments, **options):
    result = cli(
        "build", "libnd4j", "--source", tree, *OLD_GLIBC, *arguments, "--format", "json", **options
    )
    assert result.returncode == 0, result.stderr
    (library,) = json.loads(result.stdout)["libraries"]
    return library | {"stderr": result.stderr}


def test_the_cpu_library_is_laid_out_for_maven_whose_jar_is_audited(cli, tmp_path, git):
    tree = write_deeplearning4j(tmp_path / "deep learning")
    before = snapshot(tree)
    write_tree(tmp_path / "bin", {"mvn": MAVEN}).joinpath("mvn").chmod(0o755)
    env = git | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    options = ("--feature", "AVX2,onednn", "-j", "3", "--maven", "-o", tmp_path / "my dist")
    library = build_library(cli, tree, *options, env=env)

    home = tmp_path / "my dist/libnd4j-avx2-onednn"
    assert library["path"] == str(home)
    assert "glibc 2.17 HAVE_ONEDNN\nbinary level: 2" in library["test"]["output"]
    assert (home / "include/generated/include_ops.h").is_file()
    built = read_elf(home / "blasbuild/cpu/blas/libnd4jcpu.so")
    assert {"libopenblas.so.0", "libgomp.so.1"} <= set(built.needed)
    assert (*built.rpath, *built.runpath) == ("$ORIGIN/",)
    assert "depends on BUILDKIT_HOME" not in library["stderr"]
    for expected in ("buildthreads=3", "helper=onednn", "extension=-onednn-avx2", "from :nd4j"):
        assert expected in library["next_command"]
    (jar,) = library["products"]
    assert (jar["ok"], Path(jar["path"]).parent) == (True, home)
    assert {"jni-g++", Path(jar["path"]).name} <= set(library["files"])
    assert snapshot(tree) == before

    # The second run needs no repository, and the machine's own compiler is caught.
    env = {"PATH": env["PATH"], "JNI_COMPILER": "g++"}
    again = cli("build", "libnd4j", "--source", tree, *OLD_GLIBC, *options, "--offline", env=env)
    assert again.returncode == 1
    assert "libjnind4jcpu.so" in again.stderr and "GLIBC_2.34" in again.stderr


def test_a_wheel_from_a_release_archive_has_a_loader_and_no_host_paths(cli, tmp_path, git):
    tree = write_deeplearning4j(tmp_path / "deeplearning4j-1.0.0-M2.1")
    with (tree / "libnd4j/blas/CMakeLists.txt").open("a") as cmake:
        cmake.write("set(CMAKE_VERBOSE_MAKEFILE ON)\n")
    shutil.make_archive(tmp_path / "served/release", "gztar", tmp_path, tree.name)
    recipe = shutil.copytree(Path(plan_wheel("libnd4j").source.recipe_folder), tmp_path / "recipe")
    with serve_folder(tmp_path / "served") as address:
        release = f'[versions."1.0.0+m{os.getpid()}"]\nurl = "{address}/release.tar.gz"\n'
        with (recipe / "recipe.toml").open("a") as file:
            file.write(release)
        wheel = build(cli, f"{recipe}==1.0.0-M{os.getpid()}", *OLD_GLIBC, "-o", tmp_path, env=git)
    assert "has no checksum" in wheel["stderr"]
    assert wheel["path"].endswith("-py3-none-manylinux_2_17_x86_64.whl")
    log = Path(wheel["log"]).read_text()
    assert "-march=x86-64" in log
    assert not [each for each in ("-I/usr/", "-L/usr/", "-L/lib") if each in log]
    code = (
        "import ctypes, libnd4j; dot = libnd4j.load().dot; dot.restype = ctypes.c_double; "
        "print(dot(2, (ctypes.c_double * 2)(3, 4)))"
    )
    result = cli("run", *OLD_GLIBC, "--with", wheel["path"], "--", "python", "-c", code)
    assert result.stdout == "25.0\n", result.stderr


@pytest.mark.parametrize(
    ("newer", "compute", "sass", "ptx"),
    [
        (False, "7.0,8.6+PTX", ["sm_70", "sm_86"], ["sm_86"]),
        (True, "75 90", ["sm_75", "sm_90"], []),
    ],
)
def test_cuda_in_both_generations(cli, tmp_path, git, cuda, newer, compute, sass, ptx):
    tree = write_deeplearning4j(tmp_path / "tree", newer=newer)
    options = ("--compute", compute, "--feature", "cudnn", "-o", tmp_path)
    library = build_library(cli, tree, *options, *cuda, env=git)
    built = tmp_path / "libnd4j-cuda-cudnn/blasbuild/cuda/blas/libnd4jcuda.so"
    assert tuple(map(sorted, cuobjdump(built))) == (sass, ptx)
    assert "glibc 2.17 HAVE_CUDNN" in library["test"]["output"]
    assert ("libcudart.so.12" in read_elf(built).needed) == newer
    assert [each.name for each in built.parent.glob("libcu*")] == ["libcudart.so.12"] * newer
    assert ":nd4j-cuda-12.9" in library["next_command"]
    assert "change-cuda-versions.sh 12.9 && env" in library["next_command"]
    assert library["stderr"].index("poms are for CUDA 11.6") < library["stderr"].index("Compiling")


def test_what_the_newer_generation_would_silently_drop_is_refused(cli, tmp_path, git, cuda):
    tree = write_deeplearning4j(tmp_path / "tree", newer=True)
    options = ("--source", tree, *OLD_GLIBC, "--compute", "9.0+PTX", "--dry-run")
    result = cli("build", "libnd4j", *options, *cuda, env=git)
    assert (result.returncode, "cannot express 9.0+PTX" in result.stderr) == (2, True)


def test_maven_is_missed_before_the_build(cli, tmp_path):
    result = cli("build", "libnd4j", "--maven", "-o", tmp_path, env={"PATH": tmp_path})
    assert (result.returncode, "needs mvn" in result.stderr) == (3, True)


def test_a_lock_holds_a_cloned_branch_to_its_commit(cli, tmp_path, git):
    tree, repository = write_deeplearning4j(tmp_path / "tree"), tmp_path / f"{uuid4()}.git"
    original = git["GIT_CONFIG_KEY_0"].removeprefix("url.").removesuffix(".insteadOf")
    tool("git", "clone", "-q", f"{original}flatbuffers.git", repository)
    tool("git", "-C", repository, "checkout", "-qb", "moving")
    (tree / "libnd4j/CMakeLists.txt.in").write_text(
        f"GIT_REPOSITORY {repository}\nGIT_TAG moving\n"
    )
    options = ("libnd4j", "--source", tree, *OLD_GLIBC, "--no-test", "--lock-file", tmp_path / "l")
    assert cli("lock", *options, env=git).returncode == 0
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    tool("git", "-C", repository, *author, "commit", "-q", "--allow-empty", "-m", "later")
    mirror = (
        Context().folder("downloads") / f"git-flatbuffers-{fingerprint(str(repository), 'moving')}"
    )
    shutil.rmtree(mirror)
    result = cli("fetch", *options, env=git)
    assert (result.returncode, "Cloning flatbuffers" in result.stderr) == (0, True), result.stderr


def test_a_repository_that_cannot_be_cloned_names_the_cure(cli, tmp_path):
    tree = write_deeplearning4j(tmp_path / "tree")
    (tree / "libnd4j/CMakeLists.txt.in").write_text(f"GIT_REPOSITORY {tmp_path}/absent\n")
    result = cli("build", "libnd4j", "--source", tree, *OLD_GLIBC, "-o", tmp_path)
    assert (result.returncode, "insteadOf" in result.stderr) == (3, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["mkldnn"]}, "Choose from: .*onednn"),
        ({"features": ["cudnn"]}, "needs CUDA"),
        ({"features": ["onednn"], "compute": "8.6"}, "not for CUDA"),
        ({"features": ["avx2", "avx512"]}, "exclude each other"),
        ({"features": ["avx2"], "profile": "occlum"}, "needs a CPU of level x86-64-v3"),
        ({"profile": "manylinux_2_28-aarch64"}, "only for x86_64"),
    ],
)
def test_features_that_cannot_be(options, message):
    with pytest.raises(InputError, match=message):
        plan_wheel("libnd4j", **options)


def test_the_profiles_cpu_level_picks_the_extension(tmp_path):
    profile = wheels.write_profile(tmp_path, 'cpu = "x86-64-v4"')
    defines = plan_wheel("libnd4j==1.0.0-M2.1", profile, test=False).defines
    assert (defines["SD_EXTENSION"], defines["SD_ARCH"]) == ("avx512", "skylake-avx512")


def test_the_list_of_recipes_says_that_the_real_tree_is_untried(cli):
    assert "never run on the real tree" in cli("recipes").stdout
