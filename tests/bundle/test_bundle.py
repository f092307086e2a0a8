"""Bundles of a tiny wheel. Scripts stand in for Occlum's own tools."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from buildkit.binary.elf import read_elf
from tests.support import wheels
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

SCRIPT = """
    import ctypes, mmap, os, pathlib, threading, time
    import p

    assert ctypes.CDLL(p.__path__[0] + "/libp.so").answer() == 42
    assert pathlib.Path("/app/data/model.txt").read_text() == "weights"
    print("threads", os.environ["OMP_NUM_THREADS"], os.environ["OPENBLAS_NUM_THREADS"])
    print("root", sorted(os.listdir("/")), "statm", os.path.exists("/proc/self/statm"))
    untouched = mmap.mmap(-1, 600 << 20)
    threading.stack_size(1 << 18)
    done = threading.Event()
    for _ in range(20):
        threading.Thread(target=done.wait).start()
    # By CPU time, so that the sampler outside gets its turns however busy the machine is.
    enough = time.process_time() + 0.3
    while time.process_time() < enough:
        pass
    done.set()
"""


def make_wheel(folder, *link):
    source = "#include <aio.h>\nint answer() { return 42; }\nvoid* real_time = aio_read;"
    write_tree(folder, {"tree/p/__init__.py": "", "p.c": source})
    subprocess.run(
        f". ./env.sh && $CC $CFLAGS -shared p.c -o tree/p/libp.so -lrt {' '.join(link)}",
        shell=True,
        cwd=folder,
        check=True,
    )
    return wheels.wheel(SimpleNamespace(root=folder / "tree"), "manylinux_2_17_x86_64")


@pytest.fixture(scope="module")
def folder(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    assert cli("render", "--profile", "manylinux_2_17", "-o", folder).returncode == 0
    return write_tree(folder, {"app.py": SCRIPT, "data/model.txt": "weights", "data/1e3": ""})


@pytest.fixture(scope="module")
def arguments(folder):
    files = ("--script", folder / "app.py", "--include", folder / "data")
    return ("bundle", make_wheel(folder), *files, "--threads", "3")


@pytest.fixture(scope="module")
def bundle(cli, folder, arguments):
    result = cli(*arguments, "--format", "json", cwd=folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_it_runs_from_the_staged_tree_alone(bundle):
    output = bundle["test"]["output"]
    assert "threads 3 3" in output
    assert (
        "'app', 'dev', 'etc', 'host', 'lib64', 'opt', 'proc', 'python', 'tmp', 'usr'] statm False"
        in output
    )
    assert "simulation" in bundle["test"]["summary"]
    python = Path(bundle["folder"], "root" + bundle["command"][0])
    header = python.read_bytes()[:40]
    assert (header[16], header[32]) == (3, 64)  # ET_DYN, with its program headers in place
    assert read_elf(python).interpreter == "/lib64/ld-linux-x86-64.so.2"


def test_the_limits_follow_the_measured_peak(bundle):
    configuration = json.loads(Path(bundle["folder"], "Occlum.json").read_text())
    assert 600 < bundle["peak"]["mapped_mb"] < 720
    assert bundle["peak"]["threads"] == 21
    limits = configuration["resource_limits"]
    assert (limits["user_space_size"], limits["max_num_of_threads"]) == ("1536MB", 64)
    assert bundle["command"][0].startswith(configuration["entry_points"][0])
    assert "OMP_NUM_THREADS=3" in configuration["env"]["default"]
    assert configuration["metadata"]["debuggable"] is False
    # What Occlum's gen_internal_conf cannot do without.
    assert set(configuration) == {
        *("resource_limits", "process", "entry_points", "env", "metadata", "feature", "mount")
    }
    sizes = [*configuration["process"].values(), *(v for k, v in limits.items() if "size" in k)]
    assert all(re.fullmatch(r"\d+MB", size) for size in sizes)


def test_it_says_what_took_the_memory(bundle):
    parts = bundle["peak"]["parts"]
    assert next(iter(parts)) == "reserved but untouched"
    assert 600 <= parts["reserved but untouched"] < 630
    assert 3 <= parts["thread stacks"] <= 6
    assert abs(sum(parts.values()) - bundle["peak"]["mapped_mb"]) < 30


def test_the_bom_names_every_file_with_its_hash_and_what_dlopen_needs(bundle):
    folder = Path(bundle["folder"])
    listed, from_occlum = set(), set()
    for target in yaml.safe_load((folder / "bom.yaml").read_text())["targets"]:
        listed |= {
            f"{target['target']}/{each['linkname']}" for each in target.get("createlinks", ())
        }
        for source in target.get("copy", ()):
            for file in source["files"]:
                assert file["autodep"] is False
                if source["from"] == "/opt/occlum/glibc/lib":
                    from_occlum.add(file["name"])
                    continue
                content = (folder / source["from"].removeprefix("../") / file["name"]).read_bytes()
                assert file["hash"] == hashlib.sha256(content).hexdigest().upper()
                listed.add(f"{target['target']}/{file['name']}")
    staged = (path for path in (folder / "root").rglob("*") if not path.is_dir())
    assert listed == {f"/{path.relative_to(folder / 'root')}" for path in staged}
    assert {"ld-linux-x86-64.so.2", "libc.so.6", "librt.so.1", "libnss_files.so.2"} <= from_occlum
    assert "/python/lib/libgcc_s.so.1" in listed
    assert 'name: "1e3"' in (folder / "bom.yaml").read_text()  # or copy_bom would read a number


def test_another_home_gives_the_same_image_and_occlum_is_given_it(
    cli, arguments, bundle, tmp_path, other_home
):
    tools = {
        "occlum": 'echo "occlum $* in ${PWD##*/}" >> $CALLS\n'
        "case $1 in new) mkdir -p $2/image/lib;; run) exit 7;; esac",
        "copy_bom": '[ -f "$2" ] && [ ! -e "$4" ] && echo "copy_bom" >> $CALLS',
    }
    for name, text in tools.items():
        (write_tree(tmp_path / "bin", {name: f"#!/bin/sh\n{text}\n"}) / name).chmod(0o755)
    env = other_home | {"CALLS": tmp_path / "calls"}
    env["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    like = ("--like", Path(bundle["folder"], "bundle.json"))
    result = cli(*arguments, *like, "--run", env=env, cwd=tmp_path)
    assert result.returncode == 7, result.stderr
    assert (tmp_path / "calls").read_text().splitlines() == [
        "occlum new instance in bundle",
        "copy_bom",
        "occlum build in instance",
        f"occlum run {' '.join(bundle['command'])} in instance",
    ]
    for name in ("bom.yaml", "Occlum.json"):
        ours = (tmp_path / "dist/bundle" / name).read_text().splitlines()
        assert set(ours) ^ set(Path(bundle["folder"], name).read_text().splitlines()) == set()

    again = cli(*arguments, env=env, cwd=tmp_path)
    assert again.returncode == 2
    assert "your changes in instance" in again.stderr


def test_a_failing_script_leaves_the_earlier_bundle(cli, folder, arguments, bundle):
    write_tree(folder, {"statm.py": "open('/proc/self/statm')"})
    result = cli(*arguments[:2], "--script", "statm.py", cwd=folder)
    assert result.returncode == 1
    assert "/proc/self/statm" in result.stderr
    assert [path.name for path in (folder / "dist").iterdir()] == ["bundle"]
    assert "mmap" in (folder / "dist/bundle/root/app/main.py").read_text()


def test_edits_are_not_overwritten_and_pins_are_kept(cli, folder, arguments, bundle, tmp_path):
    like = ("--like", Path(bundle["folder"], "bundle.json"))
    drifted = cli(*arguments, *like, "--with", "six", cwd=tmp_path)
    assert (drifted.returncode, "'test: six'" in drifted.stderr) == (2, True)
    assert "the same command with --upgrade-package" in drifted.stderr
    upgraded = cli(
        *arguments, *like, "--with", "six", "-P", "six", "--format", "json", cwd=tmp_path
    )
    inputs = json.loads(upgraded.stdout)["inputs"]
    assert [each["name"] for each in inputs if each not in bundle["inputs"]] == ["six"]
    settings = Path(bundle["folder"], "Occlum.json")
    written = settings.read_text()
    settings.write_text(written.replace('"debuggable": false', '"debuggable": true'))
    edited = cli(*arguments, cwd=folder)
    settings.write_text(written)
    assert (edited.returncode, "your changes in Occlum.json" in edited.stderr) == (2, True)


def test_a_library_that_would_not_load_is_refused(cli, folder, tmp_path):
    (tmp_path / "env.sh").write_text((folder / "env.sh").read_text())
    subprocess.run(["gcc", "-shared", "-xc", os.devnull, "-o", tmp_path / "libgone.so"], check=True)
    result = cli("bundle", make_wheel(tmp_path, "-Wl,--no-as-needed -L. -lgone"), cwd=tmp_path)
    assert result.returncode == 1
    assert "libp.so: needs libgone.so" in result.stderr


@pytest.mark.parametrize(
    ("options", "code", "expected"),
    [
        (("--profile", "manylinux_2_17"), 2, "only for enclaves"),
        (("--include", "absent"), 2, "absent does not exist"),
        (("--include", "."), 2, "holds the output folder"),
        (("--headroom", "0.5"), 2, "headroom from 1"),
        (("--run",), 3, "needs occlum and copy_bom"),
        (("--run", "--profile", "gramine"), 3, "needs gramine-manifest and gramine-direct"),
        (("--memory", "1000", "--profile", "gramine"), 2, "--memory 512 or --memory 1024"),
        (("--timeout", "0"), 2, "Correct --timeout"),
        (("--env", "A B=1"), 2, "not the name of a variable"),
        (("--host-env", "TOKEN=made-up"), 2, "'TOKEN=****' is not the name"),
        (("--host-env", "LD_PRELOAD"), 2, "could choose the code"),
        (("--host-env", "A", "--env", "A=1"), 2, "both --env and --host-env"),
        (("--test-command", "python a.py && python b.py"), 2, "no shell"),
    ],
)
def test_bad_input(cli, arguments, tmp_path, options, code, expected):
    result = cli(*arguments, *options, cwd=tmp_path, env={"PATH": tmp_path})
    assert (result.returncode, expected in result.stderr) == (code, True), result.stderr
