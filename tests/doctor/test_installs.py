"""Packages that are installed twice, were changed, or do not go together; and bad input."""

import os
import shutil

import pytest

from buildkit.core.errors import InputError
from buildkit.doctor import examine_environment
from buildkit.doctor.checklist import load_checklists
from buildkit.network import conda
from tests.support.environments import (
    Environment,
    files_in,
    verdicts,
    write_program,
    xgboost_library,
)
from tests.support.processes import PATIENCE
from tests.support.projects import write_tree


def install_with_conda(env, version):
    """conda-forge keeps the library in a package of its own, and leaves RECORD out of date."""
    record = env.install_xgboost(version)
    env.own_library.rename(env.prefix_library)
    (record / "INSTALLER").write_text("conda")
    env.record_for_conda("py-xgboost", version, files_in(env.site))
    env.record_for_conda("libxgboost", version, [env.prefix_library])
    return record


def test_a_sound_conda_environment_passes(env):
    install_with_conda(env, "3.2.0")
    assert env.trains()
    assert env.problems() == []


def test_an_active_conda_environment_is_no_rival_of_the_one_examined(env, tmp_path, monkeypatch):
    other = Environment(tmp_path / "conda")
    install_with_conda(other, "3.2.0")
    monkeypatch.setenv("CONDA_PREFIX", str(other.prefix))
    env.install_xgboost()
    assert env.problems() == []


@pytest.mark.parametrize("version", ["3.2.0", "3.0.2"], ids=["same version", "older in conda"])
def test_pip_over_conda(env, version):
    shutil.rmtree(install_with_conda(env, version))
    env.install_xgboost("3.2.0")
    (found,) = (each for each in env.problems() if each.rule == "mixed-installers")
    assert f"conda's py-xgboost {version}" in found.message
    assert "pip's xgboost 3.2.0" in found.message


def test_xgboost_beside_xgboost_cpu_is_judged_by_the_one_installed_last(env):
    env.install_xgboost("3.0.2")
    env.install_xgboost("3.2.0", name="xgboost-cpu")
    (found,) = env.problems()
    assert (found.severity, found.rule) == ("warning", "rival-packages")
    assert "pip uninstall xgboost && " in found.fix
    assert found.fix.endswith("xgboost-cpu==3.2.0")


def test_a_folder_that_hides_the_installed_package(env, tmp_path, monkeypatch):
    env.install_xgboost()
    shutil.copytree(env.site / "xgboost", tmp_path / "checkout/xgboost")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "checkout"))
    (found,) = (each for each in env.problems() if each.rule == "rival-packages")
    assert found.file == str(tmp_path / "checkout/xgboost")


@pytest.mark.parametrize("installer", ["pip", "conda"])
def test_changed_and_missing_files(env, installer):
    install_with_conda(env, "3.2.0") if installer == "conda" else env.install_xgboost()
    (env.site / "xgboost/__init__.py").write_text("")
    (env.site / "xgboost/VERSION").unlink()
    changed, missing = env.problems()
    assert changed.message.startswith("changed") and changed.message.endswith("__init__.py")
    assert missing.message.startswith("missing") and missing.message.endswith("VERSION")
    assert f"{installer} install" in changed.fix


def test_metadata_with_a_bom_and_crlf_reads_like_clean_metadata(env):
    record = env.install_xgboost()
    for file in record.iterdir():
        file.write_text(file.read_text().replace("sha256", "SHA256"), "utf-8-sig", newline="\r\n")
    record.rename(record.with_name("XGBoost-3.2.0.dist-info"))
    assert env.problems() == []
    (env.site / "xgboost/VERSION").write_text("edited")
    assert verdicts(env.problems()) == [("warning", "changed-files")]


@pytest.mark.parametrize(
    ("xgboost", "dask", "sources"),
    [
        ("2.1.4", "2024.10.0", []),
        ("2.1.4", "2024.11.0", ["10994"]),
        ("2.1.4", "2024.12.1", ["10994", "11291"]),
        ("3.0.1", "2025.3.0", []),
        ("3.0.1", "2025.4.0", ["11461", "11908"]),
        ("3.0.2", "2025.5.0", []),
        ("3.0.1", "not.a.version", []),
    ],
)
def test_versions_that_do_not_work_together(env, xgboost, dask, sources):
    env.install_xgboost(xgboost)
    for name in ("dask", "distributed"):
        env.record_for_pip(name, dask)
    findings = env.problems()
    assert verdicts(findings) == [("warning", "version-conflict")] * len(sources)
    assert [each.message.rstrip(")").rpartition("/")[2] for each in findings] == sources


def test_every_recipe_has_a_checklist_and_every_conflict_a_source():
    checklists, _ = load_checklists()
    assert {each.name for each in checklists if each.library} >= {"catboost", "lightgbm", "xgboost"}
    assert all(c.source.startswith("https://") for each in checklists for c in each.conflicts)


def test_a_users_own_checklist_works_like_a_built_in_one(env, tmp_path):
    write_tree(env.site, {"my_lib/__init__.py": ""})
    library = xgboost_library(env.site / "my_lib/libmine.so", "1.0.0")
    env.record_for_pip("my-lib", "2.0.0", files_in(env.site))
    text = 'NAME = "My_Lib"\n[Library]\nfile = "libmine.so"\nversion-function = "XGBoostVersion"\n'
    (tmp_path / "Doctor.toml").write_text(text, "utf-8-sig", newline="\r\n")
    (found,) = env.problems(packages=[tmp_path])
    assert (found.rule, found.file) == ("stale-library", str(library))


@pytest.mark.parametrize(
    ("package", "complaint"),
    [
        ("~no-such-user/a.toml", "Cannot read"),
        ("absent", "absent is not installed"),
        ("a==1", "not the name"),
        ("a.toml", "Cannot read"),
    ],
)
def test_a_package_that_cannot_be_examined_is_bad_input(env, package, complaint):
    with pytest.raises(InputError, match=complaint):
        env.problems(packages=[package])


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("./absent", "does not exist"),
        ("~no-such-user/python", "does not exist"),
        ("./", "is not an executable file"),
        ("./garbage", "is not a program that this machine can run"),
        ("/bin/true", "did not answer as Python does"),
        ("/bin/ls", "did not answer as Python does"),
        ("/bin/sh", "ended with exit code 2"),
        ("./hangs", "no answer within 1 seconds"),
    ],
)
def test_a_path_that_is_no_python(tmp_path, monkeypatch, path, complaint):
    write_program(tmp_path / "garbage", "").write_bytes(b"\0\1\2")
    write_program(tmp_path / "hangs", "exec sleep 600")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=complaint):
        examine_environment(path, timeout=1 if "hangs" in path else PATIENCE)
    assert sorted(os.listdir()) == ["garbage", "hangs"]  # noqa: PTH208


@pytest.mark.parametrize("command", ["doctor", "probe"])
def test_an_unset_shell_variable_does_not_stand_for_another_python(cli, command):
    result = cli(command, "--python", "")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--python is empty" in result.stderr


def test_unreadable_places_are_named_and_the_rest_is_examined(env, tmp_path, monkeypatch):
    env.install_xgboost()
    stale = xgboost_library(env.prefix_library, "1.3.3")
    write_tree(env.prefix, {"conda-meta/libxgboost-1-0.json": "{"})
    (tmp_path / "locked").mkdir(mode=0)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "locked"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "locked"))
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "locked"))
    as_a_user = "setpriv --bounding-set=-all --inh-caps=-all" if os.geteuid() == 0 else ""
    findings = examine_environment(env.wrapped(as_a_user)).findings
    assert {(each.rule, each.file) for each in findings} == {
        ("stale-library", str(stale)),
        ("not-examined", str(tmp_path / "locked")),
        ("not-examined", str(env.prefix / "conda-meta/libxgboost-1-0.json")),
    }


@pytest.mark.toolchain
def test_the_oldest_python_that_doctor_examines(env, context, monkeypatch):
    python = conda.environment(context, "python-3.7", ["python=3.7"]) / "bin/python"
    env.install_xgboost()
    xgboost_library(env.own_library, "1.3.3", ["XGBoosterCreate"])
    monkeypatch.setenv("PYTHONPATH", str(env.site))
    result = examine_environment(python)
    assert result.environments[0].survey.python_version.startswith("3.7.")
    assert "lacks: XGDMatrixSetDenseInfo" in result.findings[0].message
