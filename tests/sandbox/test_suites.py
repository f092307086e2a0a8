"""Choosing one of a recipe's suites, and the explanation of a failed test."""

import json

import pytest

from buildkit.builder import test
from buildkit.core.errors import InputError
from tests.support.projects import write_tree


def test_a_suite_brings_its_script_and_its_requirements(make_wheel, monkeypatch):
    monkeypatch.setattr(test, "run_smoke_test", lambda *_, **options: options)
    wheel = make_wheel(name="xgboost_cpu")
    asked = test.smoke_test(wheel, suite="Dask", requirements=["dask==2024.10.0"])
    assert asked["script"].name == "on_dask.py"
    assert asked["requirements"][0].startswith("dask[")
    assert asked["requirements"][-1] == "dask==2024.10.0"


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("xgboost", {"suite": "desk"}, "Did you mean 'dask'"),
        ("demo", {"suite": "dask"}, "no suite 'dask' for demo-1.0"),
        ("xgboost", {"suite": "dask", "script": "mine.py"}, "Both a suite and a script"),
    ],
)
def test_a_suite_that_cannot_run_is_refused(make_wheel, name, options, complaint):
    with pytest.raises(InputError, match=complaint):
        test.smoke_test(make_wheel(name=name), **options)


@pytest.mark.toolchain
def test_a_failed_test_is_explained(cli, make_wheel, needs_libgomp):
    files = {"demo/__init__.py": "", "demo/libparallel.so": needs_libgomp.read_bytes()}
    result = cli("test", make_wheel(files), "--profile", "manylinux_2_17", "--format", "json")
    assert result.returncode == 1
    (found,) = json.loads(result.stdout)["findings"]
    assert (found["rule"], "libgomp.so.1" in found["message"]) == ("missing-library", True)


@pytest.mark.toolchain
def test_a_users_own_recipe_supplies_the_test(cli, make_wheel, tmp_path):
    recipe = 'name = "demo"\nsmoke_test = "smoke.py"\n'
    write_tree(tmp_path, {"recipe.toml": recipe, "smoke.py": "raise SystemExit('my own test')"})
    result = cli("test", make_wheel(), "--profile", "manylinux_2_17", "--recipe", tmp_path)
    assert (result.returncode, "my own test" in result.stdout) == (1, True), result.stderr


@pytest.mark.parametrize("extra", [("--java", "21"), ("--class-path", "lib"), ("other.whl",)])
def test_a_jars_options_are_refused_before_anything_is_resolved(cli, make_wheel, tmp_path, extra):
    result = cli("test", make_wheel(), *extra, "-r", tmp_path / "unread.txt")
    assert (result.returncode, "is no jar" in result.stderr) == (2, True), result.stderr
