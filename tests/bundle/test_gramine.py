"""Bundles for Gramine. Scripts stand in for its programs."""

import hashlib
import json
import subprocess
import tomllib
from types import SimpleNamespace

import jinja2
import pytest

from buildkit import InputError, bundle_wheels
from buildkit.binary.elf import read_elf
from tests.support import indexes
from tests.support.projects import write_tree

GRAMINES_DEFAULTS = """
loader.entrypoint = { uri = "file:/usr/lib/gramine/libsysdb.so" }
sgx.isvsvn = 0
sgx.remote_attestation = "none"
sgx.edmm_enable = false
sgx.cpu_features = { avx = "unspecified", mpx = "disabled" }
"""
pytestmark = pytest.mark.toolchain

ODD = '{{ 7 * 7 }} {% raw %} {# "é😀\\\n$x;y(1)'
SCRIPT = """
    import json, mmap, os, socket, ssl, sys, tempfile, time

    def never_called():
        import multiprocessing  # not getrusage

    untouched = mmap.mmap(-1, 200 << 20)
    with open("model.bin", "wb") as model:
        model.truncate(60 << 20)
    (nameless := tempfile.TemporaryFile()).truncate(40 << 20)
    child = os.fork()
    until = time.monotonic() + 3
    while time.monotonic() < until:
        time.sleep(0.01)
    if not child:
        os._exit(0)
    os.wait()
    print(json.dumps({
        "arguments": sys.argv[1:],
        "variables": dict(os.environ),
        "folder": os.getcwd(),
        "localhost": socket.gethostbyname("localhost"),
        "authorities": ssl.create_default_context().cert_store_stats()["x509_ca"],
    }).encode().hex())  # or the value of --env would be masked
"""


@pytest.fixture(scope="module")
def made(cli, tmp_path_factory, gramine_stand_in):
    here = write_tree(
        tmp_path_factory.mktemp("gramine"), {"-my job.py": SCRIPT, f"data/{ODD}": "x"}
    )
    needs_catboost = indexes.wheel(here, "demo", "1.0", "catboost")
    result = cli(
        *("bundle", needs_catboost, indexes.wheel(here, "catboost"), "--profile", "gramine"),
        *("--script", "./-my job.py", "--include", "data", "--arg", ODD, "--env", f"ODD={ODD}"),
        "--run",
        env=gramine_stand_in('echo "started $1 in ${PWD##*/}"; [ -f "$1.manifest" ] && exit 7'),
        cwd=here,
    )
    assert result.returncode == 7, result.stderr
    folder = here / "dist/bundle"
    record = json.loads((folder / "bundle.json").read_text())
    template = jinja2.Template((folder / "_my_job.manifest.template").read_text("ascii"))
    return SimpleNamespace(
        folder=folder,
        result=result,
        record=record,
        seen=json.loads(bytes.fromhex(record["test"]["output"])),
        manifest=tomllib.loads(template.render()),
    )


def test_every_file_is_trusted_by_its_hash(made):
    files = (path for path in (made.folder / "root").rglob("*") if path.is_file())
    assert {each["uri"]: each["sha256"] for each in made.manifest["sgx"]["trusted_files"]} == {
        f"file:{path.relative_to(made.folder)}": hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    }
    for name in ("lib64/ld-linux-x86-64.so.2", "lib64/libc.so.6", f"app/data/{ODD}"):
        assert (made.folder / "root" / name).is_file()
    assert not list(made.folder.rglob("_buildkit*"))


def test_its_libc_runs_on_the_profiles_cpu_and_the_folder_passes_the_audit(cli, made):
    assert (read_elf(made.folder / "root/lib64/libc.so.6").isa_level or 1) <= 2
    result = cli("audit", made.folder, "--profile", "gramine")
    assert result.returncode == 0, result.stdout


def test_a_wheel_for_a_newer_glibc_than_the_images_is_refused(cli, tmp_path):
    wheel = indexes.wheel(tmp_path, "demo", tag="py3-none-manylinux_2_36_x86_64")
    result = cli("bundle", wheel, "--profile", "gramine", cwd=tmp_path)
    assert result.returncode != 0
    assert "2.34" in result.stderr


def test_nothing_is_insecure(made):
    settings = made.manifest | {"sgx": made.manifest["sgx"] | {"trusted_files": []}}
    assert [word for word in ("insecure", "allow", "untrusted") if word in str(settings)] == []
    assert settings["sgx"]["debug"] is False


def test_users_text_stays_text(made):
    loader = made.manifest["loader"]
    assert loader["argv"] == [made.manifest["libos"]["entrypoint"], "/app/main.py", ODD]
    assert loader["env"]["ODD"] == ODD
    assert made.seen["arguments"] == [ODD]


def test_the_script_is_tested_in_what_the_manifest_gives_it(made):
    variables = made.manifest["loader"]["env"]
    assert variables.items() <= made.seen["variables"].items()
    assert made.seen["variables"].keys() - variables.keys() <= {"LC_CTYPE"}  # Python sets it
    assert made.seen["folder"] == made.manifest["fs"]["start_dir"]
    assert (made.seen["localhost"], made.seen["authorities"] > 50) == ("127.0.0.1", True)


def test_a_dependency_brings_its_recipes_settings(made):
    assert made.manifest["loader"]["env"]["MIMALLOC_ARENA_RESERVE"] == "64MiB"


def test_files_in_tmp_take_memory_and_a_child_has_its_own(made):
    peak = made.record["peak"]
    assert (300 < peak["mapped_mb"] < 380, peak["threads"]) == (True, 1)
    assert peak["parts"]["files in /tmp"] == 100
    assert made.manifest["sgx"]["enclave_size"] == "1024M"
    assert made.manifest["sgx"]["max_threads"] == 11


def test_it_warns_of_what_the_test_did_not_reach(made):
    assert "warning: /app/main.py:4: multiprocessing: locks" in made.result.stderr
    assert [each.split(": ")[1] for each in made.record["cautions"]] == [
        "multiprocessing",
        "os.fork",
    ]


def test_the_summary_is_quiet_and_ends_with_the_next_command(made):
    *summary, started = made.result.stdout.splitlines()
    assert started == "started _my_job in bundle"
    assert len(summary) <= 9
    assert f"-v lists the warnings, {len(made.record['findings'])} about Python" in summary[1]
    assert summary[-1].endswith("_my_job.manifest && gramine-direct _my_job")


def test_a_bundle_that_has_run_is_replaced_and_v_lists_the_warnings(cli, made, pure_wheel):
    options = ("--profile", "gramine", "-v", "--env", "MALLOC_ARENA_MAX=2", "-o", "again")
    here = made.folder.parents[1]
    (here / "again").mkdir()
    subprocess.run(["cp", "-al", made.folder, here / "again"], check=True)
    result = cli("bundle", pure_wheel, *options, cwd=here)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("warning: python/") == len(made.record["findings"])
    (template,) = (here / "again/bundle").glob("*.manifest*")
    variables = tomllib.loads(template.read_text())["loader"]["env"]
    assert (template.name, variables["MALLOC_ARENA_MAX"]) == ("demo.manifest.template", "2")
    assert "MIMALLOC_ARENA_RESERVE" not in variables


@pytest.mark.parametrize(
    ("name", "old", "new", "is_edit"),
    [
        ("bundle.json", '"headroom": 2', '"headroom": 3', True),
        ("bundle.json", "\n", "\r\n", False),
        ("_my_job.manifest", "sgx.max_threads = 11", "sgx.max_threads = 32", True),
        ("_my_job.manifest", "sgx.debug", 'sgx.remote_attestation = "dcap"\nsgx.debug', True),
        ("_my_job.manifest", "sgx.debug", 'loader.env.EMPTY = ""\nsgx.debug', True),
        ("_my_job.manifest", "sgx.debug", f"{GRAMINES_DEFAULTS}sgx.debug", False),
    ],
)
def test_an_edit_of_the_record_or_the_manifest_is_kept(made, tmp_path, name, old, new, is_edit):
    subprocess.run(["cp", "-al", made.folder, tmp_path], check=True)
    text = (file := tmp_path / "bundle" / name).read_text()
    assert old in text
    file.unlink()  # a hard link
    file.write_text(text.replace(old, new))
    expected = f"(?s)your changes in {name}.*--overlay" if is_edit else "A bundle needs a wheel"
    with pytest.raises(InputError, match=expected):
        bundle_wheels([], "gramine", output=tmp_path)
