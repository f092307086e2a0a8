"""What a smoke test installs, runs and reports."""

import json

import pytest

from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.sandbox.test import run_smoke_test

pytestmark = pytest.mark.toolchain

PROFILE = "manylinux_2_17"
EXTENSION = """
void *PyModuleDef_Init(void *);
static struct { long base[5]; const char *name, *doc; long rest[6]; } module = {{1}, "_fast"};
void *PyInit__fast(void) { return PyModuleDef_Init(&module); }
"""


@pytest.fixture
def private_context(context, tmp_path, make_wheel):
    """A cache with the shared toolchains, but no packages."""
    assert run_smoke_test(make_wheel(), PROFILE).passed
    home = tmp_path / "home"
    home.mkdir()
    (home / "toolchains").symlink_to(context.home / "toolchains")
    return Context(home=home, listener=context.listener)


def test_without_a_script_everything_is_imported_or_loaded(make_wheel, gcc):
    helper = gcc("libhelper.so", "int help(void) { return 1; }", "-Wl,-h,libhelper.so")
    core = gcc("libcore.so", "", helper, "-Wl,-rpath,$ORIGIN/../demo.libs")
    files = {
        "demo/__init__.py": "",
        "demo/optional.py": "import absent",
        "demo/_fast.abi3.so": gcc("_fast.so", EXTENSION).read_bytes(),
        "demo/libcore.so": core.read_bytes(),
        "demo.libs/libhelper.so": helper.read_bytes(),
        "space/part/__init__.py": "",
    }
    result = run_smoke_test(make_wheel(files), PROFILE)
    assert result.passed, result.output
    assert result.output.splitlines() == [
        "import demo",
        "import space.part",
        "import demo._fast",
        f"load /python/lib/python{result.python}/site-packages/demo/libcore.so",
    ]


def test_every_failure_is_shown_and_the_command_exits_1(cli, make_wheel):
    files = {"quits.py": "raise SystemExit", "broken.py": "1 / 0", "demo/libcut.so": b"\x7fELF"}
    result = cli("test", make_wheel(files), "--profile", PROFILE)
    assert result.returncode == 1
    for error in ("SystemExit", "ZeroDivisionError", "libcut.so: file too short"):
        assert error in result.stdout
    assert result.stdout.splitlines()[-1].startswith("Failed on glibc 2.17")


def test_a_wheel_with_nothing_to_try_does_not_pass(make_wheel):
    result = run_smoke_test(make_wheel({"demo/data.txt": ""}), PROFILE)
    assert not result.passed
    assert "--script" in result.output


def test_a_script_is_run_and_reported_as_json(cli, make_wheel, tmp_path):
    script = tmp_path / "demo.py"  # it must not shadow the package
    script.write_text("import demo; print(demo.GREETING)")
    wheel = make_wheel({"demo/__init__.py": "GREETING = 'héllo'"})
    result = cli("test", wheel, "--profile", PROFILE, "--script", script, "--format", "json")
    report = json.loads(result.stdout)
    assert result.returncode == 0
    assert (report["passed"], report["output"], report["glibc"]) == (True, "héllo\n", "2.17")


def test_a_crash_names_the_signal_and_the_line(make_wheel):
    result = run_smoke_test(make_wheel({"demo.py": "import os\nos.abort()"}), PROFILE)
    assert not result.passed
    assert result.summary.startswith("Crashed (SIGABRT)")
    assert 'demo.py", line 2' in result.output


def test_a_hang_is_stopped(make_wheel):
    wheel = make_wheel({"demo.py": "import threading; threading.Event().wait()"})
    result = run_smoke_test(wheel, PROFILE, timeout=0.5)
    assert not result.passed
    assert result.summary.startswith("Timed out")
    assert "did not end within 0.5 seconds" in result.output


def test_dependencies_suit_the_target_and_are_cached(
    make_wheel, private_context, events, monkeypatch
):
    index = [
        make_wheel(
            {"dep.py": f"print({tag!r})"}, name="dep", version=version, tag=f"py3-none-{tag}"
        )
        for version, tag in (("1.0", "manylinux2014_x86_64"), ("2.0", "manylinux_2_28_x86_64"))
    ]
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", " ".join(str(each.parent) for each in index))
    needs = ["dep", "nvidia-nccl-cu12", "absent; extra == 'all'", "absent; python_version < '3'"]
    wheel = make_wheel({"demo.py": "import dep"}, metadata=[f"Requires-Dist: {n}" for n in needs])
    offline = Context(home=private_context.home, offline=True)

    with pytest.raises(UnavailableError, match="--offline"):
        run_smoke_test(wheel, PROFILE, context=offline)
    assert "manylinux2014" in run_smoke_test(wheel, PROFILE, context=private_context).output
    assert any("Leaving out nvidia-nccl-cu12" in event.message for event in events)
    for each in index:
        each.unlink()
    assert "manylinux2014" in run_smoke_test(wheel, PROFILE, context=offline).output


def test_a_linked_cuda_package_is_needed_like_any_other(make_wheel, gcc, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    linked = gcc("libgpu.so", "", gcc("libnccl.so.2", "", "-Wl,-h,libnccl.so.2"))
    wheel = make_wheel(
        {"demo/libgpu.so": linked.read_bytes()}, metadata=["Requires-Dist: nvidia-absent"]
    )
    with pytest.raises(UnavailableError, match="so there are no wheels of nvidia-absent"):
        run_smoke_test(wheel, PROFILE)
