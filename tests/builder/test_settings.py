"""The options, the API's arguments, the reuse key and the report all follow `Settings`."""

import inspect
import json
import typing
from dataclasses import fields

import pytest

import buildkit
from buildkit import Context, InputError, plan_wheel
from buildkit.builder.cache.reuse import reuse_key
from buildkit.builder.plan import Workspace
from buildkit.builder.settings import OPTIONS, Settings
from tests.support.builds import OLD_GLIBC, build
from tests.support.interface import describe_commands
from tests.support.projects import C_PROJECT, write_tree
from tests.support.releases import STORED

NAMES = [each.name for each in fields(Settings)]


@pytest.mark.parametrize("command", ["wheel", "build", "lock", "fetch", "worker"])
def test_every_command_takes_every_setting(command):
    flags = {word for each in OPTIONS.values() for word in each.usage.split() if word[0] == "-"}
    options = describe_commands()[command]
    senseless = {"wheel": {"--library", "--jar"}, "build": {"--library"}, "worker": {"--jar"}}
    assert flags - options.keys() == senseless.get(command, set())
    assert options["--profile"] == options["--python"] == "repeatable"


@pytest.mark.parametrize("name", ["plan_wheel", "build_wheel", "build_library"])
def test_every_function_takes_every_setting(name):
    function = getattr(buildkit, name)
    assert list(inspect.signature(function).parameters)[: len(NAMES)] == NAMES
    assert (function.__name__, bool(function.__doc__)) == (name, True)
    with pytest.raises(TypeError, match="unexpected keyword argument 'jbos'"):
        function("xgboost", jbos=2)


def test_options_reach_the_plan(cli):
    options = ("--define", "A:BOOL=ON", "-DB=x=y", "-j3", "--no-tuning", "--no-test")
    targets = ("--profile", "occlum", "--profile", "host", "--python", "3.11", "--python", "3.11.7")
    result = cli("build", "xgboost", *options, *targets, "--dry-run", "--format", "json")
    plans = json.loads(result.stdout)["plans"]
    assert [plan["profile"] for plan in plans] == ["occlum", "host"]
    assert (plans[0]["jobs"], plans[0]["tuned"], plans[0]["test"]) == (3, False, False)
    assert (plans[0]["defines"]["A"], plans[0]["defines"]["B"]) == ("ON", "****")


def test_a_server_for_compiling_does_not_hinder_locking(cli, tmp_path):
    env = {"BUILDKIT_DISTCC": "node1", "PATH": tmp_path, "BUILDKIT_HOME": tmp_path}
    assert "needs the program distcc" in cli("wheel", "xgboost", "--dry-run", env=env).stderr
    assert "not in the cache" in cli("lock", "xgboost", "--offline", env=env, cwd=tmp_path).stderr


def test_a_worker_uses_no_conan_remote(cli, tmp_path):
    env = {"BUILDKIT_CONAN_REMOTE": "bad", "BUILDKIT_HOME": tmp_path}
    options = ("--listen", "127.0.0.1", "--allow", "127.0.0.0/8", "--offline")
    assert "not in the cache" in cli("worker", "xgboost", *options, env=env).stderr


def test_the_apis_functions_show_their_arguments_types():
    assert {"source", "profile", "jobs", "context"} <= set(typing.get_type_hints(plan_wheel))


@pytest.mark.parametrize(
    ("change", "rebuilds"),
    [
        ({"defines": {"A": "1"}}, True),
        ({"provided": ["libz.so.1"]}, True),
        ({"tuning": False}, True),
        ({"python": "3.10"}, True),
        ({"jobs": 7, "test": False, "requirements": ["six"]}, False),
        ({"compiler_cache": "redis://127.0.0.1"}, False),
    ],
)
def test_the_reuse_key_holds_what_shapes_the_wheel(tmp_path, change, rebuilds):
    def key(**options):
        plan = plan_wheel("xgboost", "manylinux_2_17", **{"python": "3.11"} | options)
        return reuse_key(Context(tmp_path), plan, Workspace(tmp_path, tmp_path))

    assert (key() != key(**change)) == rebuilds


def test_a_password_is_in_neither_the_report_nor_a_repr():
    plan = plan_wheel("xgboost", buildkit.load_profile("occlum"), conan_remote="http://me:s3cret@a")
    assert "s3cret" not in repr(plan) + json.dumps(plan.settings.to_json())
    assert plan.settings.to_json()["profile"] == "occlum"


@pytest.mark.parametrize("how", ["option", "profile"])
def test_a_lock_does_not_overrule_the_users_toolkit(tmp_path, how):
    profile = "cuda13"
    options = {"compute": "8.6", "python": "3.11", "lock": STORED / "built-in.lock"}
    if how == "profile":
        profile = buildkit.load_profile(profile, cuda="13.0")
    plan = plan_wheel("xgboost", profile, cuda="13.0" if how == "option" else None, **options)
    assert plan.cuda.release.version == "13.0"
    with pytest.raises(InputError, match=r"CUDA 13\.0 .* it has .*CUDA 13\.2"):
        buildkit.fetch_inputs(plan, context=Context(tmp_path, offline=True))


@pytest.mark.toolchain
def test_verbose_streams_the_log_and_the_report_has_the_settings(cli, tmp_path):
    write_tree(tmp_path, C_PROJECT)
    wheel = build(cli, ".", *OLD_GLIBC, "-v", "-D", "ANSWER=7", cwd=tmp_path)
    assert "Building C object" in wheel["stderr"]
    assert "import tiny" in wheel["stderr"]
    assert list(wheel["settings"]) == NAMES
    assert wheel["settings"]["defines"] == {"ANSWER": "7"}
    assert "Building C object" not in build(cli, ".", *OLD_GLIBC, cwd=tmp_path)["stderr"]
