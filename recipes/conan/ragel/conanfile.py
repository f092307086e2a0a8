from conan import ConanFile
from conan.tools.files import copy, get
from conan.tools.gnu import Autotools, AutotoolsToolchain


class Ragel(ConanFile):
    name = "ragel"
    version = "6.10"
    user = "buildkit"
    license = "GPL-2.0-or-later"
    package_type = "application"
    settings = "os", "arch", "compiler", "build_type"

    def source(self) -> None:
        urls = [f"https://www.colm.net/files/ragel/ragel-{self.version}.tar.gz"]
        for mirror in self.conf.get("user.buildkit:apt_mirrors", default=[]):
            for part in ("main", "universe"):  # Ubuntu has it in the second
                urls.append(f"{mirror}/pool/{part}/r/ragel/ragel_{self.version}.orig.tar.gz")
        sha256 = "5f156edb65d20b856d638dd9ee2dfb43285914d9aa2b6ec779dac0270cd56c3f"
        get(self, urls, sha256=sha256, strip_root=True)

    def generate(self) -> None:
        toolchain = AutotoolsToolchain(self)
        # It is C++98, and runs for a fraction of a second, so optimising it is wasted time.
        toolchain.extra_cxxflags += ["-std=gnu++98", "-O0"]
        toolchain.generate()

    def build(self) -> None:
        autotools = Autotools(self)
        autotools.configure()
        autotools.make(args=["-C", "ragel"])

    def package(self) -> None:
        copy(self, "COPYING", self.source_folder, f"{self.package_folder}/licenses")
        copy(self, "ragel", f"{self.build_folder}/ragel", f"{self.package_folder}/bin")

    def package_info(self) -> None:
        self.cpp_info.includedirs = []
        self.cpp_info.libdirs = []
