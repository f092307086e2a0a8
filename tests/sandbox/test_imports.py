"""The default test tries extension modules as modules, and plain libraries as libraries."""

import pytest

from buildkit.sandbox.test import run_smoke_test

pytestmark = pytest.mark.toolchain

MODULE = """
void *PyModuleDef_Init(void *), *PyImport_ImportModule(const char *);
static void *definition[13] = {{(void *)1, 0, 0, 0, 0, "module"}};
{attribute} void *{function}(void) {{ return {condition} ? PyModuleDef_Init(definition) : 0; }}
"""

CYCLIC = """
import sys
if "demo.wrapper" not in sys.modules: raise ImportError("from partially initialized module")
"""
# As OpenCV does.
RENAMING = """
import sys
sys.path.insert(0, __path__[0])
sys.modules["only_meanwhile"] = sys
import core as native
del sys.modules["core"], sys.path[0]
sys.modules["only_meanwhile"] = None
"""


@pytest.fixture(scope="module")
def module(gcc):
    def compile_module(function, *options, attribute="", imports=""):
        condition = f'PyImport_ImportModule("{imports}")' if imports else "1"
        source = MODULE.format(function=function, attribute=attribute, condition=condition)
        return gcc("module.so", source, *options).read_bytes()

    return compile_module


@pytest.fixture(scope="module")
def absent(gcc):
    return gcc("libabsent.so.1", "", "-Wl,-h,libabsent.so.1")


def test_modules_that_cannot_be_imported_fail(make_wheel, module, absent):
    files = {
        "demo/__init__.py": "",
        "demo/use.py": "from . import _needed, _misnamed\nimport ctypes; ctypes.CDLL('libm.so.6')",
        "demo/_good.so": module("PyInit__good"),
        "demo/_misnamed.abi3.so": module("PyInit_other"),
        "demo/_mangled.so": module("_Z15PyInit__mangledv"),
        "demo/_hidden.so": module("PyInit__hidden", attribute="static __attribute__((used))"),
        "demo/_old.cpython-37m-x86_64-linux-gnu.so": module("PyInit__old"),
        "demo/_old.py": "",
        "demo/_undeclared.so": module("PyInit__undeclared", imports="pandas"),
        "demo/_needed.so": module("PyInit__needed", absent),
    }
    result = run_smoke_test(make_wheel(files), "manylinux_2_17")
    assert not result.passed
    for name in ("misnamed", "mangled", "hidden"):
        assert f"does not define module export function (PyInit__{name})" in result.output
    for error in ("linux-gnu.so is not named for this Python", "named 'pandas'", "libabsent.so.1"):
        assert error in result.output
    assert "optional" not in result.output


def test_what_real_wheels_hold_passes(make_wheel, module, gcc, absent):
    promised = gcc("libnsl.so.1", "", "-Wl,-h,libnsl.so.1")  # and with no stand-in
    needs_second = "import sys\nif 'demo._second' not in sys.modules: raise ImportError"
    files = {
        "demo/__init__.py": "",
        "demo/_first.so": module("PyInit__first", imports="demo.check"),
        "demo/check.py": needs_second,
        "demo/_second.so": module("PyInit__second"),
        "demo/_raw.abi3.so": gcc("raw.so", "int plain;").read_bytes(),
        "demo/libplugin.so": module("PyInit_embedded"),
        "demo/_by_path.so": module("PyInit_dummy"),
        "demo/load.py": "import ctypes; ctypes.CDLL('_by_path.so')",
        "demo/lib/libscript.so": "/* for ld */\nINPUT(libplugin.so)\n",
        "demo/lib/liblink.so": "libplugin.so.1",
        "demo/_fast_avx512_spr.so": module("PyInit_never_looked_at"),
        "demo/_frames.so": module("PyInit__frames", imports="pandas"),
        "demo/_pool.so": module("PyInit__pool", absent),
        "demo/pools.py": "try:\n    from demo import _pool\nexcept ImportError:\n    pass",
        "demo/_cyclic.so": module("PyInit__cyclic", imports="demo.needs_wrapper"),
        "demo/needs_wrapper.py": CYCLIC,
        "demo/wrapper.py": "from . import _cyclic",
        "renamed/__init__.py": RENAMING,
        "renamed/core.so": module("PyInit_core", imports="only_meanwhile"),
        "demo/_window.so": module("PyInit__window", promised),
        "demo_frames.py": "import pandas",
        "1a2b__mypyc.so": module("PyInit_1a2b__mypyc"),
    }
    wheel = make_wheel(files, metadata=['Requires-Dist: pandas; extra == "frames"'])
    result = run_smoke_test(wheel, "manylinux_2_17")
    assert result.passed, result.output
    assert "import 1a2b__mypyc" in result.output
    assert "_fast_avx512_spr.so is named for a newer CPU" in result.output
    assert result.output.count("is optional, and was left out") == 3


def test_the_only_module_is_never_optional(make_wheel, module, absent):
    files = {
        "demo/__init__.py": "try:\n    from . import _fast\nexcept ImportError:\n    pass",
        "demo/_fast.so": module("PyInit__fast", absent),
    }
    assert not run_smoke_test(make_wheel(files), "manylinux_2_17").passed


@pytest.mark.parametrize(
    ("extra", "lacking", "passes"),
    [("sphinx", "numpy", False), ("demo[all]", "demo.gone", False), ("Pillow", "PIL", True)],
)
def test_an_extra_excuses_only_its_own_modules(make_wheel, module, extra, lacking, passes):
    files = {
        "demo/__init__.py": "",
        "demo/_good.so": module("PyInit__good"),
        "demo/_more.so": module("PyInit__more", imports=lacking),
    }
    wheel = make_wheel(files, metadata=[f'Requires-Dist: {extra}; extra == "more"'])
    result = run_smoke_test(wheel, "manylinux_2_17")
    assert result.passed == passes
    assert f"No module named '{lacking}'" in result.output


def test_folders_that_were_installed_by_mistake_are_not_imported(make_wheel):
    stray = {"tests/__init__.py": "import pytest", "docs/conf.py": "import sphinx"}
    assert run_smoke_test(make_wheel({"demo/__init__.py": "", **stray}), "manylinux_2_17").passed
    assert not run_smoke_test(make_wheel(stray), "manylinux_2_17").passed


@pytest.mark.parametrize(
    "text",
    ["import os; os._exit(0)", "import atexit, os; atexit.register(os._exit, 0); import absent"],
)
def test_an_exit_code_of_zero_is_not_enough(make_wheel, text):
    result = run_smoke_test(make_wheel({"demo/__init__.py": text}), "manylinux_2_17")
    assert not result.passed
    assert result.summary.startswith("Failed")


@pytest.mark.parametrize(
    ("findall", "passes", "said"),
    [
        ("(pattern, text): return text.split()[1::2]", True, "Computed and verified: regex."),
        ("_all(pattern, text): pass", True, "Only imported: regex."),
        ("(pattern, text, flags): pass", True, "Only imported: regex."),
        ("(pattern, text): return []", False, "regex computed a wrong result"),
        ("(pattern, text): __import__('os').abort()", False, "Crashed (SIGABRT)"),
        ("(pattern, text): __import__('os').removed", False, "no attribute 'removed'"),
        ("(pattern, text): raise RuntimeError('no kernel')", False, "no kernel"),
        (
            "(pattern, text): raise ValueError('numpy.dtype size changed, may indicate binary "
            "incompatibility')",
            False,
            "not binary compatible",
        ),
    ],
)
def test_a_check_tells_a_changed_api_from_a_fault(make_wheel, findall, passes, said):
    wheel = make_wheel({"regex/__init__.py": f"def findall{findall}"}, name="regex")
    result = run_smoke_test(wheel, "manylinux_2_17")
    assert result.passed == passes, result.output
    assert said in result.output + result.summary


def test_a_flavour_gets_its_packages_check(make_wheel):
    files = {"polars/__init__.py": "def read_csv(_): raise OSError('the check ran')"}
    result = run_smoke_test(make_wheel(files, name="polars_lts_cpu"), "manylinux_2_17")
    assert "the check ran" in result.output
