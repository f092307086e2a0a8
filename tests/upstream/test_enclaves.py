"""Bundles under an installed Gramine, and through Occlum's installed programs."""

import json
import os
import re
import shutil
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest

from buildkit.bundle.occlum import Occlum
from buildkit.core.files import file_digest
from tests.support import indexes
from tests.support.projects import write_tree
from tests.support.sdk import write_occlum_sdk

pytestmark = pytest.mark.upstream

SCRIPTS = Path(__file__).with_name("enclave")
OWN_GLIBC = "not simulated: Gramine's own glibc"
RELEASES = {
    "catboost": "catboost==1.2.10",
    "xgboost": "xgboost==3.2.0",
    "lightgbm": "lightgbm==4.7.0",
}
# The simulation's image is wholly read-only, and it cannot part a child from its parent.
KNOWN_DIFFERENCES = {
    "a folder beside the script": (None, "EROFS"),
    "write beside the script": ("EACCES", "EROFS"),
    "change the script": ("EACCES", "EROFS"),
    "a child shares /tmp": (False, True),
    "a shared map crosses fork": (False, True),
}


def installed(*names):
    missing = [name for name in names if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing} on PATH")


needs_gramine = installed("gramine-manifest", "gramine-direct")


@pytest.fixture
def under_gramine(cli, tmp_path):
    def run(*arguments, code=0):
        options = ("--profile", "gramine", "--threads", "2", "--run", "-o", tmp_path)
        result = cli("bundle", *arguments, *options, cwd=SCRIPTS)
        assert result.returncode == code, result.stdout + result.stderr
        print(result.stdout)
        return result, json.loads((tmp_path / "bundle/bundle.json").read_text())

    return run


@needs_gramine
def test_the_simulation_answers_as_gramine_does(under_gramine, tmp_path):
    result, record = under_gramine(indexes.wheel(tmp_path, "demo"), "--script", "probes.py")
    real, simulated = (
        json.loads(result.stdout.splitlines()[-1]),
        json.loads(record["test"]["output"]),
    )
    differences = {name: (real[name], it) for name, it in simulated.items() if real[name] != it}
    # Gramine's own glibc asks sysinfo for the load, where the simulation's older one reads /proc.
    by_libc = {"getloadavg": (True, "OSError")} if OWN_GLIBC in result.stdout else {}
    assert differences == KNOWN_DIFFERENCES | by_libc


@needs_gramine
def test_odd_names_and_arguments_arrive_and_a_changed_file_is_refused(under_gramine, tmp_path):
    odd = '{{ 7 }} {% x {# "é😀\\\n$x;y(1)'
    script = "import sys; print(open('/app/data/' + sys.argv[1]).read())"
    write_tree(tmp_path / "in", {f"data/{odd}": "as hashed", "odd.py": script})
    files = ("--script", tmp_path / "in/odd.py", "--include", tmp_path / "in/data")
    result, _ = under_gramine(indexes.wheel(tmp_path, "demo"), *files, "--arg", odd)
    assert result.stdout.endswith("as hashed\n")
    (tmp_path / "bundle/root/app/data" / odd).write_text("otherwise")
    again = subprocess.run(["gramine-direct", "odd"], cwd=tmp_path / "bundle", capture_output=True)
    assert (again.returncode, b"PermissionError" in again.stdout) == (1, True)


@needs_gramine
@installed("gramine-sgx-pf-crypt")
def test_an_encrypted_folder_opens_only_with_its_key(under_gramine, tmp_path):
    script = """
        import subprocess, sys
        child = "print(open('/app/model/deep/weights').read())"
        subprocess.run([sys.executable, "-c", child], check=True)
        open("/data/result", "w").write("a secret result")
    """
    files = {"model/deep/weights": "the weights", "job.py": script, "more.toml": "sgx.isvsvn = 3"}
    given, bundle = write_tree(tmp_path / "in", files), tmp_path / "bundle"
    options = ["--script", given / "job.py", "--include", given / "model", "--attest"]
    options += ["--encrypted", "model", "--encrypted", "/data", "--overlay", given / "more.toml"]
    result, _ = under_gramine(indexes.wheel(tmp_path, "demo"), *options)
    assert result.stdout.endswith("the weights\n")

    # Then as the summary says, with the user's own key.
    (key := given / "key").write_bytes(os.urandom(16))
    (tmp_path / "encrypted/app").mkdir(parents=True)
    fill = re.search("in the bundle: (.*)", result.stdout)[1].replace("KEY_FILE", str(key))
    subprocess.run(fill, shell=True, cwd=bundle, check=True)
    start = re.search("start: (.*)", result.stdout)[1]
    for trial_key, opens in (("", False), ("00" * 16, False), (key.read_bytes().hex(), True)):
        variables = os.environ | {"BUILDKIT_TRIAL_KEY": trial_key}
        ran = subprocess.run(start, shell=True, env=variables, capture_output=True, text=True)
        assert (ran.returncode == 0, "the weights\n" in ran.stdout) == (opens, opens), ran.stdout
    assert b"secret result" not in (tmp_path / "encrypted/data/result").read_bytes()

    under_gramine(indexes.wheel(tmp_path, "demo"), *options)  # which keeps the enclave's data
    assert (tmp_path / "encrypted/data/result").exists()


@needs_gramine
def test_the_host_passes_only_its_variables_to_a_debug_enclave(
    under_gramine, tmp_path, monkeypatch
):
    script = """
        import os, time
        print(os.environ.get("SHOWN"), os.environ.get("HIDDEN"), time.strftime("%Z"))
    """
    monkeypatch.setenv("SHOWN", "1")
    monkeypatch.setenv("HIDDEN", "2")
    options = ("--script", write_tree(tmp_path / "in", {"job.py": script}) / "job.py", "--debug")
    options += ("--host-env", "SHOWN", "--env", "TZ=Asia/Tokyo")
    result, _ = under_gramine(indexes.wheel(tmp_path, "demo"), *options)
    assert result.stdout.endswith("1 None JST\n")
    is_slow = "Emulating a raw system" in result.stdout + result.stderr
    assert is_slow == (OWN_GLIBC not in result.stdout)
    assert tomllib.loads((tmp_path / "bundle/job.manifest").read_text())["sgx"]["debug"] is True


@needs_gramine
@pytest.mark.parametrize(
    ("library", "proof"),
    [
        ("catboost", "with used_ram_limit: accuracy"),
        ("xgboost", "OpenMP: several threads ran"),
        ("lightgbm", "OpenMP: several threads ran"),
    ],
)
def test_each_library_trains(build, under_gramine, library, proof):
    result, record = under_gramine(build(RELEASES[library], "gramine")["path"])
    assert proof in result.stdout
    assert record["resources"]["memory_mb"] <= 1024


@needs_gramine
def test_a_service_answers_a_prediction(build, under_gramine):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    result, _ = under_gramine(
        *(build(RELEASES["xgboost"], "gramine")["path"], "--with", "fastapi", "--with", "uvicorn"),
        *("--script", "serve.py", "--arg", port, "--test-command", f"python ask.py {port}"),
    )
    assert "predicted 0.99" in result.stderr.partition("passed under gramine-direct")[2]


@installed("copy_bom", "gen_internal_conf")
def test_occlums_programs_take_the_catboost_bundle(cli, build, tmp_path):
    """Where Occlum's glibc is not installed, a stand-in gives copy_bom its files."""
    profile = "occlum"
    if not Path("/opt/occlum/glibc").exists():
        settings = f'extends = "occlum"\nlibc.sdk = "{write_occlum_sdk(tmp_path / "sdk")}"'
        profile = write_tree(tmp_path, {"own.toml": settings}) / "own.toml"
    wheel = build(RELEASES["catboost"], "occlum")["path"]
    odd = write_tree(tmp_path / "data", dict.fromkeys(["1e3", "0o17", "a: b", "é #", "null"], ""))
    options = ("--profile", profile, "--threads", "2", "--include", odd, "-o", tmp_path)
    result = cli("bundle", wheel, *options)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    folder = tmp_path / "bundle"
    (instance := folder / "instance").mkdir()

    image = instance / "image"
    subprocess.run(["copy_bom", "-f", "../bom.yaml", "--root", image], cwd=instance, check=True)
    for staged in filter(Path.is_file, (folder / "root").rglob("*")):
        assert file_digest(image / staged.relative_to(folder / "root")) == file_digest(staged)
    assert (image / "lib64/ld-linux-x86-64.so.2").is_file()

    no_mac = "-".join(["00"] * 16)
    command = ["gen_internal_conf", "--user_json", "../Occlum.json", "gen_conf"]
    command += ["--user_fs_mac", no_mac, "--init_fs_mac", no_mac]
    command += ["--sdk_xml", "Enclave.xml", "--output_json", "system.json"]
    without_edmm = os.environ | {"INSTANCE_IS_FOR_EDMM_PLATFORM": "NO"}
    subprocess.run(command, cwd=instance, env=without_edmm, check=True)
    made = json.loads((instance / "system.json").read_text())  # it exits with 0 even if it refuses
    assert int(made["resource_limits"]["user_space_max_size"].rstrip("BKMG")) > 0
    assert "MIMALLOC_ARENA_RESERVE=64MiB" in made["env"]["default"]
    assert json.loads((folder / "bundle.json").read_text())["resources"]["memory_mb"] <= 1024


@installed("occlum_build.mk")
@pytest.mark.parametrize(
    "name", [f"a{each}b" for each in ";|\t\n :#%=*[\\'("] + ["x(1)", "x(1).csv", "a\\", "a "]
)
def test_the_refused_names_are_those_that_occlums_makefile_misreads(tmp_path, name):
    write_tree(tmp_path, {f"image/{name}": "", "image/other": ""})
    command = ["make", "-n", "-f", shutil.which("occlum_build.mk"), f"instance_dir={tmp_path}"]
    command += ["SEFS_CLI_SIM=", "SIGNED_SEFS_CLI_LIB=", tmp_path / "build/mount/__ROOT/metadata"]
    fails = subprocess.run(command, capture_output=True).returncode != 0
    assert bool(Occlum().fault_in_name(name)) == fails
