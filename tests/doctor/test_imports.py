"""doctor really imports a package, and names the copy of a library that wins over its own."""

import subprocess

import pytest

from buildkit.doctor import examine_environment
from buildkit.doctor.cluster import check_differences
from buildkit.doctor.report import Environment as Found
from tests.support.environments import Environment, compile_library, files_in, verdicts
from tests.support.projects import write_tree

FOR_NUMPY_1 = "raise ValueError('numpy.dtype size changed, may indicate binary incompatibility')"


def install(env, name, version, code="", requires=()):
    write_tree(env.site, {f"{name}/__init__.py": code})
    require(env.record_for_pip(name, version, files_in(env.site / name)), *requires)


def require(record, *requirements):
    with (record / "METADATA").open("a") as metadata:
        metadata.writelines(f"Requires-Dist: {each}\n" for each in requirements)


def with_xgboost_that_imports(env, module, *requirements):
    env.install_xgboost()
    (env.site / "xgboost/__init__.py").write_text(f"import {module}\nfrom .core import train")
    require(env.record_for_pip("xgboost", "3.2.0", files_in(env.site / "xgboost")), *requirements)


def test_a_dependency_that_was_compiled_for_numpy_1_is_named(env):
    with_xgboost_that_imports(env, "scipy", "scipy>=1")
    install(env, "scipy", "1.9.3", FOR_NUMPY_1, ["numpy (>=1.18)"])
    install(env, "numpy", "2.2.0")
    (found,) = env.problems()
    assert (found.severity, found.rule) == ("error", "numpy-abi")
    assert found.file == str(env.site / "scipy/__init__.py")
    assert found.message.startswith("import xgboost fails in scipy 1.9.3: ")
    assert found.message.endswith("(numpy 2.2.0)")
    assert "pip install --upgrade scipy" in found.fix


def test_a_required_package_that_is_missing(env):
    with_xgboost_that_imports(env, "scipy", "scipy")
    (found,) = env.problems()
    assert found.message.endswith("failed: ModuleNotFoundError: No module named 'scipy'")
    assert found.fix.endswith("-m pip install xgboost==3.2.0")


@pytest.mark.parametrize(
    ("code", "rule", "words"),
    [
        ("import os; os.kill(os.getpid(), 11)", "load-failed", "crashed with SIGSEGV"),
        ("import os; os.kill(os.getpid(), 4)", "cpu-level", "crashed with SIGILL"),
        ("raise SystemExit('no licence')", "load-failed", "no licence"),
        ("input()", "load-failed", "EOFError"),
        ("from . import _core", "load-failed", "cannot import name '_core'"),
        ("import tiny._core", "missing-extension", "tiny._core"),
        (
            f"try:\n {FOR_NUMPY_1}\nexcept ValueError:\n raise ImportError('?')",
            "numpy-abi",
            "NumPy",
        ),
    ],
)
def test_each_way_to_fail(env, code, rule, words):
    install(env, "tiny", "1.0", code)
    (found,) = env.problems(packages=["tiny"])
    assert (found.severity, found.rule, words in found.message) == ("error", rule, True)


def test_an_import_that_is_merely_slow_is_no_error(env, monkeypatch):
    monkeypatch.setattr("buildkit.doctor.examine._IMPORT_SHARE", 1000)
    install(env, "tiny", "1.0", "import time; time.sleep(600)")
    assert verdicts(env.problems(packages=["tiny"])) == [("warning", "not-examined")]


def test_a_plugin_that_cannot_load_does_not_hide_why_the_import_fails(env, tmp_path):
    gone = compile_library(tmp_path / "libgone.so", "", "-Wl,-h,libgone.so")
    compile_library(env.site / "tiny/libplugin.so", "", gone)
    install(env, "tiny", "1.0", FOR_NUMPY_1)
    expected = [("error", "numpy-abi"), ("warning", "missing-library")]
    assert verdicts(env.problems(packages=["tiny"])) == expected


def jit(folder, *steps):
    source = "".join(f"int step_{number}(void) {{ return 1; }}" for number in steps)
    return compile_library(folder / "libjit.so.12", source, "-Wl,-h,libjit.so.12")


@pytest.fixture
def brings_jit(env):
    """A package with its own libjit, which first imports the package `earlier`."""
    own = jit(env.site / "tiny/lib", 1, 2)
    source = "int step_2(void); int f(void) { return step_2(); }"
    compile_library(
        env.site / "tiny/libcore.so", source, own, "-Wl,--enable-new-dtags,-R$ORIGIN/lib"
    )
    install(env, "tiny", "1.0", "import ctypes, earlier; ctypes.CDLL(__path__[0] + '/libcore.so')")
    install(env, "earlier", "1.0")
    return own


@pytest.mark.parametrize("way", ["LD_LIBRARY_PATH", "LD_PRELOAD", "an earlier import"])
def test_the_older_copy_that_wins_is_named(env, brings_jit, tmp_path, monkeypatch, way):
    old = jit(tmp_path / "toolkit", 1)
    if way.startswith("LD_"):
        monkeypatch.setenv(way, str(old if way == "LD_PRELOAD" else old.parent))
    else:
        install(env, "earlier", "1.0", f"import ctypes; ctypes.CDLL('{old}')")
    assert subprocess.run([env.python, "-Bc", "import tiny"], capture_output=True).returncode
    (found,) = env.problems(packages=["tiny"])
    assert (found.severity, found.rule, found.file) == ("error", "shadowed-library", str(old))
    assert found.message.endswith(f"{way}, and loads in place of {brings_jit}; it lacks step_2")


def test_a_copy_that_serves_is_no_error_and_an_equal_one_is_nothing(
    env, brings_jit, tmp_path, monkeypatch
):
    newer = jit(tmp_path / "toolkit", 1, 2, 3)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(newer.parent))
    (found,) = env.problems(packages=["tiny"])
    assert (found.severity, found.fix) == ("warning", f"take {newer.parent} off LD_LIBRARY_PATH")
    newer.write_bytes(brings_jit.read_bytes())
    assert env.problems(packages=["tiny"]) == []


def test_the_nodes_dependencies_are_compared(tmp_path):
    def node(names, **versions):
        env = Environment(tmp_path / names[0])
        require(env.install_xgboost(), "numpy", "scipy", "pandas; extra == 'pandas'")
        for name, version in versions.items():
            install(env, name, version, requires=["six"] if name == "pandas" else [])
        return Found(examine_environment(env.python).environments[0].survey, names)

    usual = node(("client", "a", "b"), numpy="2.4.0", scipy="1.16", pandas="3.0", six="1.17")
    odd = node(("c",), numpy="1.26.4", scipy="1.15", pandas="2.3", six="1.16")
    findings = list(check_differences([usual, odd], ()))
    assert {each.nodes for each in findings} == {("c",)}
    assert [(each.severity, each.message.split()[0]) for each in findings] == [
        ("error", "numpy"),
        ("warning", "pandas"),
        ("warning", "scipy"),
        ("note", "six"),
    ]
    assert "1.26.4 here, but 2.4.0 on 3 other nodes" in findings[0].message
    assert findings[0].fix.startswith("install numpy==2.4.0 ")
