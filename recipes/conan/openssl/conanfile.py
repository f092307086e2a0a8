import shutil
from pathlib import Path

from conan import ConanFile
from conan.tools.build import build_jobs
from conan.tools.files import copy, get, replace_in_file
from conan.tools.gnu import AutotoolsToolchain

_TARGETS = {"x86_64": "linux-x86_64", "armv8": "linux-aarch64"}
_PREBUILT = "user.buildkit:musl_openssl"


class OpenSSL(ConanFile):
    """OpenSSL's libraries. For musl, buildkit passes in those that it has built for Python."""

    name = "openssl"
    version = "3.0.20"
    user = "buildkit"
    license = "Apache-2.0"
    package_type = "library"
    settings = "os", "arch", "compiler", "build_type"
    options = {"shared": [True, False]}  # noqa: RUF012
    default_options = {"shared": False}  # noqa: RUF012

    def configure(self) -> None:
        self.settings.rm_safe("compiler.libcxx")
        self.settings.rm_safe("compiler.cppstd")

    def package_id(self) -> None:
        if prebuilt := self.conf.get(_PREBUILT):  # its folder is named for what it was built from
            self.info.conf.define(_PREBUILT, Path(prebuilt).name)

    def source(self) -> None:
        release = f"openssl-{self.version}"
        urls = [f"https://github.com/openssl/openssl/releases/download/{release}/{release}.tar.gz"]
        for mirror in self.conf.get("user.buildkit:apt_mirrors", default=[]):
            urls.append(f"{mirror}/pool/main/o/openssl/openssl_{self.version}.orig.tar.gz")
        sha256 = "c80a01dfc70ece4dc21168932c37739042d404d46ccc81a5986dd75314ecda6f"
        get(self, urls, sha256=sha256, strip_root=True)
        # It would record the compiler's command line, with the paths of the build machine.
        replace_in_file(self, "crypto/build.info", '"$(CC) $(LIB_CFLAGS) $(CPPFLAGS_Q)"', '"cc"')
        # Configure would spend seconds on the programs and the manual's thousand pages.
        replace_in_file(self, "build.info", "apps util tools fuzz providers doc", "util providers")

    def generate(self) -> None:
        AutotoolsToolchain(self).generate()

    def build(self) -> None:
        if prebuilt := self.conf.get(_PREBUILT):
            shutil.copytree(f"{prebuilt}/include", "include", dirs_exist_ok=True)
            shutil.copytree(f"{prebuilt}/lib", ".", dirs_exist_ok=True)
        else:
            self._compile()
        if self.options.shared:  # from the same objects
            for name, needed in {"crypto": "", "ssl": "libcrypto.so"}.items():
                self.run(
                    f"$CC $CFLAGS $LDFLAGS -shared -o lib{name}.so.3 -Wl,-soname,lib{name}.so.3 "
                    f"-Wl,-Bsymbolic,-z,nodelete,--whole-archive lib{name}.a "
                    f"-Wl,--no-whole-archive {needed} -ldl -pthread "
                    f"&& ln -s lib{name}.so.3 lib{name}.so"
                )

    def _compile(self) -> None:
        # The folders are compiled in, so they are the target's and not Conan's.
        self.run(
            f"perl Configure {_TARGETS[str(self.settings.arch)]} no-shared no-module no-tests "
            "no-makedepend -fPIC -O3 --prefix=/usr --libdir=lib --openssldir=/etc/ssl"
        )
        self.run(f"make -j{build_jobs(self)} build_libs")

    def package(self) -> None:
        copy(self, "LICENSE.txt", self.source_folder, f"{self.package_folder}/licenses")
        copy(self, "include/openssl/*.h", self.build_folder, self.package_folder)
        ending = ".so*" if self.options.shared else ".a"
        for library in ("libssl", "libcrypto"):
            copy(self, library + ending, self.build_folder, f"{self.package_folder}/lib")

    def package_info(self) -> None:
        self.cpp_info.set_property("cmake_file_name", "OpenSSL")
        self.cpp_info.set_property("cmake_target_name", "openssl::openssl")
        crypto, ssl = self.cpp_info.components["crypto"], self.cpp_info.components["ssl"]
        crypto.set_property("cmake_target_name", "OpenSSL::Crypto")
        crypto.set_property("pkg_config_name", "libcrypto")
        crypto.libs, crypto.system_libs = ["crypto"], ["dl", "pthread", "rt"]
        ssl.set_property("cmake_target_name", "OpenSSL::SSL")
        ssl.set_property("pkg_config_name", "libssl")
        ssl.libs, ssl.requires = ["ssl"], ["crypto"]
