"""Popular wheels: each error is shown to be real, and the facts agree with readelf."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from buildkit.core.context import Context
from buildkit.target.load import load_profile
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from tests.support.elf import tool
from tests.support.elf_oracle import readelf_needed, readelf_version_needs, version_needs
from tests.support.wheels import audit

pytestmark = pytest.mark.upstream

WHEELS = (Path(__file__).parent / "pypi_wheels.txt").read_text().splitlines()
KNOWN_TO_LACK = {"lightgbm": {"libgomp.so.1"}, "numba": {"libgomp.so.1.0.0", "libtbb.so.12"}}
FROM_DEPENDENCIES = re.compile(r"lib(torch|c10|cudart|nvjpeg).*")
ALLOWED_BY_MANYLINUX = {"libstdc++.so.6", "libgcc_s.so.1", "libz.so.1", "libexpat.so.1"}


def download(line):
    requirement, platform = line.split()
    folder = Context().folder("downloads", "audit", f"{requirement}-{platform}")
    if not any(folder.glob("*.whl")):
        options = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", "--dest", folder]
        tool(sys.executable, "-m", "pip", "download", *options, "--platform", platform, requirement)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def not_found_by_glibc():
    """What a real loader cannot find on a machine that has nothing but glibc 2.28."""
    libdir = get_sysroot(Context(), choose_sysroot(load_profile("manylinux_2_28"))).libdir
    loader = [libdir / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", libdir]

    def run(binary):
        trace = {"LD_TRACE_LOADED_OBJECTS": "1"}
        listed = subprocess.run([*loader, binary], env=trace, capture_output=True, text=True)
        assert "=>" in listed.stdout or not readelf_needed(binary), listed
        return set(re.findall(r"(\S+) => not found", listed.stdout))

    return run


@pytest.mark.parametrize("line", WHEELS)
def test_a_popular_wheel(line, not_found_by_glibc):
    wheel = download(line)
    report = audit(wheel)
    lacking = KNOWN_TO_LACK.get(line.partition("==")[0], set())
    errors = {(each.rule, each.message.split()[1].rstrip(",")) for each in report.errors}
    assert errors == {("missing-library", name) for name in lacking}

    with Context().scratch() as folder, zipfile.ZipFile(wheel) as archive:
        assert report.binaries
        needed = set()
        for binary in report.binaries:
            file = archive.extract(binary.path, folder)
            assert version_needs(binary.elf) == readelf_version_needs(file)
            assert binary.elf.needed == readelf_needed(file)
            needed.update(binary.elf.needed)
        assert lacking <= needed - {Path(name).name for name in archive.namelist()}

        if re.search(r"manylinux.*x86_64", line):
            unfound = set().union(*(not_found_by_glibc(folder / e.root.path) for e in report.loads))
            unfound -= ALLOWED_BY_MANYLINUX
            assert {name for name in unfound if not FROM_DEPENDENCIES.fullmatch(name)} == lacking


@pytest.mark.parametrize(
    ("requirement", "binding", "allowed"),
    [
        ("ml_dtypes==0.2.0", "C API", "<2"),
        ("ml_dtypes==0.5.0", "C API", ">=1.20"),
        ("shapely==2.0.1", "Cython", "<2"),
        ("contourpy==1.1.0", "pybind11", "<2"),
        ("contourpy==1.3.0", "pybind11", ""),
        ("tokenizers==0.15.0", "rust-numpy", ""),
    ],
)
def test_the_numpy_that_a_real_wheel_was_built_for(requirement, binding, allowed):
    report = audit(download(f"{requirement} manylinux2014_x86_64"))
    assert report.numpy == allowed
    assert binding in {each.elf.numpy.binding for each in report.binaries if each.elf.numpy}


def test_catboost_passes_with_a_warning_on_its_runpath():
    report = audit(download("catboost==1.2.10 manylinux2014_x86_64"))
    assert report.ok
    assert any("RUNPATH keeps /home/runner/" in each.message for each in report.warnings)


def test_xgboosts_python_code_is_held_against_its_library(tmp_path):
    with zipfile.ZipFile(download("xgboost==3.2.0 manylinux_2_28_x86_64")) as archive:
        archive.extractall(tmp_path)
    assert audit(tmp_path).ok
    library = tmp_path / "xgboost/lib/libxgboost.so"
    library.write_bytes(
        library.read_bytes().replace(b"SetInfoFromInterface", b"SetInfoFromSomewhere")
    )
    [error] = audit(tmp_path).errors
    assert "XGDMatrixSetInfoFromInterface (xgboost/data.py:" in error.message
