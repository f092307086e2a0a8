"""A tiny CUDA project through the real nvcc."""

import json
import subprocess
import zipfile
from uuid import uuid4

import pytest

from tests.support.builds import OLD_GLIBC, build, evaluate, extract
from tests.support.fatbins import cuobjdump
from tests.support.projects import C_PROJECT, CUDA_PROJECT, write_tree

pytestmark = pytest.mark.toolchain


def edited(folder, old, new):
    cmake = CUDA_PROJECT["CMakeLists.txt"].replace(old, new)
    return write_tree(folder, CUDA_PROJECT | {"CMakeLists.txt": cmake})


def listed(library):
    return tuple(map(sorted, cuobjdump(library)))


@pytest.mark.parametrize(
    ("compute", "sass", "ptx"),
    [("RTX 3090", ["sm_86"], []), ("7.5;sm_90+PTX", ["sm_75", "sm_90"], ["sm_90"])],
)
def test_exactly_the_capabilities_asked_for_load_on_glibc_2_17(cli, tmp_path, compute, sass, ptx):
    project = write_tree(tmp_path / "project", CUDA_PROJECT)
    hostile = {"CUDAARCHS": "50", "NVCC_APPEND_FLAGS": "-arch=sm_52", "CUDAHOSTCXX": "/usr/bin/g++"}
    wheel = build(cli, project, *OLD_GLIBC, "--compute", compute, "-o", tmp_path, env=hostile)
    assert listed(extract(wheel, "libtiny.so", tmp_path / "files")) == (sass, ptx)
    assert (wheel["test"]["glibc"], wheel["test"]["passed"]) == ("2.17", True)
    calls = "tiny.library.glibc_minor(), tiny.library.on_gpu()"
    assert evaluate(cli, wheel, calls, *OLD_GLIBC) == "17 -35"  # there is no driver
    assert any("third-party/libcudart/" in n for n in zipfile.ZipFile(wheel["path"]).namelist())


def test_a_project_that_ignores_the_option_is_refused(cli, tmp_path):
    project = edited(tmp_path / "p", "add_library", "set(CMAKE_CUDA_ARCHITECTURES 75)\nadd_library")
    result = cli("wheel", project, *OLD_GLIBC, "--compute", "8.6", "-o", tmp_path / "dist")
    assert result.returncode == 1
    for fault in ("machine code for sm_75, which", "PTX for sm_75, which", "lacks machine code"):
        assert fault in result.stderr
    assert not list((tmp_path / "dist").iterdir())


def test_a_project_with_no_gpu_code_is_refused(cli, tmp_path):
    project = write_tree(tmp_path / "project", C_PROJECT)
    result = cli("wheel", project, *OLD_GLIBC, "--compute", "8.6", "-o", tmp_path)
    assert (result.returncode, "the build made none" in result.stderr) == (1, True)


def test_the_compiler_cache_never_crosses_a_host_compiler_or_an_architecture(cli, tmp_path):
    """nvcc's command line names only the script in front of the host compiler."""
    project = edited(tmp_path / "project", "add_library", 'set(CMAKE_CUDA_FLAGS "")\nadd_library')
    source = project / "tiny.cu"
    source.write_text(f"{source.read_text()}const char* unique = {json.dumps(str(uuid4()))};\n")
    common = ("--no-test", "-o", tmp_path)

    def compiled(*options):
        return build(cli, project, *options, *common)["timing"]["cache"]["misses"] > 0

    assert compiled(*OLD_GLIBC, "--compute", "8.6")
    assert not compiled("--profile", "cuda12", "--compute", "8.6")
    assert compiled(*OLD_GLIBC, "--compute", "8.9")
    profile = write_tree(tmp_path, {"p.toml": 'extends = "cuda12"\nflags.cxx = ["-fno-plt"]'})
    assert compiled("--profile", profile / "p.toml", "--compute", "8.6")


def test_the_rendered_files_build_cuda_without_buildkit(cli, tmp_path):
    project = write_tree(tmp_path / "project", CUDA_PROJECT)
    rendered = cli(
        "render", "--profile", "cuda12", "--compute", "A100", "-o", tmp_path / "with space"
    )
    assert rendered.returncode == 0, rendered.stderr
    toolchain = tmp_path / "with space/toolchain.cmake"
    for arguments in (
        ["-S", project, "-B", "b", "-GNinja", "--toolchain", toolchain],
        ["--build", "b"],
    ):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    assert listed(tmp_path / "b/libtiny.so") == (["sm_80"], [])
    assert cli("audit", tmp_path / "b/libtiny.so", *OLD_GLIBC, "--compute", "A100").returncode == 0


def test_a_lock_file_pins_each_set_of_gpus(cli, tmp_path):
    project = write_tree(tmp_path / "project", CUDA_PROJECT)
    options = (project, *OLD_GLIBC, "--no-test", "--lock-file", tmp_path / "lock")
    assert cli("lock", *options, "--compute", "8.6").returncode == 0
    assert "cuda-nvcc-impl" in (tmp_path / "lock").read_text()
    assert build(cli, *options, "--compute", "86", "--offline", "-o", tmp_path)["plan"]["cuda"]
    other = cli("wheel", *options, "--compute", "9.0", "-o", tmp_path)
    assert (other.returncode, "no build of tiny 9.0" in other.stderr) == (2, True)
