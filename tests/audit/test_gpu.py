"""GPU code, drivers and CUDA's libraries."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from buildkit import audit as package
from buildkit.core.errors import CheckFailedError
from buildkit.repair.wheel import repair_wheel
from tests.support.elf import PLAIN, RPATH
from tests.support.fatbins import entry, fatbin, gpu_library, kernels
from tests.support.wheels import audit, only_finding, verdict, wheel, write_profile

__all__ = ["kernels"]

NOTHING, PTX_ONLY = [("error", "no-gpu-code")], [("warning", "ptx-only")]


def target(folder, gpu):
    return write_profile(folder, f'[libc]\nversion = "2.36"\n[gpu]\n{gpu}')


@pytest.fixture
def packed(tree, kernels):
    def pack(name, **options):
        shutil.copyfile(kernels(name), tree.write("p/k.so", b""))
        return wheel(tree, **options)

    return pack


@pytest.mark.toolchain
def test_no_kernel_image_is_available(packed):
    found = only_finding(packed("sm_80"), "error", "no-gpu-code", compute="9.0")
    assert "9.0: only machine code for sm_80" in found.message
    assert found.fix == "rebuild with --compute 9.0"
    assert verdict(packed("sm_80"), compute="8.0,RTX 3090") == []


@pytest.mark.toolchain
def test_ptx_from_a_toolkit_that_is_too_new_for_the_driver(packed, tmp_path):
    built = packed("ptx_80")
    assert "driver 575" in only_finding(built, "warning", "ptx-only", compute="8.6").message
    assert (
        verdict(built, profile=target(tmp_path, 'compute = "8.6"\ndriver = "575.51"')) == PTX_ONLY
    )
    old = target(tmp_path, 'compute = "8.6"\ndriver = "535.104.05"')
    assert "has 535.104.05" in only_finding(built, "error", "driver-too-old", profile=old).message
    assert verdict(packed("sm_80"), profile=old) == []


@pytest.mark.toolchain
def test_a_static_runtime_that_is_too_new_for_the_driver(packed, tmp_path):
    built, old = packed("sm_80"), target(tmp_path, 'driver = "470.57"')
    assert audit(built).driver == "525"
    found = only_finding(built, "error", "driver-too-old", profile=old)
    assert "CUDA 12, which needs driver 525" in found.message
    assert not audit(built, profile=old, compute="8.0").ok
    assert verdict(built, profile=old, compute="none") == []


@pytest.mark.toolchain
def test_zstandard_needs_a_newer_driver(packed, tmp_path):
    old = target(tmp_path, 'driver = "535"')
    assert "550" in only_finding(packed("zstd"), "error", "driver-too-old", profile=old).message


@pytest.mark.toolchain
def test_a_shared_runtime_must_come_from_somewhere(packed, tmp_path):
    other_major = packed("shared", requires=["nvidia-cuda-runtime-cu11"])
    found = only_finding(other_major, "error", "missing-library")
    assert "the CUDA 12 runtime" in found.message
    assert "nvidia-cuda-runtime-cu12" in found.fix
    assert verdict(packed("shared", requires=["nvidia-cuda-runtime-cu12"])) == []
    assert verdict(packed("shared"), provided=["libcudart.so.12"]) == []
    has_it = target(tmp_path, '[runtime]\nlibraries = ["libcudart.so.12"]')
    assert verdict(packed("shared"), profile=has_it) == []


@pytest.mark.toolchain
def test_relocatable_ptx_runs_on_newer_gpus(packed):
    assert verdict(packed("relocatable"), compute="9.0") == PTX_ONLY
    assert verdict(packed("relocatable"), compute="7.5") == NOTHING


@pytest.mark.parametrize(
    ("code", "runs", "fails"),
    [
        ("sm_86", "8.6 8.9 8.6+PTX", "7.5 8.0 9.0"),
        ("sm_90", "9.0 9.0a", "10.0"),
        ("sm_100a", "10.0", "10.3 12.0"),
        ("sm_100f", "10.0 10.3", "10.1 11.0 12.0"),
        ("sm_50", "5.0 5.2", "5.3"),
        ("sm_61", "6.1", "6.2"),
        ("sm_70", "7.0 7.5", "7.2"),
        ("sm_72", "7.2", "7.5"),
        ("sm_80", "8.6 8.9", "8.7"),
        ("sm_87", "8.7", "8.6 8.9"),
        ("sm_100", "10.0 10.3", "10.1 11.0"),
        ("sm_101", "10.1", "10.3"),
        ("sm_120", "12.0 12.1", "11.0"),
        ("compute_86", "8.6 8.7 9.0 11.0 12.0", "8.0"),
        ("compute_87", "8.7 8.9", "8.6"),
        ("compute_90a", "9.0", "10.0"),
        ("compute_100f", "10.0 10.3", "10.1 12.0"),
    ],
)
def test_which_gpus_run_which_code(tree, code, runs, fails):
    library = gpu_library(tree, "a.so", fatbin(code))
    for gpu in runs.split():
        assert verdict(library, compute=gpu) == ([] if code.startswith("sm") else PTX_ONLY), gpu
    for gpu in fails.split():
        assert verdict(library, compute=gpu) == NOTHING, gpu
    assert verdict(library) == []


def test_jetson_needs_its_own_machine_code_or_ptx(tree):
    desktop = gpu_library(tree, "a.so", fatbin("sm_80"))
    assert "Jetson" in only_finding(desktop, "error", "no-gpu-code", compute="Orin").message
    with_ptx = gpu_library(tree, "b.so", fatbin("sm_80", "compute_80"))
    assert verdict(with_ptx, compute="Orin") == PTX_ONLY
    mixed = gpu_library(tree, "c.so", fatbin("sm_80") + fatbin("sm_87"))
    assert verdict(mixed, compute="Orin") == [("note", "partial-gpu-code")]


@pytest.mark.parametrize(
    ("ptx", "compute", "driver", "severities"),
    [
        ((9, 2), "9.0", "595.45", []),
        ((9, 3), "8.0", "580.65", []),
        ((9, 3), "9.0", "595.45", ["error"]),
        ((9, 5), "9.0", "610.10", ["warning"]),
        ((10, 0), "8.0", "595.45", ["error"]),
        ((10, 0), "8.0", "700", ["warning"]),
    ],
)
def test_drivers_for_a_release_newer_than_the_table(
    tree, tmp_path, ptx, compute, driver, severities
):
    library = gpu_library(tree, "a.so", fatbin("sm_80", entry("compute_80", version=ptx)))
    profile = target(tmp_path, f'compute = "{compute}"\ndriver = "{driver}"')
    found = verdict(library, profile=profile)
    assert [severity for severity, rule in found if rule == "driver-too-old"] == severities


def test_a_soname_newer_than_the_table_does_not_tell_its_release(tree, outside):
    tree.library("p/a.so", PLAIN, outside.library("libcufft.so.13"))
    assert "CUDA 13" not in only_finding(wheel(tree), "error", "missing-library").message


def test_a_bundled_library_counts_and_a_wheel_for_the_cpu_passes(tree, tmp_path):
    profile = target(tmp_path, 'compute = "9.0"\ndriver = "384"')
    tree.library("p/a.so")
    assert verdict(wheel(tree), profile=profile) == []
    vendored = gpu_library(tree, "p.libs/libv.so", fatbin("sm_80"))
    gpu_library(tree, "p/a.so", fatbin("sm_90"), vendored, f"{RPATH}$ORIGIN/../p.libs")
    assert only_finding(wheel(tree), "error", "no-gpu-code", compute="9.0").file == "p.libs/libv.so"


def test_kernels_that_lack_the_gpu_among_others_that_have_it(tree):
    library = gpu_library(tree, "a.so", fatbin("sm_80") * 2 + fatbin("sm_80", "sm_90"))
    found = only_finding(library, "note", "partial-gpu-code", compute="8.0,9.0")
    assert "9.0 in 2 of its 3" in found.message


def test_the_empty_fatbin_that_nvcc_links_in_supports_no_gpu(tree):
    stub = fatbin(entry("sm_75", payload=bytes(900)))
    library = gpu_library(tree, "a.so", stub + fatbin("sm_80"))
    assert verdict(library, compute="8.0") == []
    assert verdict(library, compute="7.5") == NOTHING


def test_unreadable_code_gives_no_verdict_on_the_gpu(tree):
    library = gpu_library(tree, "a.so", fatbin(bytes(200)))
    only_finding(library, "warning", "unreadable-gpu-code", compute="8.0")


@pytest.mark.parametrize(
    ("needed", "right", "wrong", "release"),
    [
        ("libcudart.so.13", "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12", "CUDA 13"),
        ("libcublas.so.12", "nvidia-cublas-cu12", "nvidia-cublas", "CUDA 12"),
        ("libcublasLt.so.11", "nvidia-cublas-cu11", "nvidia-cublas-cu12", "CUDA 11"),
        ("libcufft.so.11", "nvidia-cufft-cu12", "nvidia-cufft-cu11", "CUDA 12"),
        ("libcusolver.so.11", "nvidia-cusolver-cu12", "nvidia-cusolver", "CUDA 11 or 12"),
        ("libcusparse.so.12", "nvidia-cusparse", "nvidia-cusparselt-cu12", "CUDA 12 or 13"),
        ("libnvrtc.so.11.2", "nvidia-cuda-nvrtc-cu11", "nvidia-cuda-nvrtc-cu12", "CUDA 11"),
    ],
)
def test_a_declared_wheel_must_be_of_the_right_cuda(tree, outside, needed, right, wrong, release):
    tree.library("p/a.so", PLAIN, outside.library(needed))
    assert verdict(wheel(tree, requires=[right])) == []
    found = only_finding(wheel(tree, requires=[wrong]), "error", "missing-library")
    assert release in found.message
    assert f"depend on {right};" in found.fix
    in_an_extra = wheel(tree, requires=[f"{right}; extra == 'gpu'"])
    assert release in only_finding(in_an_extra, "error", "optional-dependency").message


def test_the_drivers_libraries_are_on_any_target_with_a_gpu(tree, outside, tmp_path):
    needs = [outside.library(name) for name in ("libcuda.so.1", "libnvidia-ml.so.1")]
    tree.library("p/a.so", PLAIN, *needs)
    assert verdict(wheel(tree)) == [("warning", "driver-library")]
    assert verdict(wheel(tree), compute="8.6") == []
    assert verdict(wheel(tree), profile=target(tmp_path, 'driver = "550"')) == []


def test_repair_bundles_neither_the_driver_nor_what_is_declared(tree, outside, tmp_path):
    names = ("libcuda.so.1", "libnvidia-ml.so.1", "libcublas.so.12", "libcufft.so.11")
    gpu_library(tree, "p/a.so", fatbin("sm_86"), *map(outside.library, names))

    def repair(cublas, compute="8.6"):
        built = wheel(tree, requires=[cublas])
        return repair_wheel(built, tmp_path / "out", library_dirs=[outside.root], compute=compute)

    [report] = repair("nvidia-cublas-cu12").report.artifacts
    assert sorted(binary.name[:8] for binary in report.binaries) == ["a.so", "libcufft"]
    with pytest.raises(CheckFailedError, match="make nvidia-cublas-cu12 a required dependency"):
        repair("nvidia-cublas-cu12; extra == 'gpu'")
    with pytest.raises(CheckFailedError, match="no-gpu-code"):
        repair("nvidia-cublas-cu12", compute="7.5")


def test_the_command_line(tree, cli, tmp_path):
    library = gpu_library(tree, "a.so", fatbin("sm_86", "compute_90"))
    profile = target(tmp_path, 'compute = "7.5"')
    text = cli("audit", library, "--profile", profile, "--compute", "86", "--compute", "L4")
    assert text.returncode == 0, text.stdout
    assert "GPU code in a.so: machine code for sm_86 and PTX for sm_90" in text.stdout
    assert "Lowest NVIDIA driver: 525" in text.stdout

    failed = cli("audit", library, "--compute", "T4", "--format", "json")
    report = json.loads(failed.stdout)
    schema = Path(package.__file__).with_name("data") / "report.schema.json"
    jsonschema.validate(report, json.loads(schema.read_text()))
    cuda = {"sass": ["sm_86"], "ptx": ["sm_90"], "toolkit": "12.6", "driver": "525"}
    assert (failed.returncode, report["artifacts"][0]["binaries"][0]["cuda"]) == (1, cuda)

    unknown = cli("audit", library, "--compute", "fast")
    assert (unknown.returncode, "'fast' is not a compute capability" in unknown.stderr) == (2, True)
