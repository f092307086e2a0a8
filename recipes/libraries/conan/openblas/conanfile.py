from conan import ConanFile
from conan.errors import ConanException, ConanInvalidConfiguration
from conan.tools.build import build_jobs
from conan.tools.files import copy, get, rmdir
from conan.tools.gnu import AutotoolsToolchain

_MAKE = (
    # It picks among these kernels as it loads.
    "make -s TARGET=PRESCOTT DYNAMIC_ARCH=1 DYNAMIC_LIST='HASWELL SKYLAKEX' BINARY=64 CROSS=1 "
    # Its probes must run on this machine, which static programs do.
    'HOSTCC="$CC $CFLAGS $LDFLAGS -static" '
    "USE_THREAD=1 NUM_THREADS=64 NO_AFFINITY=1 NO_STATIC=1 NOFORTRAN=1 NO_LAPACK=1 "
    # Not all of its rules use CFLAGS.
    'CC="$CC $CFLAGS $LDFLAGS"'
)


class OpenBLAS(ConanFile):
    """BLAS and CBLAS. Debian's copy of the source has no LAPACK, so neither copy builds it."""

    name = "openblas"
    version = "0.3.29"
    user = "buildkit"
    license = "BSD-3-Clause"
    package_type = "shared-library"
    settings = "os", "arch", "compiler", "build_type"

    def configure(self) -> None:
        self.settings.rm_safe("compiler.libcxx")
        self.settings.rm_safe("compiler.cppstd")

    def validate(self) -> None:
        if self.settings.arch != "x86_64":
            raise ConanInvalidConfiguration("buildkit builds OpenBLAS only for x86_64.")

    def source(self) -> None:
        release = f"v{self.version}/OpenBLAS-{self.version}.tar.gz"
        try:
            url = f"https://github.com/OpenMathLib/OpenBLAS/releases/download/{release}"
            sha256 = "38240eee1b29e2bde47ebb5d61160207dc68668a54cac62c076bb5032013b1eb"
            get(self, url, sha256=sha256, strip_root=True)
        except ConanException:
            if not (mirrors := self.conf.get("user.buildkit:apt_mirrors", default=[])):
                raise
            name = f"o/openblas/openblas_{self.version}+ds.orig.tar.xz"
            sha256 = "eb691e2cff83799400da22aa6ab93ebaa346ad317fea578b7ae119e226ce1b01"
            urls = [f"{it}/pool/{part}/{name}" for it in mirrors for part in ("main", "universe")]
            get(self, urls, sha256=sha256, strip_root=True)

    def generate(self) -> None:
        AutotoolsToolchain(self).generate()

    def build(self) -> None:
        self.run(f"{_MAKE} -j{build_jobs(self)} shared")

    def package(self) -> None:
        self.run(f"{_MAKE} -C {self.build_folder} install PREFIX={self.package_folder}")
        for folder in ("bin", "lib/cmake", "lib/pkgconfig"):
            rmdir(self, f"{self.package_folder}/{folder}")
        copy(self, "LICENSE", self.source_folder, f"{self.package_folder}/licenses")

    def package_info(self) -> None:
        self.cpp_info.libs = ["openblas"]
        self.cpp_info.set_property("cmake_file_name", "OpenBLAS")
        self.cpp_info.set_property("cmake_target_name", "OpenBLAS::OpenBLAS")
