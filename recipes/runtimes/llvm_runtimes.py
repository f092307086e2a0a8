import os
import shlex
import sys

from conan import ConanFile
from conan.tools.build import build_jobs
from conan.tools.files import copy, replace_in_file
from runtime_sources import EXPORTS, fetch, processor, without_paths

_PARTS = (
    *("cmake/", "runtimes/", "llvm/cmake/", "llvm/utils/llvm-lit/", "libunwind/", "libcxxabi/"),
    *("libcxx/CMake", "libcxx/cmake/", "libcxx/include/", "libcxx/lib/", "libcxx/modules/"),
    *("libcxx/src/", "libcxx/utils/", "libcxx/vendor/", "openmp/", "LICENSE.TXT"),
)
_OFF = (
    *("LIBCXX_ENABLE_SHARED", "LIBCXXABI_ENABLE_SHARED", "LIBUNWIND_ENABLE_SHARED"),
    *("LLVM_INCLUDE_TESTS", "LIBCXX_INCLUDE_TESTS", "LIBCXX_INCLUDE_BENCHMARKS"),
    *("LIBCXX_INCLUDE_DOCS", "LIBUNWIND_INCLUDE_DOCS", "LIBCXX_INSTALL_MODULES"),
    *("LIBCXX_ENABLE_TIME_ZONE_DATABASE", "LIBCXX_HAS_ATOMIC_LIB", "LIBCXX_HAS_GCC_S_LIB"),
    "LIBCXXABI_HAS_CXA_THREAD_ATEXIT_IMPL",  # glibc's
    *("OPENMP_ENABLE_LIBOMPTARGET", "OPENMP_ENABLE_OMPT_TOOLS", "LIBOMP_OMPT_SUPPORT"),
    *("LIBOMP_OMPD_SUPPORT", "LIBOMP_USE_ITT_NOTIFY", "LIBOMP_USE_VERSION_SYMBOLS"),
    "LIBOMP_INSTALL_ALIASES",
)
_ON = (
    *("LIBCXX_HAS_MUSL_LIBC", "LIBCXX_USE_COMPILER_RT", "LIBCXXABI_USE_COMPILER_RT"),
    *("LIBUNWIND_USE_COMPILER_RT", "CMAKE_POSITION_INDEPENDENT_CODE"),
    "LIBCXX_ENABLE_STATIC_ABI_LIBRARY",
    # Hidden, so that the copy in one wheel never meets that in another.
    *("LIBCXX_HERMETIC_STATIC_LIBRARY", "LIBCXXABI_HERMETIC_STATIC_LIBRARY"),
    "LIBUNWIND_HIDE_SYMBOLS",
)


class LlvmRuntimes(ConanFile):
    """A static C++ library and unwinder, and a shared OpenMP runtime, for clang on musl."""

    name = "llvm-runtimes"
    license = "Apache-2.0 WITH LLVM-exception"
    settings = "os", "arch"
    exports = EXPORTS

    def source(self) -> None:
        fetch(self, "llvm", str(self.version), _PARTS)
        # Each wheel bundles its own copy, and the second in a process would abort it.
        replace_in_file(
            self,
            "llvm/openmp/runtime/src/kmp_runtime.cpp",
            "if (!__kmp_str_match_true(duplicate_ok)) {",
            "if (__kmp_str_match_false(duplicate_ok)) {",
        )

    def build(self) -> None:
        flags = f"{os.environ['CFLAGS']} {without_paths(self)}"
        settings = {
            **dict.fromkeys(_OFF, "OFF"),
            **dict.fromkeys(_ON, "ON"),
            "CMAKE_BUILD_TYPE": "Release",
            "Python3_EXECUTABLE": sys.executable,
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": processor(self),
            "CMAKE_INSTALL_PREFIX": f"{self.package_folder}/usr",
            "CMAKE_C_FLAGS": flags,
            "CMAKE_ASM_FLAGS": flags,
            "CMAKE_CXX_FLAGS": f"{flags} -nostdlib++",
            "CMAKE_CXX_FLAGS_RELEASE": "-O2 -DNDEBUG",
            # By name, so that one library catches the exceptions of another with its own copy.
            "LIBCXX_TYPEINFO_COMPARISON_IMPLEMENTATION": "2",
            "LLVM_ENABLE_RUNTIMES": "libunwind;libcxxabi;libcxx",
        }
        self._make("runtimes", settings)
        # It needs C++ headers, and nothing of the library.
        settings["CMAKE_CXX_FLAGS"] += f" -isystem {self.package_folder}/usr/include/c++/v1"
        settings["CMAKE_CXX_FLAGS"] += f" -ffile-prefix-map={self.package_folder}=sysroot"
        self._make("openmp", settings)

    def _make(self, part: str, settings: dict[str, str]) -> None:
        defines = [f"-D{key}={value}" for key, value in settings.items()]
        self.run(shlex.join(["cmake", "-GNinja", f"-Sllvm/{part}", f"-B{part}", *defines]))
        self.run(f"ninja -C {part} -j{build_jobs(self)} install")

    def package(self) -> None:
        copy(self, "LICENSE.TXT", f"{self.source_folder}/llvm", f"{self.package_folder}/licenses")
