import pytest
from hypothesis import given
from hypothesis import strategies as st

from buildkit import InputError, UnavailableError, load_profile
from buildkit.target.compute import parse_compute
from tests.support.wheels import write_profile


def spelled(text):
    return " ".join(map(str, parse_compute(text)))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(
            (each, "8.6")
            for each in ("8.6", "86", "sm_86", "SM86", " 86-real ", "RTX 3090", "a10g")
        ),
        ("8.6+PTX", "8.6+PTX"),
        ("8.6 + ptx, 8.6", "8.6+PTX"),
        ("9.0a;90", "9.0 9.0a"),
        ("120,100f 7.5;10.0", "7.5 10.0 10.0f 12.0"),
        ("A100 H100+PTX", "8.0 9.0+PTX"),
        ("NVIDIA A100-SXM4-80GB, Tesla T4", "7.5 8.0"),
        ("GeForce RTX 3080 Ti rtx4090", "8.6 8.9"),
        ("RTX A6000; RTX 6000 Ada Generation; Quadro RTX 6000", "7.5 8.6 8.9"),
        ("NVIDIA H100 80GB HBM3", "9.0"),
        ("Quadro P4000, Tesla K40m, NVIDIA A10-24Q", "3.5 6.1 8.6"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "12.0"),
        ("None", ""),
    ],
)
def test_what_people_type(typed, meant):
    assert spelled(typed) == meant


@pytest.mark.parametrize(
    "typed", ["", ",", "8", "13", "A100 40", "8.66", "+PTX", "all", "RTX", "8.6 none", "٨٦"]
)
def test_anything_else_is_refused_with_examples(typed):
    with pytest.raises(InputError, match="Write it like"):
        parse_compute(typed)


@given(st.text("0123456789.,; +-_afPTXsm", max_size=12))
def test_whatever_is_accepted_reads_the_same_again(text):
    try:
        found = parse_compute(text)
    except InputError:
        return
    assert parse_compute(list(map(str, found))) == found


def test_cmake_gets_ptx_only_on_request():
    assert [each.cmake for each in parse_compute("8.6+PTX 9.0a")] == ["86", "90a-real"]


def test_native_asks_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnavailableError, match="--compute"):
        parse_compute("native")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '9.0\\n8.6\\n9.0\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert spelled("native") == "8.6 9.0"


@pytest.mark.parametrize("value", ['"sm_86, A100"', '["8.0", "RTX 3090"]', "[8.6, 80]"])
def test_profiles_take_the_same(tmp_path, value):
    profile = write_profile(tmp_path, f"[gpu]\ncompute = {value}")
    assert load_profile(profile).gpu.compute == ("8.0", "8.6")
    assert load_profile(profile, compute="H100").gpu.compute == ("9.0",)


def test_a_profile_names_the_line_of_a_bad_one(tmp_path):
    with pytest.raises(InputError, match=r"target.toml:3.*'voodoo' is not a compute capability"):
        load_profile(write_profile(tmp_path, '[gpu]\ncompute = ["voodoo"]'))


def test_a_stored_profile_with_no_such_capability_still_builds_for_the_cpu(cli, tmp_path):
    profile = write_profile(tmp_path, '[gpu]\ncompute = ["8.10"]')
    assert load_profile(profile).gpu.compute == ("8.10",)
    result = cli("wheel", "xgboost", "--profile", profile, "--dry-run")
    assert (result.returncode, "'8.10' is not a compute capability" in result.stderr) == (0, True)
