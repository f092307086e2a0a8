"""`bundle --as`: archives are unpacked and started, and images are loaded and run by buildah."""

import hashlib
import json
import os
import subprocess
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from buildkit import Context
from buildkit.target.load import load_profile
from tests.support import indexes
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

SCRIPT = """
import demo, getpass, os, sqlite3, ssl, sys, tempfile
tempfile.TemporaryFile()
print("hello", os.getuid(), os.environ.get("FROM_BASE"), *sys.argv[1:])
"""
HANDLER = """
import demo, os
def lambda_handler(event, context):
    assert demo.__file__.startswith("/var/task/") and not os.path.exists("/dev/shm")
    assert context.get_remaining_time_in_millis() > 0
    return eval(event.get("code", "0"))
"""


@pytest.fixture
def bundle(cli, pure_wheel, tmp_path):
    def run(*arguments, code=0, env=None):
        result = cli("bundle", pure_wheel, *arguments, cwd=tmp_path, env=env)
        assert result.returncode == code, result.stdout + result.stderr
        return " ".join((result.stdout + result.stderr).split())

    return run


@pytest.fixture
def buildah(tmp_path):
    def run(*arguments):
        storage = ["--storage-driver=vfs", f"--root={tmp_path}/images", f"--runroot={tmp_path}/run"]
        command = ["buildah", *storage, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


def read_image(file):
    """Return what an image states, after checking that each blob has the digest of its name."""
    with tarfile.open(file) as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive if each.isreg()}
    blobs = {f"sha256:{name[13:]}": it for name, it in files.items() if name.startswith("blobs/")}
    assert all(name[7:] == hashlib.sha256(blob).hexdigest() for name, blob in blobs.items())
    [entry] = json.loads(files["index.json"])["manifests"]
    manifest = json.loads(blobs[entry["digest"]])
    return SimpleNamespace(
        digest=entry["digest"],
        config=json.loads(blobs[manifest["config"]["digest"]]),
        layers=[blobs[each["digest"]] for each in manifest["layers"]],
    )


def test_an_archive_is_reproducible_and_runs_where_it_is_unpacked(bundle, tmp_path):
    write_tree(tmp_path, {"serve.py": SCRIPT})
    arguments = ("--script=serve.py", "--as=tar", "--profile=manylinux_2_28", "--no-test")
    bundle(*arguments)
    os.utime(tmp_path / "serve.py", (1e9, 1e9))
    bundle(*arguments, "-o", "other")
    archive = tmp_path / "dist/serve.tar.gz"
    assert archive.read_bytes() == (tmp_path / "other/serve.tar.gz").read_bytes()

    (place := tmp_path / "a b").mkdir()
    subprocess.run(["tar", "xf", archive, "-C", place], check=True)
    assert subprocess.check_output([place / "serve/run", "you"], text=True).endswith(" you\n")


@pytest.mark.parametrize("name", ["serve.tar.gz", "serve.oci.tar", "serve.zip"])
def test_a_users_file_is_never_replaced(bundle, tmp_path, name):
    write_tree(tmp_path, {"serve.py": HANDLER, f"dist/{name}": "mine"})
    kind = {"gz": "tar", "tar": "oci", "zip": "lambda"}[name.rpartition(".")[2]]
    assert "did not write it" in bundle("--script=serve.py", f"--as={kind}", code=2)
    assert (tmp_path / "dist" / name).read_text() == "mine"


def test_an_edit_changes_only_the_last_layer_and_the_image_serves_as_a_base(
    bundle, buildah, tmp_path
):
    write_tree(tmp_path, {"serve.py": SCRIPT, "model.bin": "x" * (2 << 20)})
    arguments = ("--script=serve.py", "--include=model.bin", "--as=oci", "--no-test")
    said = bundle(*arguments)
    first = read_image(tmp_path / "dist/serve.oci.tar")
    assert first.digest in said
    assert first.digest in bundle(*arguments, "-o", "other")
    pruned_by_default = Context().home.glob("installed/layer-*/tree/digests")
    digest = hashlib.sha256(first.layers[1]).hexdigest()
    assert any(digest in each.read_text() for each in pruned_by_default)

    write_tree(tmp_path, {"serve.py": SCRIPT.replace("hello", "edited")})
    bundle(*arguments)
    edited = read_image(tmp_path / "dist/serve.oci.tar")
    changed = [old != new for old, new in zip(first.layers, edited.layers, strict=True)]
    assert changed == [False, False, False, False, True]
    container = buildah("from", "oci-archive:dist/serve.oci.tar")
    start = edited.config["config"]["Entrypoint"]
    assert buildah("run", "--isolation=chroot", container, *start) == "edited 65532 None"

    (tmp_path / "libc.tar.gz").write_bytes(first.layers[0])
    base = buildah("from", "scratch")
    buildah("add", base, "libc.tar.gz", "/")
    settings = ("--env=FROM_BASE=yes", "--env=PYTHONHOME=/gone", "--user=7", "--cmd=unwanted")
    buildah("config", *settings, "--env=PATH=/tools", base)
    buildah("commit", base, "docker-archive:base.tar")
    assert "has glibc 2.28 on x86_64" in bundle(
        *arguments, "--base=base.tar", "--profile=manylinux_2_28-aarch64", code=2
    )
    assert "not an image" in bundle(*arguments, "--base=libc.tar.gz", code=2)
    bundle(*arguments, "--base=base.tar")
    settings = read_image(tmp_path / "dist/serve.oci.tar").config["config"]
    assert "Cmd" not in settings
    assert "PATH=/python/bin:/tools" in settings["Env"]
    container = buildah("from", "docker-archive:dist/serve.oci.tar")  # as `docker load` reads it
    assert buildah("run", "--isolation=chroot", container, *start) == "edited 7 yes"


def test_a_function_has_no_python_and_its_handler_is_called(bundle, tmp_path):
    write_tree(tmp_path, {"app.py": HANDLER, "event.json": '\ufeff{"code": "6 * 7000"}'})
    arguments = ("--script=app.py", "--as=lambda", "--python=3.11", "--event=event.json")
    assert "--runtime python3.11 --handler app.lambda_handler" in bundle(*arguments)
    assert (
        "42000" in json.loads((tmp_path / "dist/bundle/bundle.json").read_text())["test"]["output"]
    )
    before = (tmp_path / "dist/app.zip").read_bytes()
    with zipfile.ZipFile(tmp_path / "dist/app.zip") as archive:
        tops = {name.partition("/")[0].removesuffix(".py") for name in archive.namelist()}
    assert tops - {"__pycache__"} == {".about", "app", "demo", "demo-1.0.dist-info"}

    for code, message in {"'x' * (6 << 20)": "Lambda allows", "{1}": "not JSON"}.items():
        write_tree(tmp_path, {"event.json": json.dumps({"code": code})})
        assert message in bundle(*arguments, code=1)
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(250 << 20)
    assert "weights (250.0 MB)" in bundle(*arguments, "--include=weights", code=1)
    assert (tmp_path / "dist/app.zip").read_bytes() == before


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--handler=nodot", "MODULE.FUNCTION"),
        ("--event=app.py", "is not JSON"),
        ("--python=3.14t", "no runtime"),
        ("--profile=manylinux_2_28 --python=3.11", "on glibc 2.26"),
    ],
)
def test_what_lambda_cannot_run_is_refused(bundle, tmp_path, option, message):
    write_tree(tmp_path, {"app.py": HANDLER})
    assert message in bundle("--script=app.py", "--as=lambda", *option.split(), code=2)


def test_lambdas_glibc_follows_its_python(tmp_path):
    pythons = (None, "3.11", "3.12", "3.14.1")
    versions = [load_profile("lambda-aarch64", python=each).libc.version for each in pythons]
    assert versions == ["2.26", "2.26", "2.34", "2.34"]
    (tmp_path / "own.toml").write_text('extends = "lambda"\nlibc.version = "2.17"')
    assert load_profile(tmp_path / "own.toml", python="3.13").libc.version == "2.17"


def test_a_function_cannot_bring_its_own_cxx_runtime(bundle, tmp_path):
    write_tree(tmp_path, {"app.py": HANDLER})
    runtime = indexes.wheel(tmp_path, "buildkit_cxx_runtime")
    arguments = (runtime, "--script=app.py", "--as=lambda", "--python=3.11", "--no-test")
    assert "--no-backport" in bundle(*arguments, code=1)


def test_a_handlers_output_does_not_show_its_variables(bundle, tmp_path):
    event = json.dumps({"code": "os.environ['TOKEN']"})
    write_tree(tmp_path, {"app.py": HANDLER, "event.json": event})
    arguments = ("--script=app.py", "--as=lambda", "--python=3.11", "--event=event.json")
    bundle(*arguments, "--env=TOKEN=open-sesame")
    assert "open-sesame" not in (tmp_path / "dist/bundle/bundle.json").read_text()
    write_tree(tmp_path, {"event.json": json.dumps({"code": "int(os.environ['TOKEN'])"})})
    failure = bundle(*arguments, "--env=TOKEN=open-sesame", code=1)
    assert ("ValueError" in failure, "open-sesame" in failure) == (True, False)


def test_a_handler_that_hides_a_binary_incompatibility_fails(bundle, tmp_path):
    write_tree(tmp_path, {"serve.py": "def handler(*_): print('_ARRAY_API not found')"})
    assert "not binary compatible" in bundle("--script=serve.py", "--as=lambda", code=1)
