from conan import ConanFile
from conan.tools.cmake import CMake, CMakeToolchain
from conan.tools.files import copy, get


class Libyaml(ConanFile):
    name = "libyaml"
    version = "0.2.5"
    user = "buildkit"
    license = "MIT"
    package_type = "shared-library"
    settings = "os", "arch", "compiler", "build_type"

    def configure(self) -> None:
        self.settings.rm_safe("compiler.libcxx")
        self.settings.rm_safe("compiler.cppstd")

    def source(self) -> None:
        urls = [f"https://github.com/yaml/libyaml/archive/{self.version}.tar.gz"]
        for mirror in self.conf.get("user.buildkit:apt_mirrors", default=[]):
            urls.append(f"{mirror}/pool/main/liby/libyaml/libyaml_{self.version}.orig.tar.gz")
        sha256 = "fa240dbf262be053f3898006d502d514936c818e422afdcf33921c63bed9bf2e"
        get(self, urls, sha256=sha256, strip_root=True)

    def generate(self) -> None:
        toolchain = CMakeToolchain(self)
        toolchain.cache_variables["BUILD_SHARED_LIBS"] = True
        toolchain.cache_variables["CMAKE_POLICY_VERSION_MINIMUM"] = "3.5"  # it asks for 3.0
        toolchain.generate()

    def build(self) -> None:
        cmake = CMake(self)
        cmake.configure()
        cmake.build(target="yaml")

    def package(self) -> None:
        copy(self, "License", self.source_folder, f"{self.package_folder}/licenses")
        copy(self, "include/yaml.h", self.source_folder, self.package_folder)
        copy(self, "libyaml.so", self.build_folder, f"{self.package_folder}/lib")

    def package_info(self) -> None:
        self.cpp_info.libs = ["yaml"]
        self.cpp_info.set_property("cmake_file_name", "yaml")
        self.cpp_info.set_property("cmake_target_name", "yaml")
        self.cpp_info.set_property("pkg_config_name", "yaml-0.1")
