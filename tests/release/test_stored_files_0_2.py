"""What users stored with release 0.2 (d538f47) opens, whole. Only the command is used here."""

import json
import shutil
import tomllib
from hashlib import sha256

import pytest

from tests.support.releases import STORED, missing_fields, stored_json

TARGET = ("--profile", "manylinux_2_17", "--python", "3.11")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "0.2", tmp_path / "stored")


def test_the_settings_in_pyproject_toml_keep_their_meaning(cli, stored):
    result = cli("wheel", ".", "--dry-run", "--format", "json", cwd=stored / "settings")
    assert result.returncode == 0, result.stderr
    plans = json.loads(result.stdout)["plans"]
    assert [plan["profile"] for plan in plans] == ["manylinux_2_17", "musllinux_1_2"]
    for plan in plans:
        assert (plan["python"], plan["jobs"], plan["tuned"]) == ("3.12", 3, False)
        assert plan["defines"] == {"WITH_SIMD": "ON"}
        assert list(plan["config_settings"]) == ["cmake.build-type"]
        assert plan["environment"] == {"LEVEL": "2"}
        assert plan["native_libraries"] == ["libyaml"]
        assert plan["test_command"] == "pytest '{project}/tests'"


@pytest.mark.toolchain
def test_a_locked_wheelhouse_has_the_same_wheels(cli, stored):
    old = stored_json("0.2/wheels/wheelhouse.json")
    options = ("-r", "requirements.txt", *TARGET, "-o", "wheels", "--locked")
    result = cli("wheelhouse", *options, cwd=stored)
    assert result.returncode == 0, result.stderr
    wheels = {it.name: sha256(it.read_bytes()).hexdigest() for it in stored.glob("wheels/*.whl")}
    assert wheels == {each["wheel"]: each["sha256"] for each in old["packages"]}
    sbom = "wheels/sbom.cdx.json"
    assert (stored / sbom).read_bytes() == (STORED / "0.2" / sbom).read_bytes()
    assert missing_fields(old, json.loads((stored / "wheels/wheelhouse.json").read_bytes())) == []


@pytest.mark.toolchain
def test_a_gramine_bundle_is_made_like_the_stored_one(cli, stored):
    old = stored_json("0.2/bundle.json")
    options = ("-r", "job.txt", "--script", "job.py", "--like", "bundle.json")
    result = cli("bundle", *options, "--profile", "gramine", "--python", "3.11", cwd=stored)
    assert result.returncode == 0, result.stderr
    new = json.loads((stored / "dist/bundle/bundle.json").read_bytes())
    old["peak"]["parts"].clear()  # these keys are measured, and a small part may be absent
    assert missing_fields(old, new) == []
    assert [each for each in old["inputs"] if each not in new["inputs"]] == []


@pytest.mark.toolchain
def test_a_lock_with_crates_builds_from_its_pins(cli, stored):
    (locked,) = tomllib.loads((stored / "crates.lock").read_text())["builds"]
    options = (*TARGET, "--lock-file", "crates.lock", "--format", "json")
    result = cli("wheel", "./crates", *options, cwd=stored)
    assert result.returncode == 0, result.stderr
    (wheel,) = json.loads(result.stdout)["wheels"]
    crates = [each for each in locked["inputs"] if each["kind"] == "crate"]
    assert len(crates) == 4
    assert [each for each in wheel["inputs"] if each["kind"] == "crate"] == crates
