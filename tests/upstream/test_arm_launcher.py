"""A bundle's launcher on aarch64, with a real shell for that processor under qemu."""

import subprocess

import pytest

from buildkit import bundle_wheels, load_profile
from buildkit.sandbox.sandbox import open_empty_sandbox
from tests.support import indexes

pytestmark = pytest.mark.upstream

APT_CONFIG = """
Dir::State::Lists "{0}/lists"; Dir::Cache "{0}"; Acquire::Languages "none"; #clear APT::Update;
APT::Architecture "arm64"; APT::Architectures {{ "arm64"; }};
"""
APP = """
import platform, subprocess, sys
print(platform.machine(), sys.argv[1:], subprocess.check_output(["demo"]))
"""


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Debian's static BusyBox, which runs beside any libc."""
    folder = tmp_path_factory.mktemp("apt")
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "apt.conf").write_text(APT_CONFIG.format(folder))
    for words in (["update"], ["download", "busybox-static:arm64"]):
        subprocess.run(["apt-get", "-c", "apt.conf", *words], cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "-x", *folder.glob("*.deb"), folder / "files"], check=True)
    return next(each for each in folder.glob("files/**/bin/busybox") if not each.is_symlink())


@pytest.mark.parametrize("profile", ["manylinux_2_28-aarch64", "musllinux_1_2-aarch64"])
def test_the_launcher_and_a_console_script_run(context, shell, tmp_path, profile):
    (script := tmp_path / "app.py").write_text(APP)
    wheel = indexes.wheel(tmp_path, "demo", script=True)
    made = bundle_wheels([wheel], profile, script=script, output=tmp_path / "out", test=False)
    with open_empty_sandbox(context, load_profile(profile)) as sandbox:
        sandbox = sandbox.with_mount(made.folder, "/moved here").with_mount(shell, "/bin/sh")
        finished = sandbox.run(["/bin/sh", "/moved here/run", "a b"], tmp_path, timeout=300)
    assert finished.output == "aarch64 ['a b'] b'1.0\\n'\n"
