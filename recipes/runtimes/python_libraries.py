import os
import shutil
from pathlib import Path

from conan import ConanFile
from conan.tools.build import build_jobs
from conan.tools.files import copy
from runtime_sources import EXPORTS, fetch, keep_licence, machines, without_paths

_SQLITE_FEATURES = ("FTS4", "FTS3_PARENTHESIS", "FTS5", "MATH_FUNCTIONS", "RTREE")
# What its configure would find. Without them it waits for a lock in whole seconds, for one.
_SQLITE_HAS = ("FDATASYNC", "GMTIME_R", "ISNAN", "LOCALTIME_R", "USLEEP")
_LICENCES = {"libffi": "LICENSE", "sqlite": "BLESSING", "bzip2": "LICENSE", "xz": "COPYING.0BSD"}


class PythonLibraries(ConanFile):
    """The static libraries behind ctypes, sqlite3, bz2 and lzma, which all Pythons share.

    The variables BUILD_CC and TCLSH name a compiler and a tclsh for the build machine.
    """

    name = "python-libraries"
    license = "MIT AND blessing AND bzip2-1.0.6 AND 0BSD"
    settings = "os", "arch"
    exports = EXPORTS

    def source(self) -> None:
        for name in ("libffi", "sqlite", "bzip2", "xz"):
            fetch(self, name)

    def build(self) -> None:
        make, flags = f"make -s -j{build_jobs(self)}", f"-fPIC -w {without_paths(self)}"
        self.run(
            f"./configure {machines(self)} --prefix={self.package_folder} --disable-shared "
            "--disable-docs --disable-multi-os-directory --disable-exec-static-tramp "
            f"--disable-builddir CXX=no CFLAGS='-O2 {flags}' && {make} install",
            cwd="libffi",
        )
        self.run(f"{make} -e libbz2.a CFLAGS='-O2 {flags}'", cwd="bzip2")
        self.run(
            f"cmake -GNinja -Bbuild -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_C_FLAGS='-O2 {flags}' "
            "-DCMAKE_BUILD_TYPE=None -DCMAKE_AR=$AR -DCMAKE_RANLIB=$RANLIB -DXZ_NLS=OFF "
            "-DXZ_THREADS=no -DXZ_SANDBOX=no -DXZ_DOC=OFF -DBUILD_TESTING=OFF "
            f"-DCMAKE_C_FLAGS_NONE=-DNDEBUG && ninja -C build -j{build_jobs(self)} liblzma",
            cwd="xz",
        )
        if not Path("sqlite/sqlite3.c").exists():  # Debian has the files that it is made from
            self.run(
                f"PATH={Path(os.environ['TCLSH']).parent}:$PATH "
                f'{make} -f Makefile.linux-gcc TOP=. OPTS= BCC="$BUILD_CC" sqlite3.c',
                cwd="sqlite",
            )
        defines = [f"-DSQLITE_ENABLE_{each}" for each in _SQLITE_FEATURES]
        defines += [f"-DHAVE_{each}" for each in _SQLITE_HAS]
        self.run(
            f"$CC -O1 {flags} {' '.join(defines)} -c sqlite3.c && $AR rcs libsqlite3.a sqlite3.o",
            cwd="sqlite",
        )

    def package(self) -> None:
        built, package = Path(self.build_folder), Path(self.package_folder)
        for library in ("bzip2/libbz2.a", "xz/build/liblzma.a", "sqlite/libsqlite3.a"):
            shutil.copy(built / library, package / "lib")
        for header in ("bzip2/bzlib.h", "sqlite/sqlite3.h"):
            shutil.copy(built / header, package / "include")
        copy(self, "*.h", built / "xz/src/liblzma/api", package / "include")
        # SQLite's release has no licence file, only the comment at the top of each source.
        blessing = (built / "sqlite/sqlite3.h").read_text().partition("*****")[0]
        (built / "sqlite/BLESSING").write_text(blessing)
        for name, text in _LICENCES.items():
            keep_licence(self, name, text)
