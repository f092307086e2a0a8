import os
from pathlib import Path

from conan import ConanFile
from conan.tools.build import build_jobs
from conan.tools.files import copy
from runtime_sources import EXPORTS, fetch


class Musl(ConanFile):
    """What every musllinux system has, as a sysroot: musl and zlib."""

    name = "musl"
    license = "MIT AND Zlib"
    settings = "os", "arch"
    exports = EXPORTS

    def source(self) -> None:
        fetch(self, "musl", str(self.version))
        fetch(self, "zlib")

    def build(self) -> None:
        make, root = f"make -s -j{build_jobs(self)}", self.package_folder
        # With -fPIC, one set of objects serves both libraries. The soname is Alpine's.
        self.run(
            "./configure --prefix=/usr --syslibdir=/lib --disable-wrapper CFLAGS=-fPIC "
            "LDFLAGS=-Wl,-soname,libc.musl-x86_64.so.1",
            cwd="musl",
        )
        self.run(f"{make} install DESTDIR={root}", cwd="musl")
        (loader := Path(root, "lib/ld-musl-x86_64.so.1")).unlink()  # its link is absolute
        loader.symlink_to("../usr/lib/libc.so")
        Path(root, "usr/lib/libc.musl-x86_64.so.1").symlink_to("libc.so")

        compiler = f"{os.environ['CC']} --sysroot={root} -mmusl -static-libgcc -fPIC"
        self.run(f"CC='{compiler}' CFLAGS=-O2 ./configure --prefix=/usr", cwd="zlib")
        self.run(f"{make} install DESTDIR={root} LDCONFIG=true", cwd="zlib")

    def package(self) -> None:
        copy(self, "COPYRIGHT", f"{self.source_folder}/musl", f"{self.package_folder}/licenses")
