from pathlib import Path

from conan import ConanFile
from conan.tools.files import copy, get, replace_in_file
from conan.tools.gnu import Autotools

_OPTIONS = (
    *("--with-ssl=openssl", "--without-icu", "--without-readline", "--without-zlib"),
    *(
        "--disable-rpath",
        "--sysconfdir=/etc/postgresql",
        "--with-system-tzdata=/usr/share/zoneinfo",
    ),
    # Only the server needs these two, but configure insists on them and on Bison's version.
    *("BISON=echo bison GNU Bison 3.8", "FLEX=true"),
)
# `make` alone would also compile the two helper libraries for the server and for programs.
_STEPS = (
    "-C src/include/catalog generated-headers",
    "-C src/backend/utils ../../../src/include/utils/header-stamp",
    "-C src/port libpgport_shlib.a",
    "-C src/common libpgcommon_shlib.a",
    "-C src/interfaces/libpq SHLIB_PREREQS= all-shared-lib",
)
_HEADERS = {
    "src/interfaces/libpq": ("libpq-fe.h", "libpq-events.h"),
    "src/include": ("postgres_ext.h", "libpq/libpq-fs.h", "pg_config.h", "pg_config_[em]*.h"),
}
# The real one is a program for the target, and knows only the folders that it was built for.
_PG_CONFIG = """#!/bin/sh
prefix=$(dirname "$(dirname "$(readlink -f "$0")")")
for option; do
    case $option in
        --includedir | --includedir-server | --pkgincludedir) echo "$prefix/include" ;;
        --libdir | --pkglibdir) echo "$prefix/lib" ;;
        --bindir) echo "$prefix/bin" ;;
        --cflags | --cppflags | --ldflags | --libs) echo ;;
        --version) echo "PostgreSQL VERSION" ;;
        *) echo "pg_config: invalid argument: $option" >&2 && exit 1 ;;
    esac
done
"""


class Libpq(ConanFile):
    """PostgreSQL's client library, with TLS and a pg_config. It has no Kerberos or LDAP."""

    name = "libpq"
    version = "17.12"
    user = "buildkit"
    license = "PostgreSQL"
    package_type = "shared-library"
    settings = "os", "arch", "compiler", "build_type"
    generators = "AutotoolsDeps", "AutotoolsToolchain"

    def configure(self) -> None:
        self.settings.rm_safe("compiler.libcxx")
        self.settings.rm_safe("compiler.cppstd")

    def requirements(self) -> None:
        self.requires("openssl/3.0.20@buildkit", options={"shared": True})

    def source(self) -> None:
        version = self.version
        urls = [f"https://ftp.postgresql.org/pub/source/v{version}/postgresql-{version}.tar.bz2"]
        for mirror in self.conf.get("user.buildkit:apt_mirrors", default=[]):
            urls.append(f"{mirror}/pool/main/p/postgresql-17/postgresql-17_{version}.orig.tar.bz2")
        sha256 = "9cf136a703d8ee2f83465c43be4e9e8e7930c82b0bfba13be7e2537be769ac55"
        get(self, urls, sha256=sha256, strip_root=True)
        # Where Alpine's and Debian's servers put their sockets.
        socket = "DEFAULT_PGSOCKET_DIR  "
        manual = "src/include/pg_config_manual.h"
        replace_in_file(self, manual, f'{socket}"/tmp"', f'{socket}"/run/postgresql"')

    def build(self) -> None:
        autotools = Autotools(self)
        autotools.configure(args=list(_OPTIONS))
        for step in _STEPS:
            autotools.make(args=["-s", step])

    def package(self) -> None:
        built, package = Path(self.build_folder), Path(self.package_folder)
        copy(self, "COPYRIGHT", built, package / "licenses")
        copy(self, "libpq.so*", built / "src/interfaces/libpq", package / "lib")
        for folder, headers in _HEADERS.items():
            for header in headers:
                copy(self, header, built / folder, package / "include")
        (script := package / "bin/pg_config").parent.mkdir()
        script.write_text(_PG_CONFIG.replace("VERSION", str(self.version)))
        script.chmod(0o755)

    def package_info(self) -> None:
        self.cpp_info.libs = ["pq"]
        self.cpp_info.set_property("cmake_file_name", "PostgreSQL")
        self.cpp_info.set_property("cmake_target_name", "PostgreSQL::PostgreSQL")
