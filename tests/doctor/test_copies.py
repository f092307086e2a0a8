"""Stale, lurking, crashing and hanging copies of a native library."""

import json
import subprocess

import pytest

from buildkit.core import process
from buildkit.doctor import examine_environment
from buildkit.network import conda
from tests.support.environments import (
    Environment,
    compile_library,
    files_in,
    verdicts,
    xgboost_library,
)
from tests.support.processes import PATIENCE
from tests.support.projects import snapshot, write_tree

OLD = ("1.3.3", ["XGBoosterCreate"])


def test_a_sound_environment_passes_and_is_not_changed(cli, env):
    env.install_xgboost()
    before = snapshot(env.prefix)
    result = cli("doctor", "--python", env.python, "--strict", "--format", "json", cwd=env.prefix)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["schema"], report["findings"]) == (1, [])
    (copy,) = report["environments"][0]["packages"][0]["libraries"]
    assert (copy["path"], copy["version"]) == (str(env.own_library), "3.2.0")
    assert (copy["owner"], copy["loads"]) == ("pip", True)
    assert snapshot(env.prefix) == before


def test_modules_in_the_working_folder_are_not_taken_for_installed_ones(env, monkeypatch):
    env.install_xgboost()
    write_tree(env.prefix, {"json.py": "raise SystemExit(1)", "xgboost/__init__.py": ""})
    monkeypatch.chdir(env.prefix)
    assert env.problems() == []


def test_a_stale_copy_that_wins_is_named_with_what_it_lacks_and_the_cure(cli, env):
    env.install_xgboost()
    env.own_library.unlink()
    xgboost_library(env.prefix_library, *OLD)
    assert not env.trains()
    result = cli("doctor", "--python", env.python)
    assert result.returncode == 1
    assert f"error [stale-library] {env.prefix_library}\n" in result.stdout
    assert "version 1.3.3, owned by nobody; xgboost 3.2.0 loads it" in result.stdout
    assert "lacks: XGDMatrixSetDenseInfo\n" in result.stdout
    assert f"fix: rm '{env.prefix_library}' && '{env.python}' -m pip install" in result.stdout


def test_a_stale_copy_in_place_of_the_packages_own_calls_for_a_reinstall(env):
    env.install_xgboost(name="xgboost-cpu")
    xgboost_library(env.own_library, *OLD)
    stale, changed = env.problems()
    assert verdicts([stale, changed]) == [("error", "stale-library"), ("warning", "changed-files")]
    assert stale.fix.endswith("--force-reinstall --no-deps xgboost-cpu==3.2.0")


def test_a_copy_with_the_right_version_but_not_the_functions_is_stale(env):
    env.install_xgboost()
    xgboost_library(env.own_library, "3.2.0", ["XGBoosterCreate"])
    assert verdicts(env.problems())[0] == ("error", "stale-library")


def test_a_wheel_that_was_packed_with_a_stale_library_must_be_rebuilt(env):
    env.install_xgboost()
    xgboost_library(env.own_library, *OLD)
    env.record_for_pip("xgboost", "3.2.0", files_in(env.site / "xgboost"))
    (found,) = env.problems()
    assert (found.severity, "build it again" in found.fix) == ("error", True)


@pytest.mark.parametrize(
    ("package", "library", "expected"),
    [("3.0.2", "3.0.1", [("error", "stale-library")]), ("1.3.3", "1.3.1", [])],
)
def test_another_patch_release_is_stale_if_the_package_refuses_it(env, package, library, expected):
    env.install_xgboost(package)
    xgboost_library(env.own_library, library)
    env.record_for_pip("xgboost", package, files_in(env.site / "xgboost"))
    assert verdicts(env.problems()) == expected


def test_the_cure_for_a_hidden_install_spares_the_one_in_use(env, tmp_path):
    env.install_xgboost()
    hidden = Environment(tmp_path / "system")
    hidden.install_xgboost("1.3.3")
    (env.site / "system.pth").write_text(str(hidden.site))
    lurking, rival = env.problems()
    # pip removes whichever comes first on sys.path.
    removal = f"PYTHONPATH={hidden.site} '{env.python}' -m pip uninstall xgboost"
    assert (lurking.fix, rival.fix) == (removal, removal)


def test_a_copy_of_another_environment_is_not_to_be_deleted(env, tmp_path, monkeypatch):
    env.install_xgboost()
    other = Environment(tmp_path / "other")
    other.install_xgboost("1.3.3")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(other.own_library.parent))
    (found,) = env.problems()
    assert "from pip's xgboost 1.3.3" in found.message
    assert found.fix == f"take {other.own_library.parent} off LD_LIBRARY_PATH"


def test_condas_copy_is_removed_with_conda(env):
    env.install_xgboost()
    env.own_library.unlink()
    env.record_for_conda("libxgboost", "1.3.3", [xgboost_library(env.prefix_library, *OLD)])
    stale = env.problems()[0]
    assert "from conda's libxgboost 1.3.3" in stale.message
    assert stale.fix.startswith(f"conda remove -p '{env.prefix}' --force libxgboost && ")


def test_a_copy_that_does_not_load_is_passed_over_as_the_package_does(env):
    gone = compile_library(env.prefix / "libgone.so", "", "-Wl,-h,libgone.so")
    env.install_xgboost(options=[gone])
    xgboost_library(env.prefix_library, *OLD)
    stale, passed_over = env.problems()
    assert (stale.severity, stale.file) == ("error", str(env.prefix_library))
    assert (passed_over.file, "libgone.so" in passed_over.message) == (str(env.own_library), True)


def test_copies_that_lurk_are_warnings_and_their_cures_work(env, tmp_path, monkeypatch):
    env.install_xgboost()
    lurking = {
        xgboost_library(env.prefix_library, *OLD): "sys.prefix",
        xgboost_library(env.prefix / "xgboost/libxgboost.so", *OLD): "sys.prefix",
        xgboost_library(tmp_path / "$(false) x/libxgboost.so.1", *OLD): "LD_LIBRARY_PATH",
        xgboost_library(tmp_path / "conda/lib/libxgboost.so", *OLD): "the conda prefix",
    }
    (tmp_path / "conda/conda-meta").mkdir()
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "$(false) x"))
    assert env.trains()
    result = examine_environment(env.python)
    (package,) = result.environments[0].packages
    unused = {copy.path: copy.place for copy in package.copies if not copy.chosen}
    assert unused == {str(path): place for path, place in lurking.items()}
    assert verdicts(result.findings) == [("warning", "stale-library")] * 4
    assert (result.ok, result.passes(strict=True)) == (True, False)
    for each in result.findings:
        subprocess.run(each.fix, shell=True, check=True)
    assert env.problems() == []


@pytest.mark.toolchain
def test_a_copy_that_only_the_loaders_cache_knows_is_found(env, tmp_path, context):
    env.install_xgboost()
    copy = xgboost_library(tmp_path / "opt/libxgboost.so", *OLD)
    cache = tmp_path / "ld.so.cache"
    subprocess.run(["/sbin/ldconfig", "-X", "-i", "-C", cache, copy.parent], check=True)
    bwrap = conda.program(context, "bwrap", "bubblewrap")
    python = env.wrapped(f"{bwrap} --dev-bind / / --ro-bind {cache} /etc/ld.so.cache")
    (found,) = examine_environment(python).findings
    assert (found.file, "lies in ld.so.cache" in found.message) == (str(copy), True)


def test_a_copy_that_outlived_the_uninstall_is_a_warning(env):
    xgboost_library(env.own_library, *OLD)
    (found,) = env.problems()
    assert (found.severity, "xgboost is not installed" in found.message) == ("warning", True)


def test_a_package_with_no_library_at_all(env):
    env.install_xgboost()
    env.own_library.unlink()
    assert verdicts(env.problems()) == [("error", "missing-library"), ("warning", "changed-files")]


@pytest.mark.parametrize(
    ("on_load", "cause", "words"),
    [
        ("*(volatile int *)0 = 1;", "load-failed", "crashed with SIGSEGV"),
        ("__builtin_trap();", "cpu-level", "crashed with SIGILL"),
        ("_exit(0);", "load-failed", "ended the process with exit code 0"),
        ("close(1); close(2); for (;;) pause();", "load-failed", "no answer within 4 seconds"),
    ],
)
def test_a_library_that_crashes_or_hangs_becomes_a_finding(env, monkeypatch, on_load, cause, words):
    source = f"#include <unistd.h>\n__attribute__((constructor)) void start(void) {{ {on_load} }}"
    env.install_xgboost(source=source)
    # Only the hanging library is to run out of time, and never the survey around it.
    run = process.run
    monkeypatch.setattr(
        process, "run", lambda argv, env, timeout: run(argv, env=env, timeout=PATIENCE)
    )
    (found,) = env.problems(timeout=16 if "pause" in on_load else PATIENCE)
    assert (found.severity, found.rule, found.file) == ("error", cause, str(env.own_library))
    assert words in found.message
