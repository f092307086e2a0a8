"""Tiny projects, written on demand."""

import shutil
import sys
import zlib
from hashlib import sha256
from pathlib import Path
from textwrap import dedent

PYPROJECT = """
    [build-system]
    requires = ["scikit-build-core>=0.11"]
    build-backend = "scikit_build_core.build"

    [project]
    name = "tiny"
    version = "1.0"
"""

# A C library that the package loads on import: the quickest thing that can be built.
C_PROJECT = {
    "pyproject.toml": PYPROJECT,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(tiny C)
        set(ANSWER 42 CACHE STRING "")
        add_library(tiny SHARED tiny.c)
        target_compile_definitions(tiny PRIVATE ANSWER=${ANSWER})
        install(TARGETS tiny DESTINATION tiny)
    """,
    "tiny.c": "int answer(void) { return ANSWER; }\n",
    "tiny/__init__.py": """
        import ctypes, os
        answer = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libtiny.so")).answer
    """,
}

# An extension module with C++17, threads, exceptions, OpenMP and a Conan dependency.
CXX_PROJECT = {
    "pyproject.toml": PYPROJECT,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(tiny CXX)
        set(CMAKE_CXX_STANDARD 17)
        find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
        find_package(Threads REQUIRED)
        find_package(OpenMP REQUIRED)
        find_package(tinydep REQUIRED)
        Python_add_library(_tiny MODULE WITH_SOABI tiny.cpp)
        target_link_libraries(_tiny PRIVATE Threads::Threads OpenMP::OpenMP_CXX tinydep::tinydep)
        install(TARGETS _tiny DESTINATION tiny)
    """,
    "tiny.cpp": """
        #include <Python.h>
        #include <dlfcn.h>
        #include <filesystem>
        #include <stdexcept>
        #include <thread>
        #include <tinydep.h>

        static PyObject* report(PyObject*, PyObject*) {
            std::string caught;
            std::thread([&] {
                try { throw std::runtime_error(std::filesystem::path("/a/thrown.txt").stem()); }
                catch (const std::exception& error) { caught = error.what(); }
            }).join();
            int threads = (int) NULL;  // which musl's own NULL forbids
            #pragma omp parallel num_threads(3) reduction(+ : threads)
            threads += dlsym(RTLD_DEFAULT, "malloc") != nullptr;
            return Py_BuildValue("sii", caught.c_str(), threads, tinydep_glibc_minor());
        }
        static PyMethodDef methods[] = {{"report", report, METH_NOARGS, nullptr}, {}};
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_tiny", nullptr, -1, methods};
        PyMODINIT_FUNC PyInit__tiny() { return PyModule_Create(&definition); }
    """,
    "tiny/__init__.py": "from ._tiny import report\n",
    "conanfile.txt": "[requires]\ntinydep/1.0\n",
}

# It reports the glibc headers that it was compiled against.
CONAN_DEPENDENCY = {
    "conanfile.py": """
        from conan import ConanFile
        from conan.tools.cmake import CMake

        class Dependency(ConanFile):
            name, version = "tinydep", "1.0"
            package_type = "static-library"
            settings = "os", "arch", "compiler", "build_type"
            generators = "CMakeToolchain"
            exports_sources = "CMakeLists.txt", "tinydep.*"

            def build(self):
                cmake = CMake(self)
                cmake.configure()
                cmake.build()

            def package(self):
                CMake(self).install()

            def package_info(self):
                self.cpp_info.libs = ["tinydep"]
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(tinydep CXX)
        add_library(tinydep STATIC tinydep.cpp)
        install(TARGETS tinydep)
        install(FILES tinydep.h DESTINATION include)
    """,
    "tinydep.h": "int tinydep_glibc_minor();\n",
    "tinydep.cpp": """
        #include <features.h>
        #ifndef __GLIBC__
        #define __GLIBC_MINOR__ 0
        #endif
        int tinydep_glibc_minor() { return __GLIBC_MINOR__; }
    """,
}

# `on_gpu()` gives 42, or else CUDA's error number, negated.
CUDA_PROJECT = {
    "pyproject.toml": PYPROJECT,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(tiny CUDA)
        add_library(tiny SHARED tiny.cu)
        install(TARGETS tiny DESTINATION tiny)
    """,
    "tiny.cu": """
        #include <features.h>
        __global__ void fill(int* value) { *value = 42; }
        extern "C" int glibc_minor() { return __GLIBC_MINOR__; }
        extern "C" int host_compiler() { return __GNUC__; }
        extern "C" int on_gpu() {
            int *value, result = 0;
            if (cudaError_t error = cudaMalloc(&value, sizeof result)) return -error;
            fill<<<1, 1>>>(value);
            if (cudaError_t error = cudaGetLastError()) return -error;
            cudaMemcpy(&result, value, sizeof result, cudaMemcpyDeviceToHost);
            return result;
        }
    """,
    "tiny/__init__.py": """
        import ctypes, os
        library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libtiny.so"))
    """,
}

THIS_PYTHON = "{}.{}".format(*sys.version_info)


def write_tree(folder: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"), "utf-8")
    return folder


def write_cxx_project(folder: Path) -> Path:
    write_tree(folder / "conan/tinydep", CONAN_DEPENDENCY)
    return write_tree(folder, CXX_PROJECT)


def snapshot(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_recipe(folder: Path, project: dict[str, str], files: dict[str, str]) -> dict[str, str]:
    """A recipe in folder/recipe that pins the project's sdist. Returns how to fetch that.

    The version is unique, since downloads are kept by name and version.
    """
    version = f"1.{zlib.crc32(str(folder).encode())}"
    top = f"tiny-{version}"
    write_tree(folder / top, project | {"PKG-INFO": f"Name: tiny\nVersion: {version}\n"})
    sdist = Path(shutil.make_archive(folder / "index" / top, "gztar", folder, top))
    release = f'\n[versions."{version}"]\nsha256 = "{sha256(sdist.read_bytes()).hexdigest()}"\n'
    files = files | {"recipe.toml": 'name = "tiny"\n' + dedent(files.get("recipe.toml", ""))}
    files["recipe.toml"] += release
    write_tree(folder / "recipe", {k: v.replace("@VERSION@", version) for k, v in files.items()})
    return {"PIP_FIND_LINKS": str(folder / "index")}
