from conan import ConanFile
from conan.tools.cmake import CMake, CMakeToolchain
from conan.tools.files import copy, get, replace_in_file, rmdir


class Libxslt(ConanFile):
    name = "libxslt"
    version = "1.1.45"
    user = "buildkit"
    license = "MIT"
    package_type = "shared-library"
    settings = "os", "arch", "compiler", "build_type"
    generators = "CMakeDeps"

    def configure(self) -> None:
        self.settings.rm_safe("compiler.libcxx")
        self.settings.rm_safe("compiler.cppstd")

    def requirements(self) -> None:
        self.requires("libxml2/2.15.4@buildkit", transitive_headers=True, transitive_libs=True)

    def source(self) -> None:
        urls = [f"https://download.gnome.org/sources/libxslt/1.1/libxslt-{self.version}.tar.xz"]
        for mirror in self.conf.get("user.buildkit:apt_mirrors", default=[]):
            urls.append(f"{mirror}/pool/main/libx/libxslt/libxslt_{self.version}.orig.tar.xz")
        sha256 = "9acfe68419c4d06a45c550321b3212762d92f41465062ca4ea19e632ee5d216e"
        get(self, urls, sha256=sha256, strip_root=True)

    def generate(self) -> None:
        toolchain = CMakeToolchain(self)
        for name in ("PROGRAMS", "PYTHON", "TESTS"):
            toolchain.cache_variables[f"LIBXSLT_WITH_{name}"] = False
        toolchain.cache_variables["CMAKE_SKIP_RPATH"] = True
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
        script = f"{self.package_folder}/bin/xslt-config"  # which is run through a link
        replace_in_file(self, script, '"$0"', '"$(readlink -f "$0")"')

    def package_info(self) -> None:
        self.cpp_info.set_property("cmake_file_name", "LibXslt")
        self.cpp_info.set_property("pkg_config_name", "libxslt-all")
        for name, needed in {"xslt": "libxml2::libxml2", "exslt": "xslt"}.items():
            library = self.cpp_info.components[name]
            library.libs, library.requires = [name], [needed]
            library.set_property("cmake_target_name", f"LibXslt::Lib{name.title()}")
            library.set_property("pkg_config_name", f"lib{name}")
