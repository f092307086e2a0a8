"""Where the kernel refuses namespaces, as it does inside `docker build`."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from buildkit.network import conda
from buildkit.sandbox.isolation import find_bubblewrap, namespace_fixes
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot
from tests.support.confinement import confined_cli
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain


def test_it_runs_on_the_targets_glibc_and_says_that_it_is_weaker(make_wheel):
    child = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    module = f"import subprocess; subprocess.run(['python', '-c', {child!r}], check=True)"
    wheel = make_wheel({"demo.py": module})
    result = confined_cli("test", wheel, "--profile", "manylinux_2_17", "--format", "json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"], report["isolation"]) == (0, True, "weak")
    assert "glibc 2.17" in report["output"]
    assert report["summary"].startswith("Sandbox and CPU not proved.")
    assert (report["sandbox_proved"], report["cpu_proved"]) == (False, False)
    assert "does not prove" in report["summary"]
    assert "warning: No sandbox is possible here" in result.stderr


@pytest.mark.parametrize("profile", ["manylinux_2_28", "host"])
def test_a_library_that_only_the_host_has_is_not_found(make_wheel, needs_libgomp, profile):
    subprocess.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libgomp.so.1')"], check=True)
    wheel = make_wheel({"demo/libparallel.so": needs_libgomp.read_bytes()})
    result = confined_cli("test", wheel, "--profile", profile)
    assert result.returncode == 1
    assert "libgomp.so.1: cannot open" in result.stdout
    assert "weaker" in result.stdout


def test_system_calls_are_still_limited(make_wheel):
    wheel = make_wheel({"demo.py": "import resource; resource.getrusage(0)"})
    result = confined_cli("test", wheel, "--profile", "occlum")
    assert result.returncode == 1
    assert "Function not implemented" in result.stdout
    assert "weaker" in result.stdout


def test_a_native_program_runs_on_the_targets_glibc(context, gcc, tmp_path):
    libc = get_sysroot(context, SysrootChoice("2.17", None)).libdir / "libc.so.6"
    source = """
        char *gnu_get_libc_version(void); int puts(const char *); void exit(int);
        void _start(void) { puts(gnu_get_libc_version()); exit(7); }
    """
    options = (libc, "-mstackrealign", "-Wl,--allow-shlib-undefined")
    shutil.copy(gcc("version", source, *options, kind=("-pie", "-nostdlib")), tmp_path)
    result = confined_cli("run", "--profile", "manylinux_2_17", "--", "./version", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, "2.17\n")


def test_it_can_be_forbidden(cli, make_wheel, tmp_path):
    run = ("run", "--require-sandbox", "--", "python", "-c", "pass")
    for arguments in (run, ("test", make_wheel(), "--require-sandbox")):
        result = confined_cli(*arguments, cwd=tmp_path)
        assert (result.returncode, result.stdout) == (3, "")
        assert "seccomp=unconfined" in result.stderr
        assert "unprivileged_userns_clone" not in result.stderr
    assert cli(*run, cwd=tmp_path).returncode == 0


def test_the_systems_bubblewrap_is_used_where_ours_is_refused(context, monkeypatch):
    allowed = conda.program(context, "bwrap", "bubblewrap")
    monkeypatch.setenv("PATH", f"{allowed.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(conda, "program", lambda *_: "/bin/false")
    assert find_bubblewrap(context).invocation[0].endswith("/bwrap")


@pytest.mark.parametrize(
    ("refusal", "proc", "fix"),
    [
        ("Can't mount proc on /newroot/proc", {"self/status": "Seccomp:\t2"}, "masks parts"),
        ("", {"sys/user/max_user_namespaces": "0\n"}, "user.max_user_namespaces=15000"),
        ("", {"sys/kernel/unprivileged_userns_clone": "0\n"}, "userns_clone=1"),
        ("", {"sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}, "unprivileged_userns=0"),
    ],
)
def test_each_obstacle_has_its_own_fix(tmp_path, refusal, proc, fix):
    said = namespace_fixes(refusal, write_tree(tmp_path, proc))
    assert fix in said
    assert "seccomp" not in said
