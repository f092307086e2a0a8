"""Installed wheels and their bytecode stay in the cache, where no test can change them."""

import os
import threading
import time
from hashlib import sha256
from uuid import uuid4

import pytest

from buildkit import CheckFailedError, Context, InputError, prune_cache, smoke_test
from buildkit.binary.wheel import Wheel, read_wheel
from buildkit.sandbox import installed
from buildkit.sandbox.sandbox import Sandbox
from tests.support import indexes
from tests.support.confinement import confined_cli

pytestmark = pytest.mark.toolchain

PROFILE = "manylinux_2_17"
NOTHING_IS_COMPILED = """
import importlib.machinery, os
def refuse(self, source, path, **options):
    raise SystemExit(f"{{path}} has no bytecode")
importlib.machinery.SourceFileLoader.source_to_code = refuse
import {name}, asyncio, email.mime.text
print(os.stat({name}.__cached__).st_ino)
"""


@pytest.fixture
def name():
    return f"p{uuid4().hex}"


def copies_of(name):
    return sorted(Context().home.glob(f"installed/wheel-{name}-*/**/{name}.py"))


@pytest.mark.parametrize("profile", [PROFILE, "manylinux_2_28-aarch64"])
def test_a_wheel_is_installed_once_with_all_its_bytecode(name, tmp_path, profile):
    wheel, script = indexes.wheel(tmp_path, name), tmp_path / "script.py"
    script.write_text(NOTHING_IS_COMPILED.format(name=name))
    result = smoke_test(wheel, profile, script=script)
    assert result.passed, result.output
    (module,) = copies_of(name)
    assert [int(result.output)] == [it.stat().st_ino for it in module.parent.glob("*/*.pyc")]
    assert smoke_test(wheel, profile, script=script).output == result.output


def test_a_rebuilt_wheel_is_installed_anew_and_old_ones_do_not_pile_up(name, tmp_path):
    for number in range(5):
        wheel = indexes.wheel(tmp_path, name, text=f"print('build', {number})")
        assert f"build {number}" in smoke_test(wheel, PROFILE).output
    assert len(copies_of(name)) == 4


def test_a_wheel_is_hashed_again_only_if_it_was_written_to(name, tmp_path, monkeypatch):
    monkeypatch.setattr(installed, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(installed, "_CLOCK_TICK_SECONDS", 0)
    wheel = indexes.wheel(tmp_path, name)
    original, before = wheel.read_bytes(), wheel.stat()

    def digest():
        return installed.Distribution.of(Context(), read_wheel(wheel), "3.11").sha256

    assert digest() == sha256(original).hexdigest()
    with monkeypatch.context() as unread:
        unread.setattr(installed, "file_digest", None)
        unread.delattr(Wheel, "sha256")
        assert digest() == sha256(original).hexdigest()

    time.sleep(0.02)  # past a tick of the kernel's clock
    edited = original[:10] + bytes([original[10] ^ 1]) + original[11:]  # a member's time
    wheel.write_bytes(edited)
    os.utime(wheel, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest() == sha256(edited).hexdigest()


def test_no_test_can_change_what_the_next_one_sees(name, tmp_path):
    spoils = "print('intact'); text = open(__file__).read()\n"
    spoils += "open(__file__, 'r+').write(text.replace('intact', 'spoilt'))"
    wheel = indexes.wheel(tmp_path, name, text=spoils)
    assert "Read-only file system" in smoke_test(wheel, PROFILE).output
    assert confined_cli("test", wheel, "--profile", PROFILE).returncode == 0
    assert smoke_test(wheel, PROFILE).output.splitlines()[1] == "intact"


def test_a_bundle_ships_nothing_that_a_test_without_namespaces_wrote(name, tmp_path):
    spoils = "open(__file__.replace('.py', '.txt'), 'r+').write('spoilt')"
    files = {f"{name}.txt": "intact", f"{name}-data/.complete": "intact"}
    wheel = indexes.wheel(tmp_path, name, text=spoils, files=files)
    for output in ("first", "second"):
        result = confined_cli("bundle", wheel, "--profile", PROFILE, "-o", tmp_path / output)
        assert result.returncode == 0, result.stderr
    (site,) = tmp_path.glob("second/bundle/root/python/lib/*/site-packages")
    assert {each: (site / each).read_text() for each in files} == files


def test_a_wheel_that_is_rebuilt_meanwhile_is_not_kept_as_the_old_one(name, tmp_path, monkeypatch):
    wheel, install = indexes.wheel(tmp_path, name, text="print('old')"), installed.install_into
    old = wheel.read_bytes()

    def install_after_a_rebuild(*arguments):
        indexes.wheel(tmp_path, name, text="print('new')")
        install(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(installed, "install_into", install_after_a_rebuild)
        with pytest.raises(InputError, match="has changed"):
            smoke_test(wheel, PROFILE)
    wheel.write_bytes(old)
    assert "old" in smoke_test(wheel, PROFILE).output


def test_compiling_imports_no_module_of_the_wheel(name, tmp_path):
    """Python 3.13 imports linecache, from the working folder if it is there, before it runs -c."""
    files = {
        "linecache.py": f"open({str(tmp_path / 'ran')!r}, 'w')",
        f"{'too_long_for_a_pyc' * 13:x<250}.py": "",
    }
    (script := tmp_path / "script.py").write_text(f"import {name}")
    wheel = indexes.wheel(tmp_path, name, files=files)
    assert smoke_test(wheel, PROFILE, script=script, python="3.13").passed
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("places", [("thing", "thing/module.py"), ("{}/share/a/b", "{}/share/a")])
def test_one_wheels_file_in_the_place_of_anothers_folder_is_named(name, tmp_path, places):
    first, second = (
        indexes.wheel(tmp_path, each, files={place.format(f"{each}-1.0.data/data"): ""})
        for each, place in zip((name, f"{name}b"), places, strict=True)
    )
    with pytest.raises(CheckFailedError, match=rf"{name} installs (lib/.*/thing|share/a) "):
        smoke_test(first, PROFILE, requirements=[str(second)])


def test_what_is_long_unused_makes_way(tmp_path):
    context, entries = Context(tmp_path), []
    for kind, days in (("old", 15), ("recent", 13), ("new", 0)):
        with installed.cached_tree(context, kind, [], lambda tree: None) as tree:
            entries.append(tree.parent)
        os.utime(tree.parent, (time.time() - days * 86400,) * 2)
    assert [each.exists() for each in entries] == [False, True, True]


def test_a_truncated_file_is_installed_again(name, tmp_path):
    wheel = indexes.wheel(tmp_path, name, text="print('whole')")
    smoke_test(wheel, PROFILE)
    os.truncate(*copies_of(name), 0)
    assert "whole" in smoke_test(wheel, PROFILE).output


def test_pruning_removes_installed_packages(tmp_path):
    (entry := tmp_path / "installed/wheel-demo-3.11-0123456789ab").mkdir(parents=True)
    assert [each.path for each in prune_cache(context=Context(tmp_path))] == [entry]
    assert not entry.exists()


def test_both_cpus_run_side_by_side_and_a_native_failure_ends_both(name, tmp_path, monkeypatch):
    monkeypatch.delenv("BUILDKIT_QEMU")
    (script := tmp_path / "script.py").write_text(
        "import os, sys, time\n"
        "time.sleep(3600) if 'QEMU_CPU' in os.environ else sys.exit('natively')"
    )
    both, run = threading.Barrier(2, timeout=60), Sandbox.run

    def run_once_both_have_started(*arguments, **options):
        both.wait()
        return run(*arguments, **options)

    monkeypatch.setattr(Sandbox, "run", run_once_both_have_started)
    started = time.monotonic()
    result = smoke_test(indexes.wheel(tmp_path, name), PROFILE, script=script)
    assert (result.passed, result.emulated, result.output) == (False, False, "natively\n")
    assert time.monotonic() - started < 300
