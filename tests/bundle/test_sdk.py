"""Beside an installed SDK. A copy of buildkit looks for it in the test's own folder."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.builds import build
from tests.support.projects import C_PROJECT, write_tree
from tests.support.releases import copy_buildkit
from tests.support.sdk import claim_version, write_occlum_sdk

pytestmark = pytest.mark.toolchain

PROJECT = C_PROJECT | {
    "tiny.c": """
        #include <link.h>
        #include <sys/auxv.h>
        int answer(void) { return __GLIBC_MINOR__; }
    """,
    "app.py": "import tiny; print(tiny.answer(), open('/proc/self/maps').read())",
}
OCCLUM = ("project", "--profile", "occlum")


@pytest.fixture(scope="module")
def machine(cli, tmp_path_factory):
    """A lock and a bundle are made first, and then the SDK is installed."""
    folder = tmp_path_factory.mktemp("sdk")
    here, sdk = {"env": copy_buildkit(folder / "copy"), "cwd": folder}, folder / "glibc"
    profile = folder / "copy/profiles/occlum.toml"
    profile.write_text(profile.read_text().replace("/opt/occlum/glibc", str(sdk)))
    write_tree(folder / "project", PROJECT)
    assert cli("lock", *OCCLUM, **here).returncode == 0
    before = build(cli, *OCCLUM, "--locked", "--no-test", "-o", "before", **here)
    assert cli("bundle", before["path"], "-o", "before", **here).returncode == 0
    return SimpleNamespace(here=here, sdk=write_occlum_sdk(sdk), before=before)


def test_the_stand_in_has_the_traps(machine):
    started = subprocess.run(
        ["/bin/true"], env={"LD_LIBRARY_PATH": machine.sdk / "lib"}, capture_output=True, text=True
    )
    assert "version `OCCLUM' not found" in started.stderr
    command = ["gcc", "-E", machine.sdk / "include/elf.h"]
    assert "occlum_entry.h" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_wheel_is_built_tested_and_bundled_on_it(cli, machine):
    wheel = build(cli, *OCCLUM, **machine.here)
    assert (wheel["plan"]["sysroot"], wheel["test"]["glibc"]) == (
        f"glibc 2.31 from {machine.sdk}",
        "2.31",
    )
    options = ("--script", "project/app.py", "--like", "before/bundle/bundle.json")
    result = cli("bundle", wheel["path"], *options, "--format", "json", **machine.here)
    assert result.returncode == 0, result.stderr
    bundle = json.loads(result.stdout)
    assert bundle["test"]["output"].startswith("31 ")
    assert f"{machine.sdk}/lib/libc.so.6" in bundle["test"]["output"]
    assert str(machine.sdk / "lib") in Path(bundle["folder"], "bom.yaml").read_text()


def test_a_lock_from_before_it_gives_the_same_wheel(cli, machine):
    wheel = build(cli, *OCCLUM, "--locked", "-o", "locked", **machine.here)
    assert wheel["sha256"] == machine.before["sha256"]
    assert wheel["test"]["glibc"] == "2.31"
    assert "warning" not in wheel["stderr"]


@pytest.mark.parametrize(
    ("minor", "fix"), [(35, "--profile occlum-2.35"), (27, 'version = "2.27"')]
)
def test_another_version_is_not_bundled(cli, machine, minor, fix):
    claim_version(machine.sdk, minor)
    result = cli("bundle", machine.before["path"], "-o", "other", **machine.here)
    claim_version(machine.sdk, 31)
    assert result.returncode == 2
    assert f"would get glibc 2.{minor}" in result.stderr
    assert fix in result.stderr
