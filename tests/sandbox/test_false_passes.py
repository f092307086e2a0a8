"""What must not pass, though every program in the test exits with 0."""

import json

import pytest

from buildkit import CheckFailedError, InputError, run_in_sandbox, smoke_test, smoke_test_jar
from buildkit.sandbox.commands import run_test_command
from buildkit.sandbox.test import abi_error
from tests.support.java import write_jar
from tests.support.projects import write_tree

PROFILE = "manylinux_2_17"
NUMPY_SAYS = "A module that was compiled using NumPy 1.x cannot be run in\nNumPy 2.2.6 as it may"


@pytest.mark.toolchain
def test_numpys_abi_error_fails_every_kind_of_test(make_wheel, tmp_path):
    wheel = make_wheel({"demo.py": f"import sys; print({NUMPY_SAYS!r}, file=sys.stderr)"})
    script = write_tree(tmp_path, {"check.py": "import demo"}) / "check.py"
    for result in (
        smoke_test(wheel, PROFILE),
        smoke_test(wheel, PROFILE, script=script),
        run_test_command("python -c 'import demo'", PROFILE, requirements=[wheel]),
    ):
        assert (result.passed, result.summary.split()[0]) == (False, "Failed")
        assert "not binary compatible" in result.output


@pytest.mark.parametrize(
    ("line", "fails"),
    [
        ("UserWarning: Failed to initialize NumPy: _ARRAY_API not found", True),
        ("RuntimeError: module compiled against API version 0x10 but this version is 0xf", True),
        ("ValueError: numpy.dtype size changed, may indicate binary incompatibility.", True),
        ("Failed to load image Python extension: image.so: undefined symbol: _ZN3c104cuda", True),
        ("RuntimeWarning: numpy.ufunc size changed, may indicate binary incompatibility.", False),
        ("compiled against NumPy 2.1", False),
    ],
)
def test_the_errors_of_that_kind(line, fails):
    assert bool(abi_error(line)) == fails


@pytest.mark.toolchain
def test_two_wheels_with_different_code_at_one_path_are_refused(make_wheel):
    first = make_wheel({"pixels/__init__.py": "GUI = True"}, name="gui")
    second = make_wheel({"pixels/__init__.py": "GUI = False"}, name="headless")
    with pytest.raises(CheckFailedError, match=r"both install pixels/__init__\.py"):
        run_in_sandbox(["python", "-V"], PROFILE, requirements=[first, second])


@pytest.mark.toolchain
def test_wheels_may_share_a_namespace_and_stray_files(make_wheel):
    namespace = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"
    wheels = [
        make_wheel(
            {
                "team/__init__.py": f"# {name}\n{namespace}",
                f"team/{name}.py": "",
                "same.py": "A = 1",
            }
            | dict.fromkeys(["README.md", "LICENSE", "tests/conftest.py"], name),
            name=name,
        )
        for name in ("one", "two")
    ]
    command = ["python", "-Bc", "import team.one, team.two"]
    assert run_in_sandbox(command, PROFILE, requirements=wheels) == 0


@pytest.mark.parametrize(
    "left",
    [
        {},
        {"a-1-py3-none-any.whl": ""},
        {"incomplete/a-1-py3-none-any.whl": "", "incomplete/wheelhouse.json": "{}"},
        {"wheelhouse.json": json.dumps({"schema": 1, "complete": False, "packages": []})},
    ],
)
def test_an_unfinished_wheelhouse_is_not_taken_for_a_project(
    make_wheel, tmp_path, monkeypatch, left
):
    (tmp_path / "wheels").mkdir()
    write_tree(tmp_path / "wheels", left)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"no wheelhouse|a run that failed"):
        run_in_sandbox(["python", "-V"], PROFILE, requirements=["wheels"])
    with pytest.raises(InputError, match=r"no wheelhouse|a run that failed"):
        smoke_test(make_wheel(), PROFILE, requirements=["wheels"])


@pytest.mark.toolchain
def test_a_musl_that_cannot_load_a_dependency_fails(make_wheel, gcc, monkeypatch):
    library = gcc("libnew.so", "static int n; int *p = &n;", "-Wl,-z,pack-relative-relocs")
    files = {"dep/__init__.py": "", "dep/libnew.so": library.read_bytes()}
    wanted = [str(make_wheel(files, name="dep"))]
    assert smoke_test(make_wheel(), "musllinux_1_2", python="3.11", requirements=wanted).passed
    # Before 1.2.4. tests/builder/test_musl.py has a real one.
    monkeypatch.setattr("buildkit.toolchain.musl.loads_packed_relocations", lambda version: False)
    result = smoke_test(make_wheel(), "musllinux_1_2", python="3.11", requirements=wanted)
    assert (result.passed, result.isolation) == (False, "none")
    assert "cannot load dep/libnew.so" in result.output


@pytest.mark.toolchain
def test_a_jni_library_with_an_undefined_function_fails(gcc, tmp_path):
    library = gcc("libdemo.so", "int absent(void); int Java_Demo_a(void) { return absent(); }")
    jar = write_jar(tmp_path / "demo.jar", {"linux-x86_64/libdemo.so": library.read_bytes()})
    result = smoke_test_jar(jar, PROFILE)
    assert (result.passed, "undefined symbol: absent" in result.output) == (False, True)


@pytest.mark.toolchain
def test_a_sound_jar_passes_whatever_its_names(gcc, tmp_path):
    library = gcc("libdemo.so", "int Java_Demo_a(void) { return 1; }").read_bytes()
    jar = write_jar(tmp_path / "café: 日本.jar", {"natif-é/linux-x86_64/libdémo.so": library})
    result = smoke_test_jar(jar, PROFILE)
    assert result.passed, result.output
