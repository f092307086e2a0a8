"""Undefined symbols, C++ string ABIs, and functions called through ctypes."""

import subprocess
import sys

import pytest

from buildkit.audit import audit_paths
from tests.support.elf import GCC, GXX, MAIN, MUSL, NEEDS_GLIBC_2_34, PLAIN, RPATH
from tests.support.wheels import MANYLINUX, MUSLLINUX, audit, only_finding, verdict, wheel


def calling(name, attribute=""):
    return f"void {name}(void) {attribute}; void call(void) {{ {name}(); }}"


@pytest.mark.parametrize(
    ("cc", "symbol", "is_defined"),
    [
        (MUSL, "backtrace", False),
        (MUSL, "mallinfo", False),
        (MUSL, "__kmpc_global_thread_num", False),
        (MUSL, "getpid", True),
        (GCC, "forgotten", False),
        (GCC, "_ZNSt8ios_base4InitC1Ev", False),
        (GCC, "backtrace", True),
    ],
)
def test_undefined_symbols_agree_with_the_real_loader(tree, dlopen, cc, symbol, is_defined):
    library = tree.library("p/a.so", calling(symbol), "-nostdlib", cc=cc)
    built = wheel(tree, MUSLLINUX if cc == MUSL else MANYLINUX)
    if is_defined:
        assert (dlopen(library, cc=cc), verdict(built)) == ("", [])
    else:
        assert symbol in dlopen(library, cc=cc)
        assert symbol in only_finding(built, "error", "undefined-symbol").message


def test_a_symbol_that_musl_gained_later(tree):
    tree.library("p/a.so", calling("gettid"), cc=MUSL)
    assert verdict(wheel(tree, MUSLLINUX)) == []
    only_finding(wheel(tree, "musllinux_1_1_x86_64"), "error", "undefined-symbol")


def test_a_cxx_name_is_given_as_its_author_wrote_it(tree):
    tree.library("p/a.so", calling("_ZN3geo4areaEi"))
    message = only_finding(wheel(tree), "error", "undefined-symbol").message
    assert "uses geo::area(int) (_ZN3geo4areaEi)," in message


def test_a_bundled_library_that_lost_a_function(tree, dlopen):
    needed = tree.library("p/libb.so", "void removed(void) {}")
    library = tree.library("p/a.so", calling("removed"), needed, f"{RPATH}$ORIGIN", cc=GCC)
    assert verdict(wheel(tree)) == []
    tree.library("p/libb.so")
    assert "undefined symbol: removed" in dlopen(library)
    only_finding(wheel(tree), "error", "undefined-symbol")


@pytest.mark.parametrize(
    ("source", "needed"),
    [
        (calling("PyErr_Clear"), None),
        (calling("optional", "__attribute__((weak))"), None),
        (calling("glClear"), "libGL.so.1"),
        (calling("inflateEnd"), "libz.so.1"),
        (calling("_ZNSt8ios_base4InitC1Ev"), "libstdc++.so.6"),
        (calling("anything"), "libtorch.so"),
    ],
)
def test_quiet_where_a_provider_cannot_be_seen(tree, outside, source, needed):
    tree.library("p/a.so", source, *([outside.library(needed)] if needed else []))
    assert verdict(wheel(tree, requires=["torch"]), ignore=["seldom-installed"]) == []


def test_a_plugin_may_use_the_symbols_of_its_program(tree):
    tree.library("p/plugin.so", calling("host_api"))
    tree.program("p/host", f"void host_api(void) {{}}\n{MAIN}", "-rdynamic")
    assert verdict(wheel(tree)) == []


def test_an_extension_module_that_forgot_to_link_a_bundled_library(tree, dlopen):
    tree.library("p/libcore.so", "void compute(void) {}")
    module = tree.library("p/a.so", calling("compute") + "void PyInit_a(void) {}")
    assert "undefined symbol: compute" in dlopen(module)
    assert "p/libcore.so" in only_finding(wheel(tree), "error", "undefined-symbol").message
    tree.library("p/opener.so", NEEDS_GLIBC_2_34)
    only_finding(wheel(tree), "warning", "undefined-symbol")
    tree.write("p/__init__.py", "import ctypes\nctypes.CDLL('libcore.so', ctypes.RTLD_GLOBAL)")
    assert verdict(wheel(tree)) == []


def test_a_new_glibc_function_that_was_linked_with_no_version(tree):
    """Linking on an old glibc leaves such a call open, and says nothing."""
    tree.library("p/a.so", calling("getrandom"), "-nostdlib")
    built = wheel(tree, "manylinux_2_17_x86_64")
    assert "getrandom (2.25)" in only_finding(built, "error", "glibc-too-new").message
    assert audit(built).tag == "manylinux_2_26_x86_64"
    compat = tree.library("p/libcompat.so", "void getrandom(void) {}")
    tree.library("p/a.so", calling("getrandom"), "-nostdlib", compat, f"{RPATH}$ORIGIN")
    assert verdict(wheel(tree, "manylinux_2_17_x86_64")) == []


def test_a_symbol_that_only_some_distributions_export(tree, outside):
    tree.library("p/a.so", calling("zcalloc"), outside.library("libz.so.1"))
    assert "zcalloc" in only_finding(wheel(tree), "error", "undefined-symbol").message


@pytest.mark.parametrize(
    ("caller_abi", "declaration", "body", "call"),
    [
        (0, "void fail(int, std::string)", "{}", 'fail(1, "x")'),
        (1, "void fail(int, std::string)", "{}", 'fail(1, "x")'),
        (0, "std::string name()", '{ return ""; }', "name()"),
    ],
)
def test_a_string_abi_mismatch(tree, outside, dlopen, caller_abi, declaration, body, call):
    header = f"#include <string>\nnamespace c10 {{ {declaration}"
    abi = "-D_GLIBCXX_USE_CXX11_ABI="
    provider = outside.library("libc10.so", f"{header} {body} }}", f"{abi}{1 - caller_abi}", cc=GXX)
    source = f"{header}; }}\nvoid f() {{ c10::{call}; }}"
    caller = tree.library(
        "p/a.so", source, provider, f"{abi}{caller_abi}", f"{RPATH}$ORIGIN", cc=GXX
    )

    alone = wheel(tree, requires=["torch"])
    assert verdict(alone) == []
    together = audit_paths([alone, wheel(outside, project="torch")])
    assert [each.rule for each in together.artifacts[0].findings] == ["cxx-string-abi"]

    tree.write("p/libc10.so", provider.read_bytes())
    assert "undefined symbol: _ZN3c10" in dlopen(caller)
    found = only_finding(wheel(tree), "error", "cxx-string-abi")
    assert found.fix.endswith(f"{abi}{1 - caller_abi}")


INTERFACE = "void XGCreate(void) {} void XGFree(void) {}"
CORE = """
import ctypes, glob, os

def _load_lib():
    for path in glob.glob(os.path.dirname(__file__) + "/lib/*"):
        lib = ctypes.cdll.LoadLibrary(path)
    lib.XGCreate.restype = None
    setattr(lib, "path", path)
    return lib

_LIB = _load_lib()
_LIB.XGFree()
"""
DATA = """from .core import _LIB
def set_info():
    _LIB.XGDMatrixSetDenseInfo()
print(_LIB.path)
set_info()
"""
OPEN = 'import ctypes, os\npath = os.path.join(os.path.dirname(__file__), "lib", "libxg.so")\n'


@pytest.mark.parametrize(
    "encode", [str.encode, lambda s: s.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_a_stale_library_lacks_what_another_module_calls(tree, encode):
    tree.library("p/lib/libxg.so", INTERFACE)
    tree.write("p/core.py", encode(CORE))
    tree.write("p/data.py", encode(DATA))
    argv = [sys.executable, "-B", "-c", "import p.data"]
    real = subprocess.run(argv, cwd=tree.root, capture_output=True, text=True)
    assert "undefined symbol: XGDMatrixSetDenseInfo" in real.stderr
    found = only_finding(wheel(tree), "error", "ctypes-symbol")
    assert found.file == "p/lib/libxg.so"
    assert "XGDMatrixSetDenseInfo (p/data.py:3)" in found.message

    tree.library("p/lib/libxg.so", f"{INTERFACE} void XGDMatrixSetDenseInfo(void) {{}}")
    assert verdict(wheel(tree)) == []


@pytest.mark.parametrize(
    ("code", "fails"),
    [
        ("lib = ctypes.CDLL(path)\nlib.Gone()", True),
        ("lib = ctypes.CDLL(path)\nlib.Gone.argtypes = []", True),
        ("lib = ctypes.CDLL(path)\nfunction = lib.Gone", True),
        ("ctypes.CDLL(path).Gone()", True),
        ("lib = ctypes.CDLL(path)\nlib['Gone']()", True),
        (
            "class A:\n def a(self): self.c = ctypes.CDLL(path)\n def f(self): self.c.Gone()",
            True,
        ),
        ("def load():\n global lib\n lib = ctypes.CDLL(path)\ndef f(): lib.Gone()", True),
        ("lib = ctypes.CDLL(path)\nif hasattr(lib, 'Gone'): lib.Gone()", False),
        ("lib = ctypes.CDLL(path)\ntry: lib.Gone()\nexcept AttributeError: pass", False),
        ("lib = ctypes.CDLL(path)\nlib.helper = print\nlib.helper(lib._name, lib._handle)", False),
        ("lib = ctypes.CDLL(path)\nlib.malloc(1)", False),
        ("lib = ctypes.CDLL(path)\ndef f(lib): lib.Gone()", False),
        ("lib = ctypes.CDLL(path)\ndef f(all):\n for lib in all: lib.Gone()", False),
        ("lib = ctypes.CDLL(path)\n# lib.Gone()\n'lib.Gone()'", False),
        ("def api(): return Wrapper(ctypes.CDLL(path))\nlib = api()\nlib.Gone()", False),
        ("cuda = ctypes.CDLL('libcuda.so.1')\ncuda.cuInit(0)", False),
        ("lib = ctypes.CDLL(path)\nprint 'another Python', lib.Gone()", False),
    ],
)
def test_which_uses_of_a_handle_count(tree, code, fails):
    tree.library("p/lib/libxg.so", f"{INTERFACE}\n{PLAIN}")
    tree.write("p/__init__.py", OPEN + code)
    assert [each.rule for each in audit(wheel(tree)).findings] == ["ctypes-symbol"] * fails
