from conan import ConanFile
from conan.tools.cmake import CMake, CMakeToolchain
from conan.tools.files import copy, get

_OFF = ("ENABLE_STATIC", "WITH_TESTS", "WITH_TOOLS", "WITH_TURBOJPEG")


class LibjpegTurbo(ConanFile):
    """libjpeg. It has SIMD on aarch64 only, since that for x86_64 takes an assembler."""

    name = "libjpeg-turbo"
    version = "3.1.3"
    user = "buildkit"
    license = "IJG AND BSD-3-Clause AND Zlib"
    package_type = "shared-library"
    settings = "os", "arch", "compiler", "build_type"

    def configure(self) -> None:
        self.settings.rm_safe("compiler.libcxx")
        self.settings.rm_safe("compiler.cppstd")

    def source(self) -> None:
        urls = [f"https://github.com/{self.name}/{self.name}/archive/{self.version}.tar.gz"]
        for mirror in self.conf.get("user.buildkit:apt_mirrors", default=[]):
            urls.append(
                f"{mirror}/pool/main/libj/{self.name}/{self.name}_{self.version}.orig.tar.gz"
            )
        sha256 = "3a13a5ba767dc8264bc40b185e41368a80d5d5f945944d1dbaa4b2fb0099f4e5"
        get(self, urls, sha256=sha256, strip_root=True)

    def generate(self) -> None:
        toolchain = CMakeToolchain(self)
        toolchain.cache_variables.update(dict.fromkeys(_OFF, False))
        toolchain.cache_variables["WITH_SIMD"] = self.settings.arch == "armv8"
        toolchain.cache_variables["CMAKE_SKIP_RPATH"] = True
        toolchain.blocks.remove("output_dirs")  # its own GNUInstallDirs fails on them
        toolchain.generate()

    def build(self) -> None:
        cmake = CMake(self)
        cmake.configure()
        cmake.build(target="jpeg")

    def package(self) -> None:
        source, package = self.source_folder, self.package_folder
        for text in ("LICENSE.md", "README.ijg"):
            copy(self, text, source, f"{package}/licenses")
        for header in ("jerror.h", "jmorecfg.h", "jpeglib.h"):
            copy(self, header, f"{source}/src", f"{package}/include")
        copy(self, "jconfig.h", self.build_folder, f"{package}/include")
        copy(self, "libjpeg.so*", self.build_folder, f"{package}/lib")

    def package_info(self) -> None:
        self.cpp_info.libs = ["jpeg"]
        self.cpp_info.set_property("cmake_file_name", "JPEG")
        self.cpp_info.set_property("cmake_target_name", "JPEG::JPEG")
        self.cpp_info.set_property("pkg_config_name", "libjpeg")
