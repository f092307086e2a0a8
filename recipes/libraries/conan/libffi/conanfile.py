import shutil

from conan import ConanFile
from conan.tools.files import copy, get
from conan.tools.gnu import Autotools, AutotoolsToolchain

_OFF = ("builddir", "docs", "exec-static-tramp", "multi-os-directory", "static")


class Libffi(ConanFile):
    name = "libffi"
    version = "3.4.4"
    user = "buildkit"
    license = "MIT"
    package_type = "shared-library"
    settings = "os", "arch", "compiler", "build_type"

    def configure(self) -> None:
        self.settings.rm_safe("compiler.libcxx")
        self.settings.rm_safe("compiler.cppstd")

    def source(self) -> None:
        release = f"v{self.version}/libffi-{self.version}.tar.gz"
        urls = [f"https://github.com/libffi/libffi/releases/download/{release}"]
        for mirror in self.conf.get("user.buildkit:apt_mirrors", default=[]):
            urls.append(f"{mirror}/pool/main/libf/libffi/libffi_{self.version}.orig.tar.gz")
        sha256 = "d66c56ad259a82cf2a9dfc408b32bf5da52371500b84745f7fb8b645712df676"
        get(self, urls, sha256=sha256, strip_root=True)

    def generate(self) -> None:
        toolchain = AutotoolsToolchain(self)
        # It calls open_temp_exec_file with no declaration.
        toolchain.extra_cflags.append("-Wno-implicit-function-declaration")
        toolchain.generate()

    def build(self) -> None:
        # libtool drops clang's --target from a link, unless it is part of the compiler's command.
        flags = [it for it in self.conf.get("tools.build:cflags", []) if it.startswith("--target=")]
        cc = " ".join([self.conf.get("tools.build:compiler_executables")["c"], *flags])
        autotools = Autotools(self)
        autotools.configure(args=[f"CC={cc}", "CXX=no", *(f"--disable-{each}" for each in _OFF)])
        autotools.make()

    def package(self) -> None:
        copy(self, "LICENSE", self.source_folder, f"{self.package_folder}/licenses")
        copy(self, "libffi.so*", f"{self.build_folder}/.libs", f"{self.package_folder}/lib")
        copy(self, "include/ffi.h", self.build_folder, self.package_folder)
        shutil.copy(f"{self.build_folder}/include/ffitarget.h", f"{self.package_folder}/include")

    def package_info(self) -> None:
        self.cpp_info.libs = ["ffi"]
