"""The real libraries for musl and aarch64, against the official wheels for glibc."""

import json
from pathlib import Path

import pytest

from buildkit.binary.read import wheel_binaries
from tests.support.builds import evaluate
from tests.support.projects import write_cxx_project
from tests.support.wheels import write_profile
from tests.upstream.results import record
from tests.upstream.test_builds import PREDICT, run_script

pytestmark = pytest.mark.upstream

TOLERANCE = 1e-6
DATA = """
import json, numpy
random = numpy.random.default_rng(0)
x = random.uniform(-1, 1, (20_000, 10))
y = (x[:, 0] * x[:, 1] + x[:, 2] / 2 + random.uniform(-0.2, 0.2, len(x)) > 0).astype(int)
"""
SCRIPTS = {
    "xgboost": f"""{DATA}
import xgboost
model = xgboost.train(dict(objective="binary:logistic", nthread=2), xgboost.DMatrix(x, y), 50)
print(json.dumps(model.predict(xgboost.DMatrix(x)).tolist()))
""",
    "lightgbm": f"""{DATA}
import lightgbm
settings = dict(objective="binary", num_threads=2, force_row_wise=True, deterministic=True)
model = lightgbm.train(settings | dict(verbosity=-1), lightgbm.Dataset(x, y), 50)
print(json.dumps(model.predict(x).tolist()))
""",
    "catboost": PREDICT,
}
OFFICIAL = {"xgboost==3.2.0": "xgboost-cpu==3.2.0"}
RELEASES = ["xgboost==3.2.0", "lightgbm==4.7.0", "catboost==1.2.10"]


def largest_difference(cli, folder, release, profile, wheel):
    script, python = SCRIPTS[release.partition("==")[0]], wheel["test"]["python"]
    ours = json.loads(run_script(cli, folder, script, profile, wheel["path"], python).stdout)
    # The official lightgbm does not bundle its OpenMP.
    glibc = write_profile(folder, '[runtime]\nlibraries = ["libgomp.so.1"]')
    official = OFFICIAL.get(release, release)
    theirs = json.loads(run_script(cli, folder, script, glibc, official, python).stdout)
    assert min(ours) < 0.1 and max(ours) > 0.9
    difference = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(f"{release} for {profile}: the largest difference in probability is {difference}")
    return difference


@pytest.mark.parametrize("release", RELEASES)
def test_trains_on_musl_as_the_official_wheel_does_on_glibc(cli, build, tmp_path, release):
    wheel = build(release, "musllinux_1_2")
    assert wheel["test"]["libc"] == "musl 1.2.5"
    assert ("OpenMP: several threads ran" in wheel["test"]["output"]) != ("catboost" in release)
    for binary in wheel_binaries(Path(wheel["path"])).values():
        assert {name for name in binary.needed if "libomp" not in name} == {"libc.musl-x86_64.so.1"}
        assert not [each for each in binary.version_needs if "libomp" not in each.library]
    assert largest_difference(cli, tmp_path, release, "musllinux_1_2", wheel) <= TOLERANCE


def test_xgboost_trains_under_qemu(build):
    wheel = build("xgboost==3.2.0", "manylinux_2_28-aarch64", "3.13")
    assert "OpenMP: several threads ran" in wheel["test"]["output"]
    assert {each.machine for each in wheel_binaries(Path(wheel["path"])).values()} == {"aarch64"}


@pytest.mark.parametrize("release", RELEASES)
def test_a_musl_gcc_with_no_cxx_library_is_refused(cli, release):
    result = cli("wheel", release, "--profile", "musl-gcc", "--python", "3.11", "--dry-run")
    assert (result.returncode, 'family = "clang"' in result.stderr) == (2, True)
    record(release, "musl-gcc", "Refused, naming clang")


def test_clang_on_the_musl_of_musl_gcc(cli, tmp_path):
    """The runtimes are built again for that libc, which takes minutes."""
    profile = write_profile(tmp_path, '[compiler]\nfamily = "clang"', "musl-gcc")
    options = ("--profile", profile, "--python", "3.11")
    project = write_cxx_project(tmp_path / "project")
    result = cli("wheel", project, *options, "-o", tmp_path, "--format", "json")
    assert result.returncode == 0, result.stderr
    (wheel,) = json.loads(result.stdout)["wheels"]
    assert "from source" not in wheel["plan"]["sysroot"]
    assert evaluate(cli, wheel, "tiny.report()", *options) == "('thrown', 3, 0)"
