import pytest
from hypothesis import given
from hypothesis import strategies as st

from buildkit import InputError, UnavailableError, load_profile
from buildkit.cuda.gpus import parse_compute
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


# Model-labelled: one name, as nvidia-smi or a scheduler prints it, for each way of naming.
PRODUCTS = {
    "3.5": "Tesla K20Xm; GeForce GTX TITAN Black",
    "5.0": "GeForce GTX 960M; Quadro M2000M; Quadro K2200; GeForce 940MX; GRID M10-8Q",
    "5.2": "GeForce GTX 960; Quadro M2000; GeForce GTX TITAN X; Tesla M6; TITAN X Maxwell",
    "5.3": "NVIDIA Tegra X1 (nvgpu); Jetson Nano",
    "6.0": "Tesla P100-PCIE-16GB; Quadro GP100",
    "6.1": "NVIDIA TITAN X (Pascal); Quadro P620; NVIDIA P106-100; GeForce MX250; GeForce GT 1030",
    "6.2": "NVIDIA Tegra X2; Jetson TX2 NX",
    "7.0": "Tesla V100-SXM3-32GB-H; Tesla PG503-216; V100-32; GRID V100DX-16Q; V100 32 GB",
    "7.2": "Xavier; Jetson Xavier NX; Jetson AGX Xavier",
    "7.5": "NVIDIA T1000 8GB; NVIDIA T400E; Quadro RTX 3000 with Max-Q Design; NVIDIA CMP 50HX; "
    "GeForce MX550; RTX 6000; RTX 5000 16GB; GRID RTX6000-24Q; Turing RTX 4000",
    "8.0": "NVIDIA PG506-232; NVIDIA A800 40GB Active; NVIDIA AX800; GRID A100D-1-10CME; "
    "NVIDIA A100-SXM4-40GB MIG 1g.5gb; a100_80gb; DGX A100",
    "8.6": "NVIDIA RTX A1000; NVIDIA RTX A400; GeForce RTX 2050; GeForce MX570 A; NVIDIA A10-24; "
    "GeForce RTX 3050Ti Laptop GPU; NVIDIA RTX A4500 Embedded GPU; NVIDIA-GeForce-RTX-3090",
    "8.7": "Orin (nvgpu); Jetson Orin Nano Super; Jetson AGX Orin 64GB",
    "8.9": "GeForce RTX 3050 A Laptop GPU; GeForce RTX 4090 D; NVIDIA RTX 4000 SFF Ada Generation; "
    "NVIDIA RTX 500 Ada Generation Laptop GPU; NVIDIA L2; NVIDIA RTX5880-Ada-48Q; rtx6000ada; "
    "Quadro RTX 6000 Ada; Ada Lovelace RTX 6000; RTX Ada 5000",
    "9.0": "NVIDIA H20-3e; NVIDIA H20 NVL16; NVIDIA GH200 144G HBM3e; H100-80; Hopper H100",
    "10.0": "NVIDIA B200; Blackwell GB200",
    "10.3": "NVIDIA B300 SXM6 AC",
    "11.0": "NVIDIA Thor; Jetson AGX Thor",
    "12.0": "RTX 6000 Blackwell; Blackwell RTX 4000; RTX 5000 PRO; NVIDIA RTX 6000D; "
    "NVIDIA RTX PRO 500 Blackwell Generation Laptop GPU; GeForce RTX 5090 D v2; "
    "NVIDIA RTX Pro 6000 Blackwell DC-2-48Q",
    "12.1": "NVIDIA GB10; DGX Spark",
}


@pytest.mark.parametrize("capability", PRODUCTS)
def test_product_names(capability):
    names = PRODUCTS[capability].split("; ")
    assert {name: spelled(name) for name in names} == dict.fromkeys(names, capability)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("A100 Blackwell RTX 6000", "8.0 12.0"),
        ("Blackwell B200 Blackwell RTX 6000+PTX", "10.0 12.0+PTX"),
        ("RTX 6000 Ada Quadro RTX 3000", "7.5 8.9"),
        ("RTX 3050 A100 90 GB200", "8.0 8.6 9.0 10.0"),
        ("sm_80-90 T4-8.6", "7.5 8.0 8.6 9.0"),
    ],
)
def test_a_word_between_two_gpus_goes_to_the_right_one(typed, meant):
    assert spelled(typed) == meant


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("TITAN X", "ambiguous: it may be compute capability 5.2 or 6.1"),
        ("GeForce GTX 860M", "3.0 or 5.0"),
        ("RTX 2000", "8.9 or 12.0"),
        *(
            (f"RTX {each}", "7.5 or 8.9 or 12.0")
            for each in ("3000", "4000 SFF", "6000 48GB", "6000 Server Edition", "6000 Max-Q")
        ),
        ("A100 Blackwell", "not a known GPU of the Blackwell architecture"),
        ("RTX 6000 Ampere", "Ampere architecture"),
        ("RTX 6000 Ada Blackwell", "Blackwell architecture"),
        ("8.6 Blackwell", "Blackwell architecture"),
        ("RTX 6000, Blackwell", "names an architecture, and no GPU"),
        ("Quadro 600", "not a compute capability or a known GPU"),
    ],
)
def test_a_name_is_never_guessed(typed, cause):
    with pytest.raises(InputError, match=cause):
        parse_compute(typed)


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


def test_a_stored_profile_with_no_such_capability_builds_for_the_cpu_if_asked(cli, tmp_path):
    profile = write_profile(tmp_path, '[gpu]\ncompute = ["8.10"]')
    assert load_profile(profile).gpu.compute == ("8.10",)
    result = cli("wheel", "xgboost", "--profile", profile, "--dry-run")
    assert (result.returncode, "'8.10' is not a compute capability" in result.stderr) == (2, True)
    result = cli("wheel", "xgboost", "--profile", profile, "--dry-run", "--compute", "none")
    assert result.returncode == 0, result.stderr
