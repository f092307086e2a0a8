import os
import shutil
from pathlib import Path

from conan import ConanFile
from conan.tools.build import build_jobs
from conan.tools.files import replace_in_file
from runtime_sources import EXPORTS, fetch, keep_licence, machines, processor, without_paths

_ANSWERS = (
    "ac_cv_file__dev_ptmx=yes ac_cv_file__dev_ptc=no ac_cv_buggy_getaddrinfo=no "
    # These came with musl 1.2.5, and the same Python is to run on older ones.
    "ac_cv_func_preadv2=no ac_cv_func_pwritev2=no"
)
_THREAD_STACK = "-Wl,-z,stack-size=1048576"  # as in Alpine's own Python
# So that these copies never meet those in a wheel.
_HIDDEN = "-Wl,--exclude-libs,libssl.a:libcrypto.a:libffi.a:libsqlite3.a:libbz2.a:liblzma.a"
_REQUIRED = ("_bz2", "_ctypes", "_hashlib", "_lzma", "_sqlite3", "_ssl", "zlib")
_NOT_BUILT = ("xxlimited", "xxlimited_35", "xxsubtype", "ossaudiodev")
_UNUSED = ("test", "idlelib", "tkinter", "turtledemo", "lib2to3", "ensurepip", "__pycache__")


class CPython(ConanFile):
    """A Python for musl, to test wheels on and to bundle.

    The variables OPENSSL and LIBRARIES name the packages whose static libraries it links.
    """

    name = "cpython"
    license = "PSF-2.0"
    settings = "os", "arch"
    exports = EXPORTS

    @property
    def _short(self) -> str:
        return ".".join(str(self.version).split(".")[:2])

    def source(self) -> None:
        fetch(self, "cpython", str(self.version))
        # The compiler would answer for glibc.
        replace_in_file(self, "cpython/configure", "$CC --print-multiarch", "true")
        if Path("cpython/setup.py").exists():  # it would take the build machine's headers
            replace_in_file(self, "cpython/setup.py", "self.add_multiarch_paths()", "pass")

    def build(self) -> None:
        if (guess := Path("cpython/Misc/platform_triplet.c")).exists():  # gcc's headers mislead it
            guess.write_text(f"#undef linux\nPLATFORM_TRIPLET={processor(self)}-linux-musl\n")
        static = (
            f"{self.build_folder}/static"  # Python records its flags, and this folder goes away
        )
        for name in ("OPENSSL", "LIBRARIES"):
            shutil.copytree(os.environ[name], static, dirs_exist_ok=True)
        skipped = " ".join(f"py_cv_module_{each}=n/a" for each in _NOT_BUILT)
        # Python 3.11 takes the suffix of extension modules from --build.
        self.run(
            f"./configure {machines(self)} --prefix=/python --disable-test-modules "
            f"--without-ensurepip --with-build-python={os.environ['BUILD_PYTHON']} "
            f"--with-pkg-config=no --with-openssl={static} --enable-loadable-sqlite-extensions "
            f"{_ANSWERS} {skipped} OPT='-O1 -DNDEBUG -w' CPPFLAGS=-I{static}/include "
            f"LDFLAGS='-L{static}/lib {_THREAD_STACK}' LDFLAGS_NODIST={_HIDDEN} "
            f"CFLAGS_NODIST='{without_paths(self)}' "
            f"&& make -s -j{build_jobs(self)} python sharedmods",
            cwd="cpython",
        )

    def package(self) -> None:
        # `make install` would spend most of a minute compiling the test suite three times.
        built, prefix = Path(self.build_folder, "cpython"), Path(self.package_folder)
        library = prefix / f"lib/python{self._short}"
        shutil.copytree(built / "Lib", library, ignore=shutil.ignore_patterns(*_UNUSED))
        (library / "lib-dynload").mkdir()
        for made in (built / (built / "pybuilddir.txt").read_text().strip()).iterdir():
            if made.is_file():
                shutil.copy(made, library / "lib-dynload" if made.suffix == ".so" else library)
        for module in _REQUIRED:  # Python's build only mentions a module that it lacks
            next(library.glob(f"lib-dynload/{module}.cpython-*-{processor(self)}-linux-musl.so"))
        keep_licence(self, "cpython", "LICENSE", "Doc/license.rst")
        shutil.copytree(built / "Include", headers := prefix / f"include/python{self._short}")
        shutil.copy(built / "pyconfig.h", headers)
        (prefix / "bin").mkdir()
        shutil.copy(built / "python", prefix / f"bin/python{self._short}")
        # CMake's FindPython insists on a library, even for a project that never links it.
        shutil.copy(built / f"libpython{self._short}.a", prefix / "lib")
        compile_all = "-m compileall -q --invalidation-mode=unchecked-hash"
        self.run(f"{os.environ['BUILD_PYTHON']} {compile_all} -s {prefix} -p /python {library}")
