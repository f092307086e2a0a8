"""The libnd4j recipe, on a stand-in for its tree. See tests/upstream for the real one."""

import json
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest

import buildkit
from buildkit import CheckFailedError, Context, InputError, NextStep, load_recipe, plan_wheel
from buildkit.binary.elf import read_elf
from buildkit.builder.outputs.library import run_next_step
from buildkit.builder.runner import Runner
from buildkit.builder.source.git import redirect_clones
from buildkit.core.context import fingerprint
from buildkit.core.files import link_tree
from tests.support import wheels
from tests.support.builds import OLD_GLIBC, build, contents
from tests.support.elf import Tree, tool
from tests.support.fatbins import cuobjdump, toolkit
from tests.support.java import OPENBLAS, maven_environment
from tests.support.libnd4j import write_deeplearning4j, write_repositories
from tests.support.nd4j_modules import VERSION, modules, release
from tests.support.projects import snapshot, write_tree
from tests.support.servers import serve_folder

pytestmark = pytest.mark.toolchain

PROGRAM = """
    import org.nd4j.linalg.cpu.nativecpu.bindings.Nd4jCpu;

    public class Dot {
        public static void main(String[] arguments) {
            System.out.println(Nd4jCpu.dot(2, new double[] {3, 4}) + " " + Nd4jCpu.buildInfo());
        }
    }
"""
NVIDIA = {"cublas": 12, "curand": 10, "cusolver": 11, "cudnn": 9}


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
    for header in ("cudnn.h", "curand.h"):
        (root / "targets/x86_64-linux/include" / header).touch()
    return options


@pytest.fixture(scope="module")
def maven(tmp_path_factory):
    """The environment in which Maven finds the stand-in's released classes."""
    release(tmp_path_factory.mktemp("release"))
    return maven_environment()


def build_library(cli, tree, *arguments, **options):
    result = cli(
        "build", "libnd4j", "--source", tree, *OLD_GLIBC, *arguments, "--format", "json", **options
    )
    assert result.returncode == 0, result.stderr
    (library,) = json.loads(result.stdout)["libraries"]
    return library | {"stderr": result.stderr}


def test_the_cpu_library_reaches_java_through_its_own_jar_and_through_maven(
    cli, tmp_path, git, maven
):
    tree = write_deeplearning4j(tmp_path / "deep learning")
    before, dist = snapshot(tree), tmp_path / "my dist"
    options = ("--feature", "AVX2,onednn", "-j", "3", "-D", "OPTIMISATION=0", "-o", dist)
    library = build_library(cli, tree, *options, "--jar", "--maven", env=maven | git)

    home = dist / "libnd4j-avx2-onednn"
    assert library["path"] == str(home)
    assert "glibc 2.17 unoptimised HAVE_ONEDNN\nbinary level: 2" in library["test"]["output"]
    assert (home / "include/generated/include_ops.h").is_file()
    built = read_elf(home / "blasbuild/cpu/blas/libnd4jcpu.so")
    assert {"libopenblas.so.0", "libgomp.so.1"} <= set(built.needed)
    assert (*built.rpath, *built.runpath) == ("$ORIGIN/",)
    assert "depends on BUILDKIT_HOME" not in library["stderr"]
    assert "At -O0 with 3 jobs, a first build of libnd4j may take 0.3 to 0.5 h" in library["stderr"]
    log = Path(library["log"]).read_text()
    assert "cmake_pch.hxx.gch" in log and "-Winvalid-pch]" not in log
    assert snapshot(tree) == before

    for expected in ("buildthreads=3", "helper=onednn", "extension=-onednn-avx2", "from :nd4j"):
        assert expected in library["next_command"]
    (product,) = library["products"]
    assert (product["ok"], Path(product["path"]).parent) == (True, home)
    assert "absolute-rpath" not in json.dumps(product)
    assert {"jni-g++", Path(product["path"]).name} <= set(library["files"])

    jar = library["jar"]
    assert jar["path"] == str(dist / f"nd4j-native-{VERSION}-linux-x86_64-onednn-avx2.jar")
    files, folder = contents(jar["path"]), "org/nd4j/linalg/cpu/nativecpu/bindings"
    assert [name for name in files if not name.startswith("META-INF/")] == [
        f"{folder}/linux-x86_64-onednn-avx2/{name}"
        for name in ("libgomp.so.1", "libjnind4jcpu.so", "libnd4jcpu.so")
    ]
    files["config.h"] = (home / "blasbuild/cpu/include/config.h").read_bytes()
    for path in (Context().home, tmp_path):
        assert [name for name, content in files.items() if bytes(path) in content] == []
    assert "through org.nd4j.linalg.cpu.nativecpu.bindings.Nd4jCpu" in jar["test"]["output"]
    assert f"-Dfile={jar['path']}" in shlex.split(jar["install_command"])
    assert jar["gradle"] == [
        f'implementation(files("{jar["path"]}"))',
        f'implementation("org.nd4j:nd4j-native:{VERSION}")',
        'runtimeOnly("org.bytedeco:openblas:0.3.19-1.5.7:linux-x86_64")',
    ]

    # Our jar comes first, so Maven's supplies only the classes.
    script = write_tree(tmp_path, {"Dot.java": PROGRAM}) / "Dot.java"
    rest = (f"--with={OPENBLAS}", f"--with={OPENBLAS}:linux-x86_64", "--script", script, *OLD_GLIBC)
    result = cli("test", jar["path"], product["path"], *rest, env=maven)
    assert re.search(r"25\.0 GCC: .* glibc 2\.17 ", result.stdout), result.stdout + result.stderr
    assert "ran without error on glibc 2.17 with Java 21" in result.stdout


def test_what_maven_made_is_refused_if_it_needs_this_machines_glibc(tmp_path):
    """As when a pom ignores the compiler that it is given."""
    source = "#include <dlfcn.h>\nvoid* jni(void) { return dlopen(0, 0); }\n"
    write_tree(tmp_path, {"jni.c": source})
    step = NextStep(("gcc", "-shared", "-fPIC", "jni.c", "-o", "libjni.so"), products=("*.so",))
    plan = plan_wheel("libnd4j", "manylinux_2_17", as_library=True)
    with pytest.raises(CheckFailedError, match=r"(?s)libjni\.so.*GLIBC_2\.34"):
        run_next_step(Context(), plan, tmp_path, step, tmp_path / "log", tmp_path / "dist")


def test_a_wheel_from_a_release_archive_has_a_loader_and_no_host_paths(cli, tmp_path, git):
    tree = write_deeplearning4j(tmp_path / "deeplearning4j-1.0.0-M2.1")
    with (tree / "libnd4j/blas/CMakeLists.txt").open("a") as cmake:
        cmake.write("set(CMAKE_VERBOSE_MAKEFILE ON)\n")
    shutil.make_archive(tmp_path / "served/release", "gztar", tmp_path, tree.name)
    recipe = shutil.copytree(Path(plan_wheel("libnd4j").source.recipe_folder), tmp_path / "recipe")
    with serve_folder(tmp_path / "served") as address:
        listed = f'[versions."1.0.0+m{os.getpid()}"]\nurl = "{address}/release.tar.gz"\n'
        with (recipe / "recipe.toml").open("a") as file:
            file.write(listed)
        wheel = build(cli, f"{recipe}==1.0.0-M{os.getpid()}", *OLD_GLIBC, "-o", tmp_path, env=git)
    assert "has no checksum" in wheel["stderr"]
    assert wheel["path"].endswith("-py3-none-manylinux_2_17_x86_64.whl")
    log = Path(wheel["log"]).read_text()
    assert "-march=x86-64" in log and "unoptimised" not in wheel["test"]["output"]
    assert not [each for each in ("-I/usr/", "-L/usr/", "-L/lib") if each in log]
    code = (
        "import ctypes, libnd4j; dot = libnd4j.load().dot; dot.restype = ctypes.c_double; "
        "print(dot(2, (ctypes.c_double * 2)(3, 4)))"
    )
    result = cli("run", *OLD_GLIBC, "--with", wheel["path"], "--", "python", "-c", code)
    assert result.stdout == "25.0\n", result.stderr


def test_cuda_in_the_older_generation_with_a_jar(cli, tmp_path, git, cuda, maven):
    tree = write_deeplearning4j(tmp_path / "tree")
    options = ("--compute", "7.0,8.6+PTX", "--feature", "cudnn", "--jar", "-o", tmp_path)
    library = build_library(cli, tree, *options, *cuda, env=maven | git)
    assert "glibc 2.17 HAVE_CUDNN" in library["test"]["output"]
    assert library["next_command"] is None  # its poms know only CUDA 11
    shutil.unpack_archive(library["jar"]["path"], tmp_path / "jar", "zip")
    folder = tmp_path / "jar/org/nd4j/linalg/jcublas/bindings/linux-x86_64-cudnn"
    assert sorted(each.name for each in folder.iterdir()) == ["libjnind4jcuda.so", "libnd4jcuda.so"]
    code = tuple(map(sorted, cuobjdump(folder / "libnd4jcuda.so")))
    assert code == (["sm_70", "sm_86"], ["sm_86"])
    assert "libcudart.so.12" not in read_elf(folder / "libnd4jcuda.so").needed
    assert "through org.nd4j.linalg.jcublas.bindings.Nd4jCuda" in library["jar"]["test"]["output"]


def test_cuda_in_the_newer_generation(cli, tmp_path, git, cuda):
    tree = write_deeplearning4j(tmp_path / "tree", newer=True)
    options = ("--compute", "75 90", "--feature", "cudnn", "-o", tmp_path)
    library = build_library(cli, tree, *options, *cuda, env=git)
    built = tmp_path / "libnd4j-cuda-cudnn/blasbuild/cuda/blas/libnd4jcuda.so"
    assert tuple(map(sorted, cuobjdump(built))) == (["sm_75", "sm_90"], [])
    assert "glibc 2.17 HAVE_CUDNN" in library["test"]["output"]
    assert "libcudart.so.12" in read_elf(built).needed
    assert [each.name for each in built.parent.glob("libcu*")] == ["libcudart.so.12"]
    assert ":nd4j-cuda-12.9" in library["next_command"]


@pytest.mark.parametrize("option", ["--jar", "--maven"])
@pytest.mark.parametrize("has_tree", [False, True])
def test_a_cuda_that_java_cannot_load_is_refused_first(tmp_path, monkeypatch, option, has_tree):
    tree = write_deeplearning4j(tmp_path / "tree") if has_tree else None
    if tree:
        (tree / "pom.xml").write_text("<project><version>1.0.0-SNAPSHOT</version></project>")
    monkeypatch.setenv("PATH", maven_environment()["PATH"])
    asked = {"jar": option == "--jar", "run_next": option == "--maven", "tree": tree}
    asked |= {"compute": "8.6", "cuda": "12.9", "output": tmp_path}
    with pytest.raises(InputError, match=r"(?s)libraries of CUDA 11, .* CUDA 12\.9.*--cuda PATH"):
        buildkit.build_library("libnd4j", context=Context(tmp_path, offline=True), **asked)


@pytest.mark.parametrize(
    ("toolkit", "poms", "for_jar", "for_maven"),
    [
        ("11.2", "11.6", "11.4", "11.6"),
        ("11.4", "11.6", "11.4", "11.4"),
        ("11.8", "11.4", "11.6", "11.4"),
    ],
)
def test_any_cuda_11_finds_a_module(tmp_path, toolkit, poms, for_jar, for_maven):
    hooks = runpy.run_path(str(load_recipe("libnd4j").hooks))
    cuda = SimpleNamespace(release=SimpleNamespace(version=toolkit), compute=["8.6"])
    plan = SimpleNamespace(cuda=cuda, features=(), jobs=1)
    assert hooks["bindings"](plan, None).artifact == f"org.nd4j:nd4j-cuda-{for_jar}:1.0.0-M2.1"
    source = write_tree(tmp_path, modules(poms)) / "libnd4j"
    build = SimpleNamespace(plan=plan, source=source, write_jni_compiler=str)
    step = hooks["next_step"](build, tmp_path)
    assert f":nd4j-cuda-{for_maven},:nd4j-cuda-{for_maven}-preset" in step.command
    assert step.preparation[2:] == ((for_maven,) if for_maven != poms else ())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("libxgboost", {"jar": True}, "names no Java classes"),
        ("libnd4j", {"defines": {"OPTIMISATION": "fast"}}, "no level of gcc's"),
        ("libnd4j", {"jar": True}, "Use --maven"),
    ],
)
def test_what_cannot_be_built_for_java(tmp_path, name, options, message):
    tree = write_deeplearning4j(tmp_path, newer=True)
    (tree / "pom.xml").write_text("<project><version>1.0.0-SNAPSHOT</version></project>")
    with pytest.raises(InputError, match=message):
        plan_wheel(name, tree=tree if name == "libnd4j" else None, **options)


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


def test_the_recipe_holds_a_cloned_branch_to_its_commit(tmp_path, git):
    original = git["GIT_CONFIG_KEY_0"].removeprefix("url.").removesuffix(".insteadOf")
    tool("git", "clone", "-q", f"{original}flatbuffers.git", repository := tmp_path / "repository")
    tool("git", "-C", repository, "checkout", "-qB", "main")
    first = (repository / ".git/refs/heads/main").read_text().strip()
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    tool("git", "-C", repository, *author, "commit", "-q", "--allow-empty", "-m", "later")
    (tmp_path / "CMakeLists.txt.in").write_text(f"GIT_REPOSITORY {repository}\nGIT_TAG main\n")
    cmake = load_recipe("libnd4j").cmake
    cmake = cmake.model_copy(update={"commits": dict.fromkeys(cmake.commits, first)})
    runner = Runner(Context(tmp_path / "home"), tmp_path / "log", os.environ)
    redirect_clones(runner, cmake, tmp_path).run(
        "Cloning", ["git", "clone", repository, "c"], tmp_path
    )
    assert (tmp_path / "c/.git/refs/heads/main").read_text().strip() == first


def test_a_repository_that_cannot_be_cloned_names_the_fix(cli, tmp_path):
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


def test_the_toolkit_has_the_header_of_curand():
    assert "libcurand-dev" in plan_wheel("libnd4j", compute="8.6", cuda="12.9").cuda.libraries


def test_the_profiles_cpu_level_picks_the_extension(tmp_path):
    profile = wheels.write_profile(tmp_path, 'cpu = "x86-64-v4"')
    defines = plan_wheel("libnd4j==1.0.0-M2.1", profile, test=False).defines
    assert (defines["SD_EXTENSION"], defines["SD_ARCH"]) == ("avx512", "skylake-avx512")


def test_the_list_of_recipes_says_how_far_the_real_tree_has_been_built(cli):
    assert "built from the real tree only for the CPU" in cli("recipes").stdout
