"""The values of -D, -C and --env stay out of all that a build shows or stores."""

import json
import secrets
from pathlib import Path

import pytest

from buildkit import Context, plan_wheel
from tests.support.backends import by_command
from tests.support.builds import OLD_GLIBC, build, call
from tests.support.projects import C_PROJECT, write_tree


@pytest.mark.parametrize(
    ("value", "is_shown"),
    [
        *((each, True) for each in ("ON", "false", "", "17", "8.6", "80;86", "Release", "-O2 -g")),
        *((each, False) for each in ("hunter2", "4111111111111111", "ON x", "/a/b", "-DKEY=a")),
    ],
)
def test_only_a_plainly_harmless_value_is_shown(value, is_shown):
    table = {"NAME": value}
    plan = plan_wheel("xgboost", defines=table, environment=table, config_settings=table)
    for fields in (plan.to_json(), plan.settings.to_json()):
        shown = {fields[key]["NAME"] for key in ("defines", "environment", "config_settings")}
        assert shown == {value if is_shown else "****"}


def files_with(secret, *folders):
    files = (each for folder in folders for each in folder.rglob("*") if each.is_file())
    return [each for each in files if secret.encode() in each.read_bytes()]


@pytest.mark.toolchain
def test_a_secret_is_used_and_stored_nowhere(cli, tmp_path):
    cmake = """
        message(STATUS "Signing in with ${A} ${B} $ENV{C}")
        string(LENGTH "${A}${B}$ENV{C}" length)
        target_compile_definitions(tiny PRIVATE LENGTH=${length})
    """
    files = {
        "pyproject.toml": C_PROJECT["pyproject.toml"].replace('"tiny"', '"signed"'),
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + cmake,
        "tiny.c": "int answer(void) { return LENGTH; }",
    }
    project, secret = write_tree(tmp_path / "p", C_PROJECT | files), secrets.token_hex(8)
    options = (project, *OLD_GLIBC, "--no-test", "-v", "-o", tmp_path / "dist")
    options += (f"-DA={secret}a", f"-Ccmake.define.B={secret}b", "-Cwheel.packages=tiny")
    for more in ("c", "changed"):
        wheel = build(cli, *options, f"--env=C={secret}{more}")
        assert call(wheel["path"], "answer()") == 3 * len(secret) + 2 + len(more)
        assert "Signing in with **** **** ****" in (log := Path(wheel["log"]).read_text())
        assert secret not in json.dumps(wheel) + log
        assert not files_with(secret, tmp_path / "dist", *Context().home.glob("builds/signed-*"))


@pytest.mark.toolchain
def test_a_failure_does_not_quote_a_secret(cli, tmp_path):
    project = write_tree(tmp_path / "p", by_command('echo "error: $PASS denied"; false', ""))
    result = cli("wheel", project, *OLD_GLIBC, "--no-test", "--env=PASS=hunter2", "-o", tmp_path)
    assert "**** denied" in result.stderr
    assert "hunter2" not in result.stderr
