from conan import ConanFile
from conan.errors import ConanException
from conan.tools.cmake import CMake, CMakeToolchain
from conan.tools.files import copy, get, replace_in_file, rmdir

_FEATURES = {"PROGRAMS": False, "TESTS": False, "SCHEMATRON": True, "ZLIB": True}


class Libxml2(ConanFile):
    name = "libxml2"
    version = "2.15.4"
    user = "buildkit"
    license = "MIT"
    package_type = "shared-library"
    settings = "os", "arch", "compiler", "build_type"

    def configure(self) -> None:
        self.settings.rm_safe("compiler.libcxx")
        self.settings.rm_safe("compiler.cppstd")

    def source(self) -> None:
        try:
            url = f"https://download.gnome.org/sources/libxml2/2.15/libxml2-{self.version}.tar.xz"
            sha256 = "98087fd181d9070724f3fbc65c7377db03038eb92bd882374daff44940138821"
            get(self, url, sha256=sha256, strip_root=True)
        except ConanException:
            if not (mirrors := self.conf.get("user.buildkit:apt_mirrors", default=[])):
                raise
            name = f"pool/main/libx/libxml2/libxml2_{self.version}+dfsg.orig.tar.xz"
            sha256 = "5868d20db42ee21e4881bc53050c7fa226286a277cb3d0543f76b81f7571e934"
            get(self, [f"{each}/{name}" for each in mirrors], sha256=sha256, strip_root=True)

    def generate(self) -> None:
        toolchain = CMakeToolchain(self)
        for name, wanted in _FEATURES.items():
            toolchain.cache_variables[f"LIBXML2_WITH_{name}"] = wanted
        toolchain.cache_variables["CMAKE_INSTALL_SYSCONFDIR"] = "/etc"  # for the target's catalogs
        toolchain.generate()

    def build(self) -> None:
        cmake = CMake(self)
        cmake.configure()
        cmake.build()

    def package(self) -> None:
        CMake(self).install()
        for folder in ("share", "lib/cmake", "lib/pkgconfig"):
            rmdir(self, f"{self.package_folder}/{folder}")
        copy(self, "Copyright", self.source_folder, f"{self.package_folder}/licenses")
        script = f"{self.package_folder}/bin/xml2-config"  # which is copied, and run through a link
        replace_in_file(self, script, self.package_folder, '$(dirname "$(readlink -f "$0")")/..')

    def package_info(self) -> None:
        self.cpp_info.libs = ["xml2"]
        self.cpp_info.includedirs = ["include/libxml2"]
        self.cpp_info.set_property("cmake_file_name", "LibXml2")
        self.cpp_info.set_property("cmake_target_name", "LibXml2::LibXml2")
        self.cpp_info.set_property("pkg_config_name", "libxml-2.0")
