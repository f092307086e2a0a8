"""A stand-in for Deeplearning4j's tree, with libnd4j's CMake interface and its traps."""

import subprocess

from tests.support.nd4j_modules import modules
from tests.support.projects import CUDA_PROJECT, write_tree

CLONED = {"flatbuffers": "", "cpu_features": ".cpu_features", "onednn": ".onednn"}

# It declares a CMake that CMake 4 refuses, and its clone step erases the folder.
DOWNLOAD = """
    cmake_minimum_required(VERSION 2.8.2)
    project(download NONE)
    include(ExternalProject)
    ExternalProject_Add(@NAME@
      # GIT_REPOSITORY https://old.invalid/@NAME@.git
      GIT_REPOSITORY https://git.invalid/@NAME@.git
      GIT_TAG v1
      SOURCE_DIR "${CMAKE_BINARY_DIR}/@NAME@-src"
      CONFIGURE_COMMAND "" BUILD_COMMAND "" INSTALL_COMMAND "")
"""

TOP = """
    cmake_minimum_required(VERSION 3.15)
    project(libnd4j)
    set(CMAKE_CXX_STANDARD 11)
    set(FLATBUFFERS_PATH "${CMAKE_BINARY_DIR}/flatbuffers-src")
    set(CMAKE_INSTALL_PREFIX "$ENV{ND4J_HOME}/nowhere" CACHE PATH "" FORCE)
    set(CMAKE_CXX_FLAGS_RELEASE "-O3 -fPIC -D_RELEASE=true")
    include_directories(/usr/include /usr/local/include include "${CMAKE_BINARY_DIR}/include")
    include_directories(include/memory)
    link_directories(/usr/local/lib /usr/lib /lib)

    function(clone name file)
      configure_file(${file} ${name}-download/CMakeLists.txt)
      foreach(arguments "-G;${CMAKE_GENERATOR};." "--build;.")
        execute_process(COMMAND ${CMAKE_COMMAND} ${arguments} RESULT_VARIABLE failed
                        WORKING_DIRECTORY "${CMAKE_BINARY_DIR}/${name}-download")
        if(failed)
          message(FATAL_ERROR "Cannot get ${name}")
        endif()
      endforeach()
      add_subdirectory("${CMAKE_BINARY_DIR}/${name}-src" ${name}-build EXCLUDE_FROM_ALL)
      include_directories("${CMAKE_BINARY_DIR}/${name}-src/include")
    endfunction()

    clone(flatbuffers CMakeLists.txt.in)
    if(SD_CPU)
      clone(cpu_features CMakeLists.txt.cpu_features.in)
      find_package(OpenMP REQUIRED)
      string(APPEND CMAKE_CXX_FLAGS " ${OpenMP_CXX_FLAGS}")
      if(NOT EXISTS "${OPENBLAS_PATH}/include/openblas_config.h")
        message(FATAL_ERROR "No OpenBLAS")
      endif()
      include_directories("${OPENBLAS_PATH}/include")
      link_directories("${OPENBLAS_PATH}" "${OPENBLAS_PATH}/lib")
      set(LIBRARIES openblas cpu_features)
    endif()
    if(HELPERS_onednn STREQUAL "ON")
      clone(onednn CMakeLists.txt.onednn.in)
      list(APPEND LIBRARIES onednn)
      set(HAVE_ONEDNN 1)
    endif()
    if(SD_CUDA)
      enable_language(CUDA)
      find_package(CUDA)
      include("${CMAKE_SOURCE_DIR}/cmake/@ARCHITECTURES@")
      set(LIBRARIES ${CUDA_LIBRARIES} ${CUDA_cublas_LIBRARY} ${CUDA_cusolver_LIBRARY})
    endif()
    if(HELPERS_cudnn STREQUAL "ON")
      find_path(CUDNN_INCLUDE cudnn.h HINTS ${CUDNN_ROOT_DIR} PATH_SUFFIXES include REQUIRED)
      find_library(CUDNN cudnn HINTS ${CUDNN_ROOT_DIR} PATH_SUFFIXES lib lib64 REQUIRED)
      list(APPEND LIBRARIES ${CUDNN})
      set(HAVE_CUDNN 1)
    endif()
    configure_file(include/config.h.in include/config.h)
    add_subdirectory(blas)
"""

BLAS = """
    if(SD_EXTENSION STREQUAL "avx2")
      string(APPEND CMAKE_CXX_FLAGS " -mavx2 -mfma -mf16c -mprefetchwt1")
    else()
      string(APPEND CMAKE_CXX_FLAGS " -march=${SD_ARCH}")
    endif()
    file(WRITE "${OP_OUTPUT_FILE}" "#define SD_ALL_OPS 1\\n")
    add_definitions("-DTOOLS=\\"${CMAKE_COMMAND}\\"")
    file(GLOB_RECURSE SOURCES ../include/*.cpp)
    if(SD_CPU)
      add_library(samediff_obj OBJECT ${SOURCES})
    elseif(SD_CUDA AND CUDA_FOUND)
      string(APPEND CMAKE_CUDA_FLAGS " -w -Xfatbin -compress-all -Xcompiler=-fPIC")
      add_library(samediff_obj OBJECT ${SOURCES} ../include/legacy/kernel.cu)
      target_compile_definitions(samediff_obj PRIVATE SD_CUDA)
    else()
      return()
    endif()
    add_library(${SD_LIBRARY_NAME} SHARED $<TARGET_OBJECTS:samediff_obj>)
    target_link_options(${SD_LIBRARY_NAME} PRIVATE -Wl,--no-as-needed -Wl,-rpath,$ORIGIN/)
    target_link_libraries(${SD_LIBRARY_NAME} ${LIBRARIES})
"""

OLDER_ARCHITECTURES = """
    if(COMPUTE MATCHES "^[0-9]+$")
      set(flags "-gencode arch=compute_${COMPUTE},code=sm_${COMPUTE}")
    else()
      CUDA_SELECT_NVCC_ARCH_FLAGS(flags "${COMPUTE}")
      list(JOIN flags " " flags)
    endif()
    string(APPEND CMAKE_CUDA_FLAGS " --cudart=static ${flags}")
"""

NEWER_ARCHITECTURES = """
    string(REPLACE "," ";" wanted "${COMPUTE}")
    string(REPLACE "." "" wanted "${wanted}")
    list(FILTER wanted INCLUDE REGEX "^[0-9][0-9]$")
    if(NOT wanted)
      set(wanted 86)
    endif()
    list(TRANSFORM wanted REPLACE ".+" "-gencode arch=compute_\\\\0,code=sm_\\\\0")
    list(JOIN wanted " " flags)
    set(CMAKE_CUDA_FLAGS "--cudart=shared ${flags}")
    set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
    set(CUDA_LIBRARIES ${CUDA_CUDART_LIBRARY})
"""

CONFIG = """
    #cmakedefine HAVE_ONEDNN
    #cmakedefine HAVE_CUDNN
    #cmakedefine OPENBLAS_PATH "@OPENBLAS_PATH@"
    #cmakedefine FLATBUFFERS_PATH "@FLATBUFFERS_PATH@"
"""

HEADER = """
    #include <Workspace.h>
    #include <config.h>
    #include <flatbuffers.h>
    extern "C" const char* buildInfo();
    extern "C" double dot(int n, double* x);
"""

OPS = {
    "CustomOperations.h": """
        #pragma once
        #include <string>
        #ifdef OWN_SETTING
        #define SETTING_WAS_SEEN
        #endif
    """,
    "generic/add.cpp": """
        #include <ops/declarable/CustomOperations.h>
        extern "C" const char* tools() { return TOOLS; }
    """,
    "generic/odd.cpp": """
        #define OWN_SETTING
        #include <ops/declarable/CustomOperations.h>
        #ifndef SETTING_WAS_SEEN
        #error The header was read too early
        #endif
    """,
}

NATIVE_OPS = """
    #include <generated/include_ops.h>
    #include <legacy/NativeOps.h>
    #include <string>
    #ifndef SD_CUDA
    #include <cblas.h>
    #include <omp.h>
    extern "C" double dot(int n, double* x) { return cblas_ddot(n, x, 1, x, 1); }
    extern "C" int ompGetMaxThreads() {
        int threads = 0;
        #pragma omp parallel reduction(+ : threads)
        threads++;
        return threads;
    }
    #endif

    const char* buildInfo() {
        static const std::string info = std::string("GCC: " __VERSION__)
            + " glibc 2." + std::to_string(__GLIBC_MINOR__)
    #ifndef __OPTIMIZE__
            + " unoptimised"
    #endif
    #ifdef HAVE_ONEDNN
            + " HAVE_ONEDNN"
    #endif
    #ifdef HAVE_CUDNN
            + " HAVE_CUDNN"
    #endif
            ;
        return info.c_str();
    }
    extern "C" bool isMinimalRequirementsMet() { return true; }
    extern "C" int binaryLevel() {
    #if defined(SD_CUDA)
        return 0;
    #elif defined(__AVX512F__)
        return 3;
    #elif defined(__AVX2__)
        return 2;
    #else
        return 1;
    #endif
    }
"""


def write_deeplearning4j(folder, *, newer=False):
    file = "CudaConfiguration.cmake" if newer else "architectures.cmake"
    files = {
        "CMakeLists.txt": TOP.replace("@ARCHITECTURES@", file),
        f"cmake/{file}": NEWER_ARCHITECTURES if newer else OLDER_ARCHITECTURES,
        "blas/CMakeLists.txt": BLAS,
        "include/config.h.in": CONFIG,
        "include/legacy/NativeOps.h": HEADER,
        "include/memory/Workspace.h": "\n",
        "include/legacy/NativeOps.cpp": NATIVE_OPS,
        "include/legacy/kernel.cu": "#include <curand.h>\n#include <string>\n"
        + CUDA_PROJECT["tiny.cu"],
        **{f"include/ops/declarable/{name}": text for name, text in OPS.items()},
        **{f"CMakeLists.txt{s}.in": DOWNLOAD.replace("@NAME@", name) for name, s in CLONED.items()},
    }
    write_tree(folder / "libnd4j", files)
    return write_tree(folder, modules("12.9" if newer else "11.6"))


def write_repositories(folder):
    """What it clones. Returns the git settings with which a user leads to such copies."""
    for name in CLONED:
        files = {
            "CMakeLists.txt": f"add_library({name} STATIC {name}.c)\n",
            f"{name}.c": f"int {name}(void) {{ return 1; }}\n",
            f"include/{name}.h": "\n",
        }
        git = ["git", "-C", write_tree(folder / f"{name}.git", files)]
        git += ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", name], ["tag", "v1"]):
            subprocess.run([*git, *arguments], check=True)
    return {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{folder}/.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://git.invalid/",
    }
