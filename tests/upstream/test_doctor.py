"""doctor, explain and the Dask suite on the packages that upstream and conda-forge publish."""

import json
import subprocess
import zipfile

import pytest

from buildkit.doctor import examine_cluster, examine_environment
from buildkit.explain import explain_text
from buildkit.network import conda
from tests.support.clusters import dask_cluster
from tests.support.environments import Environment, verdicts
from tests.support.pip import pip

pytestmark = [pytest.mark.upstream, pytest.mark.toolchain]

# What Dask's releases of that time were made for.
OF_THAT_TIME = ["numpy<2.3", "pandas<2.3", "pyarrow<20", "scikit-learn<1.6"]


def download(requirement, folder):
    pip("download", "--no-deps", "--dest", folder, requirement)
    return next(folder.glob("*.whl"))


def with_packages(prefix, *requirements, options=("--no-deps",)):
    env = Environment(prefix)
    pip("install", *options, *requirements, python=env.python)
    return env


@pytest.fixture(scope="module")
def old_library(tmp_path_factory):
    """From the last release without XGDMatrixSetDenseInfo, with the libgomp that it bundles."""
    with zipfile.ZipFile(download("xgboost==1.2.1", tmp_path_factory.mktemp("old"))) as wheel:
        names = [name for name in wheel.namelist() if ".so" in name]

        def put_under(env):
            wheel.extractall(env.site, names)

        yield put_under


def test_a_sound_pip_environment(cli, tmp_path):
    env = with_packages(tmp_path, "xgboost-cpu==3.2.0", "lightgbm==4.7.0", "catboost==1.2.10")
    result = cli("doctor", "--python", env.python, "--strict")
    assert (result.returncode, result.stdout.count("\n    loads ")) == (0, 3), result.stdout


def test_a_sound_conda_environment(cli, context):
    specs = ["python=3.11", "py-xgboost * cpu*", "liblightgbm * cpu*", "lightgbm"]
    prefix = conda.environment(context, "ml-libraries", specs, glibc="2.28")
    result = cli("doctor", "--python", prefix / "bin/python", "--strict")
    assert (result.returncode, result.stdout.count("from conda's lib")) == (0, 2), result.stdout


def test_an_old_library_under_a_new_package(cli, tmp_path, old_library):
    env = with_packages(tmp_path, "xgboost-cpu==3.2.0", options=())
    old_library(env)
    result = cli("doctor", "--python", env.python)
    assert result.returncode == 1
    assert f"error [stale-library] {env.own_library}\n  is version 1.2." in result.stdout
    assert "XGBuildInfo" in result.stdout
    assert "--force-reinstall --no-deps xgboost-cpu==3.2.0" in result.stdout

    imported = subprocess.run([env.python, "-c", "import xgboost"], capture_output=True, text=True)
    (explained,) = explain_text(imported.stderr)
    assert (explained.rule, explained.file) == ("stale-library", str(env.own_library))

    pip("install", "--force-reinstall", "--no-deps", "xgboost-cpu==3.2.0", python=env.python)
    assert examine_environment(env.python).passes(strict=True)


def test_the_public_case_of_xgboost_1_4_on_the_library_of_1_2(tmp_path, old_library):
    env = with_packages(tmp_path, "xgboost==1.4.2")
    old_library(env)
    (found,) = (each for each in env.problems() if each.severity == "error")
    assert found.file == str(env.own_library)
    assert "XGDMatrixSetDenseInfo" in found.message


def test_the_one_worker_with_an_old_library(tmp_path, old_library):
    good, bad = (with_packages(tmp_path / name, "xgboost-cpu==3.2.0") for name in ("good", "bad"))
    old_library(bad)
    good.borrow_test_packages()
    bad.borrow_test_packages()
    with dask_cluster(tmp_path, good.python) as cluster:
        cluster.add_workers(good.python, 6)
        (worker,), _ = cluster.add_workers(bad.python)
        result = examine_cluster(cluster.address, python=good.python)
    errors = [each for each in result.findings if each.severity == "error"]
    assert verdicts(errors) == [("error", "stale-library")]
    assert (errors[0].nodes, errors[0].file) == ((worker,), str(bad.own_library))


@pytest.mark.parametrize(
    ("xgboost", "dask", "failure"),
    [
        ("2.1.4", "2024.10.0", None),
        ("2.1.4", "2024.11.2", None),
        ("2.1.4", "2024.12.1", "has no attribute 'divisions'"),
        ("3.0.1", "2025.5.0", "KeyError: 'tcp://"),
        ("3.0.2", "2025.4.0", "Unknown type"),
        ("3.0.2", "2025.5.0", None),
        ("3.2.0", "2025.4.1", "Unknown type"),
        ("3.2.0", "2026.11.0", None),
    ],
)
def test_pairs_of_xgboost_and_dask(cli, tmp_path, xgboost, dask, failure):
    wheel = download(f"xgboost-cpu=={xgboost}", tmp_path)
    pins = [
        f"--with={each}" for each in (f"dask=={dask}", *(OF_THAT_TIME if dask < "2026" else ()))
    ]
    report = json.loads(cli("test", wheel, "--suite", "dask", *pins, "--format", "json").stdout)
    assert report["passed"] == (failure is None), report["output"]
    assert (failure or "data frames: accuracy") in report["output"]
    assert {each["rule"] for each in report["findings"]} == (
        {"version-conflict"} if failure else set()
    )
