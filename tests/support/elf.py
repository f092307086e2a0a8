"""Tiny binaries, compiled on demand, and the real loaders to try them on."""

import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

GCC, GXX, MUSL, AARCH64 = "gcc", "g++", "musl-gcc", "aarch64-linux-gnu-gcc"
PT_LOAD, PT_DYNAMIC, PT_NOTE, PT_GNU_STACK = 1, 2, 4, 0x6474E551
RPATH, RUNPATH = "-Wl,--disable-new-dtags,-rpath,", "-Wl,--enable-new-dtags,-rpath,"

PLAIN = '#include <stdio.h>\nint greet(void) { return puts("hello"); }'
MAIN = "int main(void) { return 0; }"
NEEDS_GLIBC_2_34 = '#include <dlfcn.h>\nvoid *open_it(void) { return dlopen("x", RTLD_NOW); }'
OPENMP = "#include <omp.h>\nint threads(void) { return omp_get_max_threads(); }"

_OPENER = r"""
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **paths) {
    for (int i = 1; i < count; i++)
        if (!dlopen(paths[i], RTLD_NOW)) return puts(dlerror()), 1;
    return 0;
}
"""
_SEGMENT = struct.Struct("<II6Q")
_SEGMENT_FIELDS = ("type", "flags", "offset", "address", "physical", "size", "memory", "align")


def tool(*argv, stdin=None):
    assert shutil.which(argv[0]), f"the tests need {argv[0]}"
    done = subprocess.run(list(map(str, argv)), input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def module(name="core", before="", first=""):
    """An empty extension module that needs no headers. `first` runs when it is imported."""
    return f"""
        {before}
        #ifdef __cplusplus
        extern "C" {{
        #endif
        void *PyModuleDef_Init(void *);
        static void *definition[13] = {{(void *)1, 0, 0, 0, 0, (void *)"{name}"}};
        void *PyInit_{name}(void) {{ {first}; return PyModuleDef_Init(definition); }}
        #ifdef __cplusplus
        }}
        #endif
    """


def calling(symbol):
    """A module that refers to `symbol` with no version, as a prebuilt static library leaves it."""
    return module(before=f"void {symbol}(void); void use(void) {{ {symbol}(); }}")


def complaint_of_python(code, *trees):
    """The last line of the error that this Python gives, with the trees on its path."""
    env = {"PYTHONPATH": ":".join(str(each.root) for each in trees)}
    done = subprocess.run([sys.executable, "-BSc", code], env=env, capture_output=True, text=True)
    return done.stderr.strip().rpartition("\n")[2]


class Tree:
    """A folder of generated files, to audit as it is or to pack."""

    def __init__(self, root):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)

    def write(self, name, content):
        path = self._place(name)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def program(self, name, source=MAIN, *flags, cc=GCC):
        path = self._place(name)
        language = "c++" if cc == GXX else "c"
        compile_stdin = ["-x", language, "-", "-x", "none"]
        tool(cc, *compile_stdin, "-o", path, "-Wl,--no-as-needed", *flags, stdin=source)
        return path

    def library(self, name, source=PLAIN, *flags, cc=GCC):
        """Its soname is its file name, and any libraries among `flags` become its needs."""
        soname = f"-Wl,-soname,{Path(name).name}"
        return self.program(name, source, "-shared", "-fPIC", soname, *flags, cc=cc)

    def _place(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "tree")


@pytest.fixture
def outside(tmp_path):
    """For libraries that the build machine has, and the wheel does not."""
    return Tree(tmp_path / "outside")


@pytest.fixture(scope="session")
def dlopen(tmp_path_factory):
    """Open libraries with the real loader of `cc`'s libc, and return its complaint, if any."""
    folder = Tree(tmp_path_factory.mktemp("openers"))
    openers = {cc: folder.program(cc, _OPENER, cc=cc) for cc in (GCC, MUSL)}

    def run(*paths, cc=GCC, cwd="/"):
        argv = [openers[cc], *paths]
        done = subprocess.run(argv, capture_output=True, text=True, env={}, cwd=cwd)
        return done.stdout.strip() or (f"exit code {done.returncode}" if done.returncode else "")

    return run


def segments(path):
    """The program headers of a 64-bit little-endian file, by their offset in it."""
    raw = path.read_bytes()
    start, count = struct.unpack_from("<32xQ16xH", raw)
    places = range(start, start + count * _SEGMENT.size, _SEGMENT.size)
    return {
        at: dict(zip(_SEGMENT_FIELDS, _SEGMENT.unpack_from(raw, at), strict=True)) for at in places
    }


def edit_segment(path, segment_type, **changes):
    """Change the last program header of a type."""
    at, fields = [item for item in segments(path).items() if item[1]["type"] == segment_type][-1]
    overwrite(path, at, _SEGMENT.pack(*(fields | changes).values()))


def edit_dynamic(path, tag, value):
    [dynamic] = [each for each in segments(path).values() if each["type"] == PT_DYNAMIC]
    raw = path.read_bytes()
    places = range(dynamic["offset"], dynamic["offset"] + dynamic["size"], 16)
    at = next(at for at in places if struct.unpack_from("<Q", raw, at)[0] == tag)
    overwrite(path, at + 8, struct.pack("<Q", value))


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def remove_section_headers(path):
    overwrite(path, 0x28, bytes(8))
    overwrite(path, 0x3C, bytes(4))
