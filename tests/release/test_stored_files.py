"""What users stored with release c799735 opens, whole. Only public names are used here."""

import json
import os
import shutil
import sys
import tomllib

import pytest

import buildkit
from tests.support.libnd4j import write_deeplearning4j
from tests.support.releases import STORED, copy_buildkit, missing_fields, stored_json

EVERY_KEY = STORED / "every-key"
AS_READ = stored_json("every-key/as-read.json")["settings"]
BUILT_IN_LOCK = STORED / "built-in.lock"
LOCKED = tomllib.loads(BUILT_IN_LOCK.read_text())["builds"]
OF_THE_MACHINE = ("host", "musl-gcc", "occlum-musl")
OWN = ("recipe", "--source", "project", "--profile", "cluster.toml", "--lock-file", "own.lock")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def assert_holds(new, old):
    """Later releases may add keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def as_json(table):
    return json.loads(table.model_dump_json().replace(f"{EVERY_KEY}/", ""))


def plan_of(build, tmp_path, context):
    name, *variant = build["name"].split()
    options = {"python": build["python"], "lock": BUILT_IN_LOCK, "context": context}
    options |= {"compute": "8.6"} if "8.6" in variant else {}
    if name == "libnd4j":
        options |= {"tree": write_deeplearning4j(tmp_path / "tree"), "as_library": True}
    source = STORED / "project" if name == "tiny" else name
    return buildkit.plan_wheel(source, build["profile"], **options)


def test_profiles_and_recipes():
    profile = buildkit.load_profile(EVERY_KEY / "profile.toml")
    assert_holds(as_json(profile), AS_READ["profile.toml"])
    assert_holds(as_json(buildkit.load_recipe(EVERY_KEY)), AS_READ["recipe.toml"])
    probed = buildkit.load_profile(STORED / "probed.toml")
    assert_holds(as_json(probed), tomllib.loads((STORED / "probed.toml").read_text()))


def test_tuning():
    for_cpu = buildkit.plan_wheel(EVERY_KEY, "manylinux_2_17")
    assert_holds(as_json(for_cpu.tuning), AS_READ["tuning.toml"])
    for_gpu = as_json(buildkit.plan_wheel(EVERY_KEY, "cuda12", compute="8.6").tuning)
    assert_holds(for_gpu["precompiled"][:1], AS_READ["tuning-cuda.toml"]["precompiled"])
    assert [*for_gpu["only"], *for_gpu["omit"]] == AS_READ["tuning-cuda.toml"]["same_link"]


def test_a_checklist(cli, tmp_path):
    for name, version in (("every_key", "0.9"), ("six", "2")):
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "k").mkdir()
    (tmp_path / "k/__init__.py").touch()
    options = ("--python", sys.executable, "--package", EVERY_KEY / "doctor.toml")
    result = cli("doctor", *options, env={"PYTHONPATH": tmp_path})
    assert AS_READ["doctor.toml"]["conflicts"][0]["problem"] in result.stdout


def test_suites(cli, tmp_path):
    env = copy_buildkit(tmp_path)
    shutil.copytree(STORED / "recipe", tmp_path / "recipes/recipe")
    shutil.copy(EVERY_KEY / "suites.toml", tmp_path / "recipes/recipe")
    result = cli("test", "tiny-1.0-py3-none-any.whl", "--suite", "lng", env=env, cwd=tmp_path)
    assert "Did you mean 'long'?" in result.stderr


@pytest.mark.parametrize("build", LOCKED, ids=lambda build: f"{build['name']} {build['profile']}")
def test_a_lock_of_built_in_files_still_matches(build, tmp_path, monkeypatch):
    """Offline and with an empty cache, a lock that matches gets as far as the first download."""
    (tmp_path / "occlum-gcc").symlink_to(shutil.which("musl-gcc"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    if build["profile"] in OF_THE_MACHINE and os.confstr("CS_GNU_LIBC_VERSION") != "glibc 2.36":
        expected = pytest.raises(buildkit.InputError, match="the profile input")
    else:
        expected = pytest.raises(buildkit.UnavailableError, match="not in the cache")
    context = buildkit.Context(tmp_path / "home", offline=True)
    with expected:
        buildkit.fetch_inputs(plan_of(build, tmp_path, context), context=context)


@pytest.mark.upstream
@pytest.mark.parametrize(
    "build",
    [each for each in LOCKED if "libnd4j" not in each["name"] and each["profile"] != "occlum-musl"],
    ids=lambda build: f"{build['name']} {build['profile']}",
)
def test_all_that_such_a_lock_pins_is_fetched(build, tmp_path, context):
    fetched = buildkit.fetch_inputs(plan_of(build, tmp_path, context), context=context)
    outside = ("source", "conda", "python")
    assert [vars(each) for each in fetched if each.kind in outside] == [
        each for each in build["inputs"] if each["kind"] in outside
    ]


@pytest.mark.toolchain
def test_a_locked_wheel_its_report_and_its_bundle(cli, stored):
    (old_report,) = stored.glob("*.report.json")
    old = json.loads(old_report.read_bytes())
    (stored / "dist").mkdir()
    report = stored / "dist" / old_report.name
    report.write_text(json.dumps(old | {"plan": old["plan"] | {"features": ["other"]}}))
    (other_wheel := report.with_name(old_report.name.replace(".report.json", ".whl"))).touch()
    result = cli("wheel", *OWN, cwd=stored)
    assert result.returncode == 0, result.stderr
    assert "is for another target" in result.stderr and other_wheel.read_bytes() == b""
    (report,) = stored.glob("dist/*/*.report.json")
    new = json.loads(report.read_bytes())
    del old["timing"]["steps"], old["timing"]["targets"]
    assert missing_fields(old, new) == []
    assert new["inputs"] == old["inputs"]

    options = ("--like", "bundle.json", "--threads", "2", "--script", "recipe/smoke.py")
    result = cli("bundle", new["path"], *options, cwd=stored)
    assert result.returncode == 0, result.stderr
    old, new = (
        stored_json("bundle.json"),
        json.loads((stored / "dist/bundle/bundle.json").read_text()),
    )
    assert missing_fields(old, new) == []
    python = [each for each in old["inputs"] if each["group"] in ("python-3.11", "test: six")]
    assert python and all(each in new["inputs"] for each in python)


@pytest.mark.toolchain
def test_a_library_replaces_the_one_that_its_report_lists(cli, stored):
    old, folder = stored_json("buildkit-report.json"), stored / "dist/libtiny"
    for name in (*old["files"], "mine.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("earlier")
    shutil.copy(stored / "buildkit-report.json", folder)
    result = cli("build", *OWN, cwd=stored)
    assert result.returncode == 0, result.stderr
    assert (folder / "arranged.txt").read_text() == "3.11"
    assert (folder / "mine.txt").read_text() == "earlier"
    del old["timing"]["steps"], old["timing"]["targets"]
    assert missing_fields(old, json.loads((folder / "buildkit-report.json").read_bytes())) == []


@pytest.mark.toolchain
def test_a_locked_profile_that_extends_occlum(cli, stored):
    result = cli("fetch", *OWN[:3], "--profile", "enclave.toml", *OWN[5:], cwd=stored)
    assert result.returncode == 0, result.stderr
