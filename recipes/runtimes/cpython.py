import os
import shutil
from pathlib import Path

from conan import ConanFile
from conan.tools.build import build_jobs
from conan.tools.files import replace_in_file
from runtime_sources import EXPORTS, fetch

# Different from the target, or configure would run what it compiles. Python 3.11 takes the
# suffix of extension modules from this one.
_MACHINES = "--build=x86_64-build-linux-musl --host=x86_64-pc-linux-musl"
_ANSWERS = (
    "ac_cv_file__dev_ptmx=yes ac_cv_file__dev_ptc=no ac_cv_buggy_getaddrinfo=no "
    # These came with musl 1.2.5, and the same Python is to run on older ones.
    "ac_cv_func_preadv2=no ac_cv_func_pwritev2=no"
)
_THREAD_STACK = "-Wl,-z,stack-size=1048576"  # as in Alpine's own Python
_UNUSED = ("test", "idlelib", "tkinter", "turtledemo", "lib2to3", "ensurepip", "__pycache__")


class CPython(ConanFile):
    """A Python to test musl wheels on. It has ctypes and zlib; no ssl, sqlite3, bz2 or lzma."""

    name = "cpython"
    license = "PSF-2.0 AND MIT"
    settings = "os", "arch"
    exports = EXPORTS

    @property
    def _short(self) -> str:
        return ".".join(str(self.version).split(".")[:2])

    def source(self) -> None:
        fetch(self, "cpython", str(self.version))
        fetch(self, "libffi")
        # The compiler would answer for glibc.
        replace_in_file(self, "cpython/configure", "$CC --print-multiarch", "true")
        if (guess := Path("cpython/Misc/platform_triplet.c")).exists():  # gcc's headers mislead it
            guess.write_text("#undef linux\nPLATFORM_TRIPLET=x86_64-linux-musl\n")
        if Path("cpython/setup.py").exists():  # it would take the build machine's headers
            replace_in_file(self, "cpython/setup.py", "self.add_multiarch_paths()", "pass")

    def build(self) -> None:
        make, ffi = f"make -s -j{build_jobs(self)}", f"{self.build_folder}/ffi"
        self.run(
            f"./configure {_MACHINES} --prefix={ffi} --disable-shared --with-pic --disable-docs "
            "--disable-multi-os-directory --disable-exec-static-tramp --disable-builddir CXX=no "
            f"&& {make} install",
            cwd="libffi",
        )
        self.run(
            f"./configure {_MACHINES} --prefix=/python --disable-test-modules --without-ensurepip "
            f"--with-build-python={os.environ['BUILD_PYTHON']} --with-pkg-config=no {_ANSWERS} "
            f"OPT='-O1 -DNDEBUG -w' CPPFLAGS=-I{ffi}/include "
            f"LDFLAGS='-L{ffi}/lib {_THREAD_STACK}' && {make}",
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
        for module in ("_ctypes", "zlib"):  # Python's build only mentions a module that it lacks
            next((library / "lib-dynload").glob(f"{module}.cpython-*-x86_64-linux-musl.so"))
        shutil.copytree(built / "Include", headers := prefix / f"include/python{self._short}")
        shutil.copy(built / "pyconfig.h", headers)
        (prefix / "bin").mkdir()
        shutil.copy(built / "python", prefix / f"bin/python{self._short}")
        # CMake's FindPython insists on a library, even for a project that never links it.
        shutil.copy(built / f"libpython{self._short}.a", prefix / "lib")
        compile_all = "-m compileall -q --invalidation-mode=unchecked-hash"
        self.run(f"{os.environ['BUILD_PYTHON']} {compile_all} -s {prefix} -p /python {library}")
