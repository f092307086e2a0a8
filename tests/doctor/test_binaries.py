"""The audit's rules against the libraries that this machine really has."""

import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from buildkit.binary.elf import read_elf
from buildkit.doctor.agent.loader import ElfTables
from buildkit.doctor.survey import Extract
from tests.support.environments import compile_library, files_in, verdicts, write_program
from tests.support.projects import C_PROJECT, write_tree

CALLS_F = "int f(void); int g(void) { return f(); }"


def versioned(folder, soname, version):
    """A library whose function `f` has this symbol version."""
    script = write_tree(folder, {"versions.map": f"{version} {{ f; }};"}) / "versions.map"
    options = [f"-Wl,--version-script={script},-h,{soname}", "-nostdlib"]
    return compile_library(folder / soname, "int f(void) { return 1; }", *options)


@pytest.mark.parametrize("name", ["libc.so.6", "libstdc++.so.6", "libgomp.so.1", None])
def test_the_extract_of_a_file_gives_the_same_facts_as_the_file(name):
    printed = name and subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True)
    path = Path((printed or sys.executable).strip())
    assert asdict(Extract(**ElfTables(path).extract()).facts) == asdict(read_elf(path))


def test_a_glibc_version_that_this_machine_lacks(env, tmp_path):
    env.install_xgboost(source=CALLS_F, options=[versioned(tmp_path, "libm.so.6", "GLIBC_2.99")])
    assert not env.trains()
    (found,) = env.problems()
    assert (found.severity, found.rule) == ("error", "glibc-too-new")
    assert "GLIBC_2.99 (f)" in found.message
    assert "backport" not in found.fix


def test_the_old_libstdcxx_that_wins_is_named(env, tmp_path, monkeypatch):
    new = versioned(tmp_path / "new", "libstdc++.so.6", "GLIBCXX_3.4.20")
    old = versioned(tmp_path / "old", "libstdc++.so.6", "GLIBCXX_3.4.19")
    env.install_xgboost(
        source=CALLS_F, options=[new, f"-Wl,--enable-new-dtags,-rpath,{new.parent}"]
    )
    assert (env.trains(), env.problems()) == (True, [])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(old.parent))
    assert not env.trains()
    (found,) = env.problems()
    assert (found.severity, found.rule) == ("error", "runtime-too-new")
    assert f"{old}, stops at GLIBCXX_3.4.19" in found.message


def test_a_backport_is_advised_for_a_libstdcxx_that_is_too_old(env, tmp_path, monkeypatch):
    new = versioned(tmp_path / "new", "libstdc++.so.6", "GLIBCXX_3.4.20")
    old = versioned(tmp_path / "old", "libstdc++.so.6", "GLIBCXX_3.4.19")
    env.install_xgboost(source=CALLS_F, options=[new])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(old.parent))
    (found,) = env.problems()
    assert "buildkit wheelhouse xgboost --profile target.toml" in found.fix


def test_the_cuda_runtime_and_the_driver(env, tmp_path, monkeypatch):
    env.install_xgboost(options=[versioned(tmp_path, "libcudart.so.99", "V")])
    (missing,) = env.problems()
    assert (missing.rule, "CUDA 99 runtime" in missing.message) == ("missing-library", True)

    env.install_xgboost(options=[versioned(tmp_path, "libcudart.so.12", "V")])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    for driver, expected in (("525.60.13", []), ("470.57.02", [("error", "driver-too-old")])):
        (tmp_path / "libcuda.so.1").unlink(missing_ok=True)
        (tmp_path / "libcuda.so.1").symlink_to(
            compile_library(tmp_path / f"libcuda.so.{driver}", "")
        )
        assert verdicts(env.problems()) == expected


def test_an_undefined_symbol(env):
    env.install_xgboost(source=CALLS_F)
    assert verdicts(env.problems()) == [("error", "undefined-symbol")]


def test_a_library_that_is_cut_short(env):
    env.install_xgboost()
    env.own_library.write_bytes(env.own_library.read_bytes()[:2000])
    assert verdicts(env.problems()) == [("error", "damaged-elf"), ("warning", "changed-files")]


def test_any_package_can_be_named(env):
    code = """
        import ctypes, os
        _LIB = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libtiny.so"))
        def answer():
            return _LIB.answer()
    """
    write_tree(env.site, {"tiny/__init__.py": code})
    for function, expected in (("answer", []), ("other", [("error", "ctypes-symbol")])):
        compile_library(env.site / "tiny/libtiny.so", f"int {function}(void) {{ return 1; }}")
        env.record_for_pip("tiny", "1.0", files_in(env.site / "tiny"))
        assert verdicts(env.problems(packages=["Tiny"])) == expected


def test_a_named_package_that_fails_to_import(env):
    write_tree(env.site, {"tiny/__init__.py": "raise RuntimeError('no luck')"})
    env.record_for_pip("tiny", "1.0", files_in(env.site / "tiny"))
    (found,) = env.problems(packages=["tiny"])
    assert found.message == "import tiny failed: RuntimeError: no luck"


@pytest.mark.toolchain
def test_probe_then_wheel_then_doctor_on_glibc_2_17(cli, tmp_path):
    write_tree(tmp_path / "project", C_PROJECT)
    (tmp_path / "probe.sh").write_text(cli("probe", "--script").stdout)
    shutil.copy(shutil.which("busybox"), tmp_path)
    on_target = ("run", "--profile", "manylinux_2_17")
    probed = cli(*on_target, "--", "./busybox", "sh", "probe.sh", cwd=tmp_path).stdout
    assert 'version = "2.17"' in probed
    assert 'glibcxx = "3.4.19"' in probed
    (tmp_path / "node.toml").write_text(probed)

    built = cli("wheel", "project", "--profile", "node.toml", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("dist/*.whl")

    def examine(*setup):
        run = f"{sys.executable} -m buildkit {' '.join((*on_target, *map(str, setup)))}"
        python = write_program(tmp_path / "python", f'exec {run} -- python "$@"')
        return cli("doctor", "--python", python, "--package", "tiny", cwd=tmp_path)

    sound = examine("--with", wheel)
    assert sound.returncode == 0, sound.stdout + sound.stderr
    assert "glibc 2.17" in sound.stdout
    assert "tiny 1.0" in sound.stdout

    # The same library from the host's compiler, passed off under the same tag.
    subprocess.run([sys.executable, "-m", "zipfile", "-e", wheel, tmp_path / "bad"], check=True)
    source = '#include <dlfcn.h>\nint answer(void) { return !dlopen("x", RTLD_NOW); }'
    compile_library(tmp_path / "bad/tiny/libtiny.so", source)
    bad = Path(shutil.make_archive(tmp_path / "bad", "zip", tmp_path / "bad"))
    unsound = examine("--with", bad.rename(tmp_path / wheel.name))
    assert unsound.returncode == 1, unsound.stdout + unsound.stderr
    assert "error [glibc-too-new] /python/" in unsound.stdout
    assert "stops at GLIBC_2.17" in unsound.stdout
