"""What a bundle keeps secret, keeps intact and refuses, with no option that asks for it."""

import json
import os
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest

from buildkit import Context, InputError, bundle_wheels
from tests.support import indexes
from tests.support.elf import Tree
from tests.support.projects import write_tree
from tests.wheelhouse.conftest import built_for_numpy_1

pytestmark = pytest.mark.toolchain

PEM = "-----BEGIN EC PRIVATE KEY-----\nbWFkZSB1cA==\n-----END EC PRIVATE KEY-----\n"
PRIVATE = {
    **dict.fromkeys([".env", "deep/.ENV.production", ".git/config", "tls.key", ".netrc"], "x"),
    "notes.txt": f"The key:\n{PEM}".replace("\n", "\r\n"),
    "account.json": json.dumps({"private_key": PEM}),
}
PUBLIC = {
    **dict.fromkeys([".env.example", ".gitignore", ".complete", "env.py", "keys/named.key"], "x"),
    "ca.pem": PEM.replace("EC PRIVATE KEY", "CERTIFICATE"),
    "parse.py": "HEADER = '-----BEGIN PRIVATE KEY-----'\n",
}
SCRIPT = """# coding: koi8-r
import datetime, os, time, zoneinfo
assert "да" == "\\u0434\\u0430"
assert time.strftime("%z") == "+0545"
assert datetime.datetime.now(zoneinfo.ZoneInfo("Asia/Tokyo")).strftime("%z") == "+0900"
assert len(os.environ["TOKEN"]) == 16
print("names", *sorted(os.environ.keys() - {"LC_CTYPE"}))
print(os.environ["TOKEN"], os.environ["PGPASSWORD"], dict(os.environ))
"""


@pytest.fixture(scope="module", params=["gramine", "occlum"])
def made(request, cli, tmp_path_factory, pure_wheel):
    here = tmp_path_factory.mktemp("defaults")
    service = write_tree(here / "service", PRIVATE | PUBLIC)
    (service / "key.der").write_bytes(bytes.fromhex("302e020100300506032b657004220420") + bytes(32))
    (service / "to-git").symlink_to(".git/config")
    (service / "to-code").symlink_to("env.py")
    (here / "job.py").write_bytes(SCRIPT.encode("koi8-r"))
    result = cli(
        *("bundle", pure_wheel, "--profile", request.param, "--script", "job.py", "--debug", "-v"),
        *("--include", "service", "--include", "service/keys/named.key", "--host-env", "TOKEN"),
        *("--env", "PGPASSWORD=made-up\\given", "--env", "TZ=Asia/Kathmandu", "--env", "FAST=on"),
        env={"TOKEN": "made-up-for-host"},
        cwd=here,
    )
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(folder=here / "dist/bundle", result=result, libos=request.param)


def settings_of(folder):
    """Whether the enclave is debuggable, the names of its own variables, and of the host's."""
    for template in folder.glob("*.template"):
        manifest = tomllib.loads(template.read_text())
        variables = manifest["loader"]["env"]
        passed = [name for name, it in variables.items() if it == {"passthrough": True}]
        return manifest["sgx"]["debug"], variables.keys() - passed, passed
    settings = json.loads((folder / "Occlum.json").read_text())
    own = {each.partition("=")[0] for each in settings["env"]["default"]}
    return settings["metadata"]["debuggable"], own, settings["env"]["untrusted"]


def test_private_files_are_left_out_and_named(made):
    service = made.folder / "root/app/service"
    files = {str(each.relative_to(service)) for each in service.rglob("*") if each.is_file()}
    assert files == {*PUBLIC, "to-code"}
    assert "service/.env, service/.git, " in made.result.stderr
    assert "named.key looks private" in made.result.stderr


def test_a_value_is_only_where_the_warning_says(made):
    found = subprocess.check_output(["grep", "-rl", "made-up", "."], cwd=made.folder, text=True)
    assert found.split() in (["./Occlum.json"], ["./job.manifest.template"])
    assert "made-up-for-host" not in (made.folder / found.strip()).read_text()
    assert "made-up" not in made.result.stdout + made.result.stderr
    assert "warning: The values of PGPASSWORD are written" in made.result.stderr


def test_the_script_gets_exactly_the_enclaves_variables(made):
    _, own, from_host = settings_of(made.folder)
    output = json.loads((made.folder / "bundle.json").read_text())["test"]["output"]
    assert from_host == ["TOKEN"]
    assert output.splitlines()[0].split()[1:] == sorted([*own, "TOKEN"])


def test_debug_is_on_only_when_asked_for(cli, made, pure_wheel, tmp_path):
    assert settings_of(made.folder)[0] is True
    assert "debug: on" in made.result.stdout
    like = ("--like", made.folder / "bundle.json", "--profile", made.libos)
    result = cli("bundle", pure_wheel, *like, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert settings_of(tmp_path / "dist/bundle")[0] is False
    assert "Only imported: demo." in result.stdout


def test_a_misspelt_time_zone_is_refused(cli, pure_wheel, tmp_path):
    result = cli("bundle", pure_wheel, "--env", "TZ=Asia/Tokio", cwd=tmp_path)
    assert (result.returncode, "not a time zone" in result.stderr) == (2, True)


def test_what_is_saved_during_the_test_is_kept(pure_wheel, tmp_path):
    def save(event):
        if event.message == "Running them in the simulation":
            write_tree(tmp_path, {"bundle/mine.txt": "mine"})

    with pytest.raises(InputError, match=r"your changes in mine\.txt"):
        bundle_wheels([pure_wheel], output=tmp_path, context=Context(listener=save))
    assert os.listdir(tmp_path) == ["bundle"]  # noqa: PTH208
    assert (tmp_path / "bundle/mine.txt").read_text() == "mine"


def test_a_package_that_ends_the_import_test_does_not_pass(cli, tmp_path):
    wheel = indexes.wheel(tmp_path, "demo", text="import os; os._exit(0)")
    result = cli("bundle", wheel, cwd=tmp_path)
    assert (result.returncode, "before the test was over" in result.stderr) == (1, True)


def test_an_instruction_that_the_targets_cpu_lacks_fails(cli, pure_wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("BUILDKIT_QEMU")
    script = """
        import ctypes, mmap
        code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        code.write(bytes.fromhex("c5fdfec0 c3"))  # vpaddd %ymm0, %ymm0, %ymm0; ret
        ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()
    """
    result = cli(
        "bundle", pure_wheel, "--script", "a.py", cwd=write_tree(tmp_path, {"a.py": script})
    )
    assert (result.returncode, "x86-64-v2 lacks" in result.stderr) == (1, True), result.stderr


def test_it_gets_the_numpy_that_its_wheel_was_built_for(cli, tmp_path):
    for version in ("1.26.4", "2.2.6"):
        indexes.wheel(tmp_path, "numpy", version)
    write_tree(tmp_path, {"a.py": "import numpy; assert numpy.VERSION == '1.26.4'"})
    (tmp_path / "tree").mkdir()
    command = ("bundle", built_for_numpy_1(Tree(tmp_path / "tree")), "--script", "a.py")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "numpy"}
    result = cli(*command, "--python", "3.11", env=env, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_full_disk_is_named_in_a_few_words(pure_wheel, tmp_path):
    script = 'mount -t tmpfs -o size=64k small "$1" && "$0" -m buildkit bundle "$2" -o "$1"'
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable, tmp_path, pure_wheel]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 4, result.stderr[:1000]
    assert "The disk is full" in result.stderr
    assert len(result.stderr) < 2000
