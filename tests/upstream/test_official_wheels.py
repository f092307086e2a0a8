"""The sandbox and the recipes' smoke tests, tried on the wheels that upstream publishes."""

import pytest

from buildkit.core.files import data_folder
from buildkit.sandbox.test import run_smoke_test
from tests.support.pip import pip

pytestmark = [pytest.mark.upstream, pytest.mark.toolchain]


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    def download(requirement, python="3.11"):
        folder = tmp_path_factory.mktemp("official")
        options = ["--no-deps", "--only-binary=:all:", f"--python-version={python}"]
        pip("download", *options, "--dest", folder, requirement)
        return next(folder.iterdir())

    return download


@pytest.mark.parametrize("version", ["1.2.10", "1.2.8"])
def test_catboost_trains_on_linux_but_not_within_occlums_limits(cli, official, version):
    wheel = official(f"catboost=={version}")
    on_linux = cli("test", wheel, "--profile", "manylinux_2_17")
    assert on_linux.returncode == 0, on_linux.stdout
    assert "with used_ram_limit: accuracy" in on_linux.stdout
    limited = cli("test", wheel, "--profile", "occlum")
    assert limited.returncode == 1
    assert 'can\'t open "/proc/self/statm"' in limited.stdout


def test_catboost_aborts_in_getrusage_once_it_has_statm(cli, official, tmp_path):
    profile = tmp_path / "with-statm.toml"
    profile.write_text('extends = "occlum"\n[limits]\nproc = ["cpuinfo", "stat", "self"]\n')
    result = cli("test", official("catboost==1.2.10"), "--profile", profile)
    assert result.returncode == 1
    assert "rusage" in result.stdout


@pytest.mark.parametrize(
    ("requirement", "python", "profile"),
    [
        ("xgboost-cpu==3.2.0", "3.11", "occlum"),
        ("xgboost-cpu==3.2.0", "3.11", "occlum-2.35"),
        ("xgboost-cpu==3.4.1", "3.12", "manylinux_2_28"),
        ("xgboost==3.2.0", "3.11", "manylinux_2_28"),
    ],
)
def test_xgboost_trains_with_openmp(cli, official, requirement, python, profile):
    result = cli("test", official(requirement, python), "--profile", profile)
    assert result.returncode == 0, result.stdout
    assert "OpenMP: several threads ran" in result.stdout


def test_lightgbm_trains_only_where_the_target_has_libgomp(cli, official, tmp_path):
    wheel = official("lightgbm==4.7.0")
    bare = cli("test", wheel, "--profile", "manylinux_2_28")
    assert bare.returncode == 1
    assert "libgomp.so.1: cannot open shared object file" in bare.stdout
    profile = tmp_path / "with-libgomp.toml"
    profile.write_text('extends = "manylinux_2_28"\n[runtime]\nlibraries = ["libgomp.so.1"]\n')
    supplied = cli("test", wheel, "--profile", profile)
    assert supplied.returncode == 0, supplied.stdout
    assert "OpenMP: several threads ran" in supplied.stdout


ONE_THREAD = "import os; os.environ['OMP_THREAD_LIMIT'] = '1'"
FOREIGN_LIBRARY = """
import ctypes, shutil
load = ctypes.cdll.LoadLibrary
ctypes.cdll.LoadLibrary = lambda path: load(path) and load(shutil.copy(path, "/tmp"))
"""


@pytest.mark.parametrize("requirement", ["xgboost==3.2.0", "lightgbm==4.7.0"])
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [(ONE_THREAD, "only the main thread"), (FOREIGN_LIBRARY, "not the wheel's own")],
    ids=["one thread", "foreign library"],
)
def test_the_smoke_tests_notice_faults(official, tmp_path, requirement, fault, complaint):
    recipe = requirement.partition("==")[0]
    script = tmp_path / "faulty.py"
    script.write_text(f"{fault}\n{(data_folder('recipes') / recipe / 'smoke.py').read_text()}")
    profile = tmp_path / "with-libgomp.toml"
    profile.write_text('extends = "manylinux_2_28"\n[runtime]\nlibraries = ["libgomp.so.1"]\n')
    wheel = official(requirement.replace("xgboost", "xgboost-cpu"))
    result = run_smoke_test(wheel, profile, script=script)
    assert not result.passed
    assert complaint in result.output
