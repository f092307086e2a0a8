"""The probe on this machine, on other C libraries, and with a stand-in for nvidia-smi."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from buildkit.binary.elf import read_elf
from buildkit.network import conda
from buildkit.probe.machine import probe_machine, probe_script
from buildkit.target.host import host_cpu_level, host_glibc
from tests.support.environments import compile_library, write_program


def with_programs(monkeypatch, folder, **programs):
    for name, shell in programs.items():
        write_program(folder / name.replace("_", "-"), shell)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_the_probe_agrees_with_what_this_machine_says_in_other_ways():
    profile = probe_machine(sys.executable)
    assert (profile.libc.kind, profile.libc.version) == ("glibc", host_glibc())
    assert (profile.arch, profile.cpu) == ("x86_64", host_cpu_level())
    assert profile.python.version == platform.python_version()
    library = subprocess.check_output(["gcc", "-print-file-name=libstdc++.so.6"], text=True)
    versions = read_elf(Path(library.strip())).versions_defined
    newest = max(int(name.rpartition(".")[2]) for name in versions if "GLIBCXX_3.4." in name)
    assert profile.runtime.glibcxx == f"3.4.{newest}"


def test_the_script_sent_on_standard_input_prints_what_the_command_prints(cli, tmp_path):
    script, printed = cli("probe", "--script").stdout, cli("probe").stdout
    for shell in (["dash"], ["bash", "--posix"], ["busybox", "sh"]):
        assert subprocess.check_output(shell, input=script, text=True) == printed
    (tmp_path / "node.toml").write_text(printed)
    library = compile_library(tmp_path / "liba.so", "int f(void) { return 1; }")
    assert cli("audit", library, "--profile", tmp_path / "node.toml").returncode == 0


def test_the_libstdcxx_that_would_load_is_the_one_that_counts(monkeypatch, tmp_path):
    (tmp_path / "old.map").write_text("GLIBCXX_3.4.9 { f; }; GLIBCXX_3.4.19 { }; CXXABI_1.3.7 { };")
    options = [f"-Wl,--version-script={tmp_path}/old.map"]
    library = compile_library(tmp_path / "gcc 4/libstdc++.so.6", "void f(void) {}", *options)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    runtime = probe_machine().runtime
    assert (runtime.glibcxx, runtime.cxxabi) == ("3.4.19", "1.3.7")


def test_an_older_libstdcxx_that_the_python_brings_along_counts(tmp_path):
    (tmp_path / "old.map").write_text("GLIBCXX_3.4.19 { f; }; CXXABI_1.3.7 { };")
    options = [f"-Wl,--version-script={tmp_path}/old.map"]
    library = compile_library(tmp_path / "my conda/libstdc++.so.6", "void f(void) {}", *options)
    # As with conda's RPATH, only this Python looks there.
    start = f'LD_LIBRARY_PATH="{library.parent}" exec "{sys.executable}" "$@"'
    runtime = probe_machine(write_program(tmp_path / "python", start)).runtime
    assert (runtime.glibcxx, runtime.cxxabi) == ("3.4.19", "1.3.7")


def test_the_probe_leaves_no_bytecode(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    assert probe_machine(sys.executable).python.version == platform.python_version()
    assert list(tmp_path.iterdir()) == []


def nvidia_smi(**answers):
    """It answers --query-gpu=FIELD --format=csv,noheader with a line for each GPU."""
    cases = "".join(f"--query-gpu={field}) printf '{text}' ;;\n" for field, text in answers.items())
    unknown = """*) echo "Field \\"${1#*=}\\" is not a valid field to query."; exit 2 ;;"""
    return f'[ "$2" = --format=csv,noheader ] || exit 2\ncase $1 in\n{cases}{unknown}\nesac'


@pytest.mark.parametrize(
    ("program", "compute", "driver", "warning"),
    [
        (
            nvidia_smi(driver_version=r"570.148.08\n" * 3, compute_cap=r"12.0\n8.6\n8.6\n"),
            ("8.6", "12.0"),
            "570.148.08",
            None,
        ),
        (
            nvidia_smi(driver_version=r"418.67\n", name=r"Tesla V100-SXM2-16GB\nTesla K80\n"),
            ("3.7", "7.0"),
            "418.67",
            None,
        ),
        (
            nvidia_smi(driver_version=r"470.57.02\n", compute_cap=r"[N/A]\n", name=r"GRID X1\n"),
            (),
            "470.57.02",
            "no compute capability for GRID X1",
        ),
        (
            "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18",
            (),
            None,
            "no GPU",
        ),
        ("echo 'No devices were found'; exit 6", (), None, "no GPU"),
    ],
    ids=["mixed GPUs", "old driver", "unknown GPU", "broken driver", "no devices"],
)
def test_gpus(monkeypatch, tmp_path, context, events, program, compute, driver, warning):
    with_programs(monkeypatch, tmp_path, nvidia_smi=program)
    gpu = probe_machine(context=context).gpu
    assert (gpu.compute, gpu.driver) == (compute, driver)
    assert [warning in event.message for event in events] == ([True] if warning else [])


def test_a_hosts_name_cannot_add_keys_and_noise_is_ignored(monkeypatch, tmp_path):
    uname = f"[ $1 = -n ] && printf 'a\"\\nnative = true' || {shutil.which('uname')} $1"
    with_programs(monkeypatch, tmp_path, uname=uname)
    monkeypatch.setenv("LD_PRELOAD", "/absent.so")
    profile = probe_machine()
    assert (profile.description, profile.native) == ("Probed on anativetrue", False)


def test_an_unsupported_processor_is_named(cli, monkeypatch, tmp_path):
    with_programs(monkeypatch, tmp_path, uname="[ $1 = -m ] && echo ppc64le || echo Linux")
    result = cli("probe")
    assert (result.returncode, result.stdout) == (3, "")
    assert "ppc64le is not supported" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--python", "/bin/true"], "/bin/true is not a working Python 3"),
        (["--script", "a.toml"], "FILE and --script do not go together"),
        (["absent.toml"], "no profile file absent.toml"),
    ],
)
def test_bad_usage(cli, arguments, complaint):
    result = cli("probe", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


@pytest.mark.toolchain
def test_the_script_on_musl_with_only_busybox(context):
    loader = "/lib/ld-musl-x86_64.so.1"
    command = [conda.program(context, "bwrap", "bubblewrap"), "--unshare-all", "--clearenv"]
    command += ["--ro-bind", shutil.which("busybox"), "/bin/sh", "--ro-bind", loader, loader]
    command += ["--proc", "/proc", "--dev", "/dev", "/bin/sh"]
    profile = tomllib.loads(subprocess.check_output(command, input=probe_script(), text=True))
    banner = subprocess.run([loader], capture_output=True, text=True).stderr
    assert profile["libc"] == {"kind": "musl", "version": re.search(r"1\.\d+\.\d+", banner)[0]}
    assert profile["runtime"] == {"baseline": "libc"}
    assert "python" not in profile


def test_json_holds_the_whole_profile(cli):
    report = json.loads(cli("probe", "--format", "json").stdout)
    assert (report["schema"], report["profile"]["libc"]["version"]) == (1, host_glibc())
