"""The GPU audit on the wheels that upstream publishes, and on what CUDA 13 compiles."""

import zipfile

import pytest

from buildkit.binary.elf import read_elf
from buildkit.binary.read import wheel_binaries
from tests.support.fatbins import compile_kernel, cuobjdump, gencode, toolkit
from tests.support.pip import pip
from tests.support.wheels import audit

pytestmark = [pytest.mark.upstream, pytest.mark.toolchain]


@pytest.mark.parametrize(
    ("requirement", "cuda", "driver", "too_old"),
    [
        ("xgboost==3.2.0", "12.9", "525", "3.7"),
        ("xgboost==1.7.6", "11.8", "450", "3.7"),
        ("catboost==1.2.10", "11.8", "450", "3.0"),
    ],
)
def test_official_wheels_agree_with_cuobjdump(tmp_path, requirement, cuda, driver, too_old):
    options = ["--no-deps", "--only-binary=:all:", "--python-version=3.11"]
    pip("download", *options, "--dest", tmp_path, requirement)
    [wheel] = tmp_path.iterdir()
    binaries = wheel_binaries(wheel)
    with zipfile.ZipFile(wheel) as archive:
        for name, elf in binaries.items():
            ours = (set(elf.cuda.sass), set(elf.cuda.ptx)) if elf.cuda else (set(), set())
            assert ours == cuobjdump(archive.extract(name, tmp_path)), name
    assert [elf.cuda.toolkit for elf in binaries.values() if elf.cuda] == [cuda]
    report = audit(wheel, compute=f"{too_old},8.6")
    assert ([each.rule for each in report.errors], report.driver) == (["no-gpu-code"], driver)


@pytest.mark.parametrize(
    ("code", "flags"),
    [("sm_86", []), ("sm_90a", ["-Xfatbin", "-compress-all"]), ("sm_120", ["-rdc=true"])],
)
def test_cuda_13_is_known_by_its_machine_code_alone(tmp_path, code, flags):
    library = compile_kernel(toolkit("13.0").nvcc, tmp_path / "k.so", *gencode(code), *flags)
    cuda = read_elf(library).cuda
    assert (cuda.sass, cuda.ptx, cuda.toolkit) == ((code,), (), "13.0")
    assert cuobjdump(library) == ({code.removesuffix("a")}, set())  # 12.9 misses that letter
    assert audit(library).driver == "580"
