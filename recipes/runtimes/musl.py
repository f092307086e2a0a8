import os
from pathlib import Path

from conan import ConanFile
from conan.tools.build import build_jobs
from conan.tools.files import copy
from runtime_sources import EXPORTS, fetch, keep_licence, processor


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
        soname = f"libc.musl-{processor(self)}.so.1"
        # With -fPIC, one set of objects serves both libraries. The soname is Alpine's.
        self.run(
            "./configure --prefix=/usr --syslibdir=/lib --disable-wrapper CFLAGS=-fPIC "
            f"LDFLAGS=-Wl,-soname,{soname}",
            cwd="musl",
        )
        self.run(f"{make} install DESTDIR={root}", cwd="musl")
        loader = Path(root, f"lib/ld-musl-{processor(self)}.so.1")
        loader.unlink()  # its link is absolute
        loader.symlink_to("../usr/lib/libc.so")
        Path(root, "usr/lib", soname).symlink_to("libc.so")

        compiler = f"{os.environ['CC']} --sysroot={root} -mmusl -static-libgcc -fPIC"
        self.run(f"CC='{compiler}' CFLAGS=-O2 ./configure --prefix=/usr", cwd="zlib")
        self.run(f"{make} install DESTDIR={root} LDCONFIG=true", cwd="zlib")

    def package(self) -> None:
        copy(self, "COPYRIGHT", f"{self.source_folder}/musl", f"{self.package_folder}/licenses")
        keep_licence(self, "zlib", "LICENSE")
