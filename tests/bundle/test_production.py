"""Encrypted mounts, attestation and overlays. Real Gramine runs them in the upstream tier."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import jinja2
import pytest

from buildkit import Context, InputError, UnavailableError, bundle_wheels
from buildkit.bundle import gramine_key
from tests.support.projects import write_tree

WEIGHTS, KEY = "the secret weights", "00112233445566778899aabbccddeeff"
SCRIPT = """
    import os
    assert len(open("/app/model/deep/weights").read()) == 18
    open("/app/model/deep/weights", "w").write("changed")
    open("/app/model/server.key").close()
    open("/data/result", "w").write("kept")
    open("/scratch/file", "w").close()
    assert os.environ["MODE"] == "{{ 7 }}" and open("/tables/one").read() == "1"
"""
OVERLAY = """\ufeff
loader.env.MODE = "{{ 7 }}"
loader.env.PORT = { passthrough = true }
fs.insecure__keys.spare = "%(key)s"
fs.mounts = [
    { path = "/data", enable_recovery = true },
    { path = "/scratch", type = "tmpfs" },
    { path = "/tables", uri = "file:%(tables)s" },
]
[sgx]
isvsvn = 3
max_threads = 40
enclave_size = "1G"
trusted_files = ["file:%(tables)s/"]
"""


def read_manifest(folder):
    (template,) = folder.glob("*.template")
    return tomllib.loads(jinja2.Template(template.read_text("ascii")).render())


@pytest.fixture(scope="module")
def made(cli, tmp_path_factory, pure_wheel):
    """A bundle for an installed Gramine, whose own glibc is a few marked files."""
    here = tmp_path_factory.mktemp("production")
    files = {
        "job.py": SCRIPT,
        "model/deep/weights": WEIGHTS,
        "model/server.key": WEIGHTS,
        "tables/one": "1",
        "runtime/libc.so.6": "GNU C Library (GNU libc) stable release version 2.40.",
        "runtime/ld-linux-x86-64.so.2": "Gramine's loader",
        "bin/gramine-manifest": f"#!/bin/sh\necho 'runtime = \"{here}/runtime\"'\n",
        "more.toml": OVERLAY % {"key": KEY, "tables": here / "tables"},
    }
    (write_tree(here, files) / "bin/gramine-manifest").chmod(0o755)
    result = cli(
        *("bundle", pure_wheel, "--profile", "gramine", "--script", "job.py", "--include", "model"),
        *("--encrypted", "model/", "--encrypted", "/data", "--attest", "--overlay", "more.toml"),
        env={"PATH": f"{here}/bin:{os.environ['PATH']}"},
        cwd=here,
    )
    assert result.returncode == 0, result.stderr
    folder = here / "dist/bundle"
    record = json.loads((folder / "bundle.json").read_text())
    return SimpleNamespace(here=here, folder=folder, result=result, record=record)


@pytest.mark.toolchain
def test_encrypted_files_reach_the_test_but_not_the_bundle(made):
    files = filter(lambda path: path.is_file(), (made.here / "dist").rglob("*"))
    assert [path for path in files if WEIGHTS.encode() in path.read_bytes()] == []
    assert (made.here / "model/deep/weights").read_text() == WEIGHTS
    mounts = {each.pop("path"): each for each in read_manifest(made.folder)["fs"]["mounts"]}
    assert mounts["/app/model"] == {"type": "encrypted", "uri": "file:../encrypted/app/model"}
    assert f"-i {made.here}/model -o ../encrypted/app/model" in made.result.stdout
    assert "stay locked until they get a key" in made.result.stderr
    assert made.record["production"]["encrypted"] == ["/app/model", "/data"]


@pytest.mark.toolchain
def test_the_overlay_is_merged_and_its_limits_are_reported(made):
    manifest = read_manifest(made.folder)
    sgx, variables = manifest["sgx"], manifest["loader"]["env"]
    assert (sgx["isvsvn"], sgx["remote_attestation"], sgx["debug"]) == (3, "dcap", False)
    assert (sgx["enclave_size"], sgx["max_threads"]) == ("1024M", 40)
    assert made.record["resources"] == {"memory_mb": 1024, "threads": 40}
    assert (variables["MODE"], variables["PORT"]) == ("{{ 7 }}", {"passthrough": True})
    assert len(sgx["trusted_files"]) > 100
    assert sgx["trusted_files"][-1] == f"file:{made.here}/tables/"
    (data,) = (each for each in manifest["fs"]["mounts"] if each["path"] == "/data")
    assert (data["type"], data["enable_recovery"]) == ("encrypted", True)


@pytest.mark.toolchain
def test_an_insecure_setting_is_named_everywhere_and_its_value_is_not(made):
    assert "INSECURE: the overlay sets fs.insecure__keys.spare" in made.result.stdout
    assert made.record["production"]["insecure"] == ["fs.insecure__keys.spare"]
    assert KEY not in made.result.stdout + made.result.stderr + json.dumps(made.record)


@pytest.mark.toolchain
def test_gramines_own_glibc_ships_and_the_summary_says_what_was_not_simulated(made):
    assert (made.folder / "root/lib64/ld-linux-x86-64.so.2").read_text() == "Gramine's loader"
    parts = json.loads((made.folder / "sbom.cdx.json").read_text())["components"]
    assert [each["version"] for each in parts if each["name"] == "glibc"] == ["2.40"]
    assert "not simulated: Gramine's own glibc 2.40, encryption, attestation" in made.result.stdout


@pytest.mark.toolchain
def test_occlum_gets_its_mount_its_overlay_and_its_key_client(cli, tmp_path, pure_wheel):
    client = {"kms_server": "localhost:50051", "ra_config": {"verify_mr_signer": "on"}}
    overlay = {"metadata": {"product_id": 7, "debuggable": True}, "init_ra_conf": client}
    files = {"job.py": "open('/data/result', 'w')", "more.JSON": json.dumps(overlay)}
    options = ("--script", "job.py", "--encrypted", "/data", "--overlay", "more.JSON")
    result = cli("bundle", pure_wheel, *options, cwd=write_tree(tmp_path, files))
    assert result.returncode == 0, result.stderr
    settings, written, record = (
        json.loads((tmp_path / "dist/bundle" / name).read_text())
        for name in ("Occlum.json", "init_ra_conf.json", "bundle.json")
    )
    assert settings["mount"][-1] == {
        "target": "/data",
        "type": "sefs",
        "source": "../../encrypted/data",
    }
    assert (settings["metadata"]["product_id"], settings["metadata"]["version_number"]) == (7, 0)
    assert (settings["metadata"]["debuggable"], record["debug"]) == (True, True)
    assert (written, "init_ra_conf" in settings) == (client, False)
    assert "occlum new instance --init-ra grpc_ratls" in result.stdout


@pytest.mark.parametrize(
    ("profile", "overlay", "named"),
    [
        ("gramine", "sgx.debug = true", "debugging"),
        ("gramine", "[loader]\ninsecure__use_host_env = true", "loader.insecure__use_host_env"),
        ("gramine", "sgx.allowed_files = ['file:x']", "sgx.allowed_files"),
        ("gramine", "sgx.file_check_policy = 'allow_all_but_log'", "sgx.file_check_policy"),
        ("gramine", "loader.log_level = 'warning'", "loader.log_level"),
        ("gramine", "sgx.seal_key.flags_mask = '0x0'", "sgx.seal_key.flags_mask"),
        ("gramine", "fs.mounts = [{path='/dev/shm', type='untrusted_shm', uri='dev:x'}]", "_shm"),
        ("gramine", "sgx.file_check_policy = 'strict'\nloader.insecure__disable_aslr = false", ""),
        ("occlum", "mount = [{target='/data', type='hostfs', source='.'}]", "hostfs"),
        ("occlum", "init_ra_conf.kms_server = 'localhost:1'", "not verified"),
        ("occlum", "feature.enable_posix_shm = true", ""),
    ],
)
def test_an_overlay_that_weakens_the_enclave_is_never_silent(tmp_path, profile, overlay, named):
    file, events = write_tree(tmp_path, {"more.toml": overlay}) / "more.toml", []
    context = Context(listener=events.append)
    with pytest.raises(InputError, match="A bundle needs a wheel"):
        bundle_wheels([], profile, overlay=file, output=tmp_path, context=context)
    warnings = "".join(each.message for each in events if each.kind == "warning")
    assert ("makes the enclave insecure" in warnings, named in warnings) == (bool(named), True)


@pytest.mark.parametrize(
    ("overlay", "settings", "message"),
    [
        ("sgz.debug = false", {}, "holds sgz"),
        ("sgx.debug = 'no'", {}, "true or false for 'debug'"),
        ("sys.stack = 3", {}, "a table for 'stack'"),
        ("sgx.isvsvn = 1979-05-27", {}, "a date"),
        ("sgx.enclave_size = '300M'", {}, "power of two"),
        ("loader.argv = ['x']", {}, "not run what was tested"),
        ("loader.env.LD_PRELOAD.passthrough = true", {}, "could choose the code"),
        ("fs.mounts = [{path='/python/lib', uri='file:/usr/lib'}]", {}, "overlaps /python"),
        ("fs.mounts = [{path='/d', type='chroot', uri='file:d'}]", {"encrypted": ["/d"]}, "overl"),
        (
            "fs.mounts = [{path='/d', type='encrypted', uri='file:/d'}]",
            {"encrypted": ["/d"]},
            "trial",
        ),
        ("", {"encrypted": ["/app"]}, "overlaps /app/main.py"),
        ("", {"encrypted": ["/d", "/d/e"]}, "overlaps /d/e"),
        ("", {"encrypted": ["model"]}, "nothing is included"),
        ("", {"encrypted": ["model"], "includes": ["model", "model/w"]}, "/app/w, in clear"),
        ("", {"encrypted": ["w"], "includes": ["model/w"]}, "is a file"),
        ("", {"encrypted": ["model"], "includes": ["model"], "profile": "occlum"}, "cannot fill"),
        ("", {"host_variables": [gramine_key.AUTHORITY]}, "could choose the key"),
        (f"loader.env.{gramine_key.AUTHORITY} = 'x'", {"encrypted": ["/d"]}, "that attests"),
    ],
)
def test_bad_requests_are_refused_before_any_work(
    tmp_path, monkeypatch, overlay, settings, message
):
    monkeypatch.chdir(write_tree(tmp_path, {"more.toml": overlay, "model/w": ""}))
    includes = [tmp_path / each for each in settings.get("includes", ())]
    with pytest.raises(InputError, match=message):
        bundle_wheels(
            **{"profile": "gramine", **settings, "includes": includes}, overlay="more.toml"
        )


def test_a_key_server_needs_gramines_client(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = {"encrypted": ["/d"], "attest": True, "environment": {gramine_key.AUTHORITY: "x"}}
    with pytest.raises(UnavailableError, match=gramine_key.LIBRARY):
        bundle_wheels([], "gramine", output=tmp_path, **settings)


@pytest.mark.parametrize(("files", "expected"), [({}, KEY), ({"attestation_type": "none"}, "")])
def test_the_hosts_trial_key_is_ignored_on_sgx(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(
        gramine_key, "_ATTESTATION", write_tree(tmp_path, {"keys/default": "", **files})
    )
    monkeypatch.setenv(gramine_key.TRIAL_KEY, KEY)
    gramine_key.install()
    assert (tmp_path / "keys/default").read_bytes().hex() == expected
    assert gramine_key.TRIAL_KEY not in os.environ


@pytest.mark.toolchain
def test_on_sgx_the_key_client_is_loaded_unless_the_key_is_there(tmp_path, monkeypatch):
    """A stand-in for Gramine's client writes the settings that it sees as the key."""
    source = """
        #include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) static void provision(void) {
            FILE *key = fopen("keys/default", "w");
            fputs(getenv("SECRET_PROVISION_CONSTRUCTOR"), key);
            fputs(getenv("SECRET_PROVISION_SET_KEY"), key);
            fclose(key);
        }
    """
    write_tree(tmp_path, {"client.c": source, "keys/default": "", "attestation_type": "dcap"})
    monkeypatch.chdir(tmp_path)
    subprocess.run(["cc", "-shared", "-fPIC", "client.c", "-o", gramine_key.LIBRARY], check=True)
    start = "import gramine_key as it, pathlib; it._ATTESTATION = pathlib.Path(); it.install()"
    shutil.copy(gramine_key.__file__, tmp_path)
    variables = {"LD_LIBRARY_PATH": ".", gramine_key.AUTHORITY: "ca.crt"}
    for before, after in (("", "1default"), ("inherited", "inherited")):
        (tmp_path / "keys/default").write_text(before)
        subprocess.run([sys.executable, "-c", start], env=variables, check=True)
        assert (tmp_path / "keys/default").read_text() == after
