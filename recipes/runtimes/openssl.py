import os

from conan import ConanFile
from conan.tools.build import build_jobs
from conan.tools.files import copy, replace_in_file
from runtime_sources import EXPORTS, fetch, keep_licence, processor

_OFF = (
    *("shared", "module", "tests", "makedepend"),
    # Alpine's own OpenSSL lacks these too.
    *("async", "comp", "ec2m", "idea", "mdc2", "seed"),
    # Protocols and hardware that neither Python nor libpq can use.
    *("afalgeng", "cmp", "padlockeng", "ts"),
)
_PARTS = (
    *("Configur", "VERSION.dat", "LICENSE.txt", "build.info", "config", "e_os.h"),
    *("crypto/", "engines/", "external/", "include/", "providers/", "ssl/", "util/"),
)


class OpenSSL(ConanFile):
    """Static OpenSSL for musl. Every Python links it, and recipes/conan/openssl copies it."""

    name = "openssl"
    license = "Apache-2.0"
    settings = "os", "arch"
    exports = EXPORTS

    def source(self) -> None:
        fetch(self, "openssl", str(self.version), _PARTS)
        # It would record the compiler's command line, with the paths of the build machine.
        recorded = '"$(CC) $(LIB_CFLAGS) $(CPPFLAGS_Q)"'
        replace_in_file(self, "openssl/crypto/build.info", recorded, '"cc"')
        # Configure would spend seconds on the programs and the manual's thousand pages.
        replace_in_file(
            self, "openssl/build.info", "apps util tools fuzz providers doc", "util providers"
        )

    def build(self) -> None:
        # The folders are Alpine's. -O1 is enough, since the ciphers and hashes are assembly.
        self.run(
            f"{os.environ['PERL']} Configure linux-{processor(self)} -fPIC -O1 -w --prefix=/usr "
            f"--libdir=lib --openssldir=/etc/ssl {' '.join(f'no-{each}' for each in _OFF)} "
            f"&& make -s -j{build_jobs(self)} build_libs",
            cwd="openssl",
        )

    def package(self) -> None:
        built = f"{self.build_folder}/openssl"
        copy(self, "include/openssl/*.h", built, self.package_folder)
        for library in ("libssl.a", "libcrypto.a"):
            copy(self, library, built, f"{self.package_folder}/lib")
        keep_licence(self, "openssl", "LICENSE.txt")
