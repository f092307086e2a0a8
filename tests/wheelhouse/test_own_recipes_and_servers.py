"""The builds inside a wheelhouse or a bundle get the user's recipes and shared servers."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support import indexes, servers
from tests.support.builds import OLD_GLIBC, call
from tests.support.projects import C_PROJECT, write_tree

RECIPE = 'name = "tiny"\nsmoke_test = "check.py"\ncmake.defines.ANSWER = "{}"\n'


def write_sdist(folder):
    """An sdist of tiny 1.0, whose source no compiler cache has seen."""
    source = f'const char place[] = "{folder}";\n{C_PROJECT["tiny.c"]}'
    files = C_PROJECT | {"PKG-INFO": "Name: tiny\nVersion: 1.0\n", "tiny.c": source}
    write_tree(folder / "tiny-1.0", files)
    return Path(shutil.make_archive(folder / "tiny-1.0", "gztar", folder, "tiny-1.0"))


@pytest.mark.parametrize("command", ["wheelhouse", "bundle"])
@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("BUILDKIT_COMPILER_CACHE", "ftp://127.0.0.1", "compiler.cache"),
        ("BUILDKIT_CONAN_REMOTE", "ftp://127.0.0.1", "conan.remote"),
        ("BUILDKIT_DISTCC", "127.0.0.1:port", "distcc"),
    ],
)
def test_each_server_reaches_the_builds(cli, tmp_path, command, variable, value, words):
    (tmp_path / "requirements.txt").write_text(f"--no-index\n{write_sdist(tmp_path)}\n")
    options = ("-r", "requirements.txt", "--profile", "occlum")
    result = cli(command, *options, env={variable: value}, cwd=tmp_path)
    assert result.returncode != 0
    assert re.search(rf"(?is)tiny 1\.0 must be built.*{words}", result.stderr), result.stderr


@pytest.mark.toolchain
def test_a_wheelhouse_follows_the_users_recipe_and_fills_the_shared_cache(cli, tmp_path):
    sdist, recipe = write_sdist(tmp_path), tmp_path / "recipes/tiny"
    write_tree(recipe, {"recipe.toml": RECIPE.format(7), "check.py": "import tiny"})

    def run(*options, env=None):
        arguments = (sdist, *OLD_GLIBC, "--recipe", "recipes", "--format", "json", *options)
        return cli("wheelhouse", *arguments, env=env, cwd=tmp_path)

    def answer(result):
        assert result.returncode == 0, result.stderr
        wheel = json.loads(result.stdout)["packages"][0]["wheel"]
        return call(tmp_path / "wheelhouse" / wheel, "answer()")

    with servers.redis(tmp_path / "redis") as redis:
        first = run(env={"BUILDKIT_COMPILER_CACHE": redis.address})
    assert answer(first) == 7
    assert "tiny's smoke test" in json.loads(first.stdout)["test"]
    assert any(b"ccache:" in each.read_bytes() for each in (tmp_path / "redis").rglob("*.aof"))
    assert answer(run("--locked", "--no-test")) == 7

    (recipe / "check.py").write_text("raise SystemExit('the edited test ran')")
    assert "the edited test ran" in run().stderr
    (recipe / "recipe.toml").write_text(RECIPE.format(8))
    assert "only now: --recipe tiny" in run("--locked").stderr
    assert answer(run("--no-test")) == 8


@pytest.mark.toolchain
def test_a_bundle_takes_its_script_and_variables_from_the_users_recipe(cli, tmp_path):
    recipe = 'name = "demo"\nsmoke_test = "check.py"\nenclave.environment.MODE = "on"\n'
    check = "import os, demo\nprint('mode is', os.environ['MODE'])\n"
    write_tree(tmp_path / "recipe", {"recipe.toml": recipe, "check.py": check})
    options = ("--profile", "gramine", "--recipe", "recipe", "--format", "json")
    result = cli("bundle", indexes.wheel(tmp_path, "demo"), *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "mode is on" in json.loads(result.stdout)["test"]["output"]


@pytest.mark.parametrize("command", ["wheelhouse", "bundle"])
def test_a_folder_without_a_recipe_is_refused(cli, tmp_path, command):
    result = cli(command, indexes.wheel(tmp_path, "demo"), "--recipe", "nowhere", cwd=tmp_path)
    assert (result.returncode, "nowhere" in result.stderr) == (2, True)
