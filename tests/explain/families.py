"""Messages by cause, in the words of the programs that print them.

After ` => ` come words that the finding must hold, with `; ` between them.
"""
# ruff: noqa: E501

_MESSAGES = {
    "missing-library": r"""
        ImportError: libGL.so.1: cannot open shared object file: No such file or directory => libgl1; -headless
        ImportError: libnsl.so.1: cannot open shared object file: No such file or directory => dnf install libnsl
        ImportError: libcrypt.so.1: cannot open shared object file: No such file or directory => libxcrypt-compat
        ImportError: /s/_core.abi3.so: libfoo.so.1: cannot open shared object file: No such file or directory => libfoo.so.1
        ImportError: libshared.cpython-311-x86_64-linux-gnu.so: cannot open shared object file: No such file or directory
        ImportError: /build/libfoo.so: cannot open shared object file: No such file or directory => if that file exists
        OSError: /s/_core.abi3.so: cannot open shared object file: No such file or directory => if that file exists
        ImportError: libpython3.9.so.1.0: cannot open shared object file: No such file or directory => Python::Module
        Exception: Cannot find lightgbm library file in following paths: => --force-reinstall
        ValueError: Cannot repair wheel, because required library "libtbb.so.12" could not be located => libtbb.so.12
    """,
    "damaged-elf": r"""
        UnsatisfiedLinkError: /tmp/librank9.so: /tmp/librank9.so: ELF file's phentsize not the expected size => Maven; /tmp/librank9.so
        OSError: /a/b.so: ELF file version does not match current one => /a/b.so
        ImportError: /a/b.so: object file has no loadable segments
        ImportError: /a/b.so: nonzero padding in e_ident
        ImportError: /a/b.so: unsupported version 0 of Verneed record
        ImportError: /a/b.so: unexpected PLT reloc type 0x00
        Inconsistency detected by ld.so: dl-version.c: 205: _dl_check_map_versions: Assertion `needed != NULL' failed! => version table
    """,
    "wrong-cpu": r"""
        ImportError: /var/task/rank/_core.abi3.so: cannot open shared object file: No such file or directory => /var/task/rank/_core.abi3.so; another processor
        Unable to import module 'app': /opt/python/x/_x.cpython-312-x86_64-linux-gnu.so: cannot open shared object file: No such file or directory => uname -m
        ImportError: /s/libtorrent.cpython-311-aarch64-linux-gnu.so: cannot open shared object file: No such file or directory
        ImportError: /s/cv2/cv2.so: cannot open shared object file: No such file or directory => /s/cv2/cv2.so
        ImportError('/s/cv2/cv2.so: cannot open shared object file: No such file or directory')
        UnsatisfiedLinkError: /tmp/librank.so: /tmp/librank.so: cannot open shared object file: No such file or directory => /tmp/librank.so
        ImportError: /a/b.so: ELF file OS ABI invalid => /a/b.so
        ImportError: /a/b.so: ELF file ABI version invalid
        ImportError: /a/b.so: ELF file data encoding not little-endian
        clang: error: unsupported option '-msse2' for target 'aarch64-linux-gnu'
        clang: error: unknown argument: '-mfpmath=sse'
        bash: ./solver: cannot execute binary file: Exec format error => ./solver
        OSError: [Errno 8] Exec format error: '/app/bin/solver' => uname -m
        ImportError: Error loading shared library /a/b.so: Exec format error => /a/b.so; musllinux
        Error relocating /a/b.so: unsupported relocation type 1026
        UnsatisfiedLinkError: /tmp/librank.so: /tmp/librank.so: cannot open shared object file: No such file or directory (Possible cause: can't load AMD 64 .so on a AARCH64 platform) => for AMD 64,; on AARCH64; /tmp/librank.so
        /tmp/a.so: cannot open shared object file: No such file or directory (Possible cause: can't load AMD 64-bit .so on a Power PC 64 LE-bit platform) => on Power PC 64 LE
        /tmp/a.so: cannot open shared object file: No such file or directory (Possible cause: endianness mismatch)
        SnappyError: [FAILED_TO_LOAD_NATIVE_LIBRARY] no native library is found for os.name=Linux and os.arch=riscv64
        UnsatisfiedLinkError: Unsupported OS/arch, cannot find /linux/aarch64/libzstd-jni.so
        g++: error: unrecognized command-line option '-msse4.2' => -msse4.2; x86
        ld: libz.a: error adding symbols: file in wrong format
        ld: a.o: Relocations in generic ELF (EM: 62)
        ld.lld: error: a.o is incompatible with elf64-x86-64
        ld.lld: error: a.o is incompatible with aarch64linux
    """,
    "dlopen-refused": r"""
        OSError: /a/tool: cannot dynamically load position-independent executable => /a/tool
        OSError: /a/b.so: shared object cannot be dlopen()ed
        OSError: /a/b.so: only ET_DYN and ET_EXEC can be loaded
    """,
    "noexec-mount": r"""
        UnsatisfiedLinkError: /tmp/librank.so: /tmp/librank.so: failed to map segment from shared object: Operation not permitted => noexec; java.io.tmpdir
        ImportError: /scratch/a.so: failed to map segment from shared object => /scratch/a.so
    """,
    "missing-interpreter": r"""
        bash: ./tool: /lib/ld-linux.so.2: bad ELF interpreter: No such file or directory => /lib/ld-linux.so.2
        qemu-x86_64: Could not open '/lib64/ld-linux-x86-64.so.2': No such file or directory => --platform
    """,
    "static-tls": "ImportError: dlopen: cannot load any more object with static TLS => LD_PRELOAD",
    "page-size": "<jemalloc>: Unsupported system page size => lg-page",
    "cpu-level": r"""
        Fatal glibc error: CPU does not support x86-64-v2
        The TensorFlow library was compiled to use AVX instructions, but these aren't available on your machine.
        RuntimeError: NumPy was built with baseline optimizations:
        RuntimeError: This version of jaxlib was built using AVX instructions, which your CPU does not support.
        process didn't exit successfully (signal: 4, SIGILL)
        Process finished with exit code 132
        a.h:9:1: error: inlining failed in call to 'always_inline' '_mm256_add_ps': target specific option mismatch => -mavx2
        a.c:3:9: error: always_inline function '_mm_crc32_u8' requires target feature 'crc32'
        error: cannot repair "a.whl" to "manylinux_2_28_x86_64" ABI because it depends on unsupported ISA extensions. => -march
    """,
    "python-abi": r"""
        ImportError: /opt/rank/_core.abi3.so: undefined symbol: PyType_GetName => PyType_GetName; another version of Python
        ImportError: /a/b.so: undefined symbol: _PyGen_Send => _PyGen_Send
        ImportError: Error relocating /a/b.so: _Py_FalseStruct: symbol not found => /a/b.so
        ImportError: Python version mismatch: module was compiled for Python 3.10, but the interpreter version is incompatible: 3.12.3 (main) => 3.10; 3.12.3
        ImportError: Module use of python38.dll conflicts with this version of Python.
        ImportError: bad magic number in 'rank': b'\x03\xf3'
        AssertionError: SRE module mismatch => PYTHONPATH
    """,
    "glibc-too-new": r"""
        ImportError: /s/_core.abi3.so: undefined symbol: __isoc23_strtoull => glibc 2.38
        ImportError: /s/a.so: undefined symbol: getrandom => glibc 2.25
        rand.c:(.text+0x1f): undefined reference to `getrandom' => glibc 2.25
        ld.lld: error: undefined symbol: __isoc23_sscanf => glibc 2.38
        ld: /lib/libm.so.6: unknown type [0x13] section `.relr.dyn' => binutils
        auditwheel: error: cannot repair "rank-1.0.whl" to "manylinux2014_x86_64" ABI because of the presence of too-recent versioned symbols. => buildkit audit rank-1.0.whl
        Caused by: Error ensuring manylinux_2_17 compliance
        Caused by: Your library is not manylinux_2_17 compliant because of the presence of too-recent versioned symbols
    """,
    "runtime-too-new": r"""
        libz3.so: undefined reference to `std::__throw_bad_array_new_length()@GLIBCXX_3.4.29' => GLIBCXX_3.4.29
    """,
    "private-version": r"""
        /opt/glibc/libc.so.6: version `GLIBC_PRIVATE' not found (required by /lib/libm.so.6) => /opt/glibc/libc.so.6
        /lib/librt.so.1: symbol __clock_nanosleep version GLIBC_PRIVATE not defined in file libc.so.6 with link time reference
        ImportError: /a/libpthread.so.0: undefined symbol: __libc_vfork, version GLIBC_PRIVATE
        error: cannot repair "a.whl" to "manylinux_2_28_x86_64" ABI because it depends on black-listed symbols.
    """,
    "library-too-old": r"""
        ImportError: /lib64/libz.so.1: version `ZLIB_1.2.9' not found (required by /s/libpng16.so.16) => ZLIB_1.2.9; /lib64/libz.so.1 is older
        ImportError: /s/libcusparse.so.12: undefined symbol: __nvJitLinkCreate_12_6, version libnvJitLink.so.12 => libnvJitLink.so.12; LD_LIBRARY_PATH
        ImportError: /lib/libp11-kit.so.0: undefined symbol: ffi_type_pointer, version LIBFFI_BASE_7.0 => LIBFFI_BASE_7.0
        ImportError: /s/libcublas.so.11: symbol cublasLtGetStatusString version libcublasLt.so.11 not defined in file libcublasLt.so.11 with link time reference => libcublasLt.so.11 is older
        ImportError: /lib/libQt5Core.so.5: version `Qt_5.15' not found (required by /s/QtCore.abi3.so) => Qt_5.15
    """,
    "ctypes-symbol": "AttributeError: /a/libllama.so: undefined symbol: llama_eval => llama_eval; extern",
    "undefined-symbol": r"""
        ImportError: /s/a.so: undefined symbol: __pow_finite => -ffast-math
        ImportError: /s/a.so: undefined symbol: _ZNSt12experimental10filesystem2v16statusERKNS1_4pathE => -lstdc++fs
        ImportError: /s/a.so: undefined symbol: __gxx_personality_v0 => link with g++
        ImportError: /s/a.so: undefined symbol: GOMP_parallel => -fopenmp
        ImportError: /s/a.so: undefined symbol: _ZN3c104cuda9SetDeviceEi => PyTorch
        ImportError: /s/libtorch_cuda.so: undefined symbol: ncclCommRegister => NVIDIA; LD_LIBRARY_PATH
        ImportError: /s/a.so: undefined symbol: dgemm_ => BLAS
    """,
    "numpy-abi": r"""
        ValueError: numpy.dtype size changed, may indicate binary incompatibility. Expected 96 from C header, got 88 from PyObject => numpy<2
        A module that was compiled using NumPy 1.x cannot be run in NumPy 2.0.0 as it may crash. => numpy<2
        AttributeError: _ARRAY_API not found
        RuntimeError: module compiled against ABI version 0x1000009 but this version of numpy is 0x2000000 => numpy<2
        RuntimeError: module compiled against ABI version 0x2000000 but this version of numpy is 0x1000009 => --upgrade numpy
        RuntimeError: module compiled against API version 0x10 but this version of numpy is 0xe => --upgrade numpy
        RuntimeError: module was compiled against NumPy C-API version 0x12 (NumPy 1.25) but the running NumPy has C-API version 0x10
        ValueError: numpy.ndarray size changed, may indicate binary incompatibility. Expected 88 from C header, got 80 from PyObject => --upgrade numpy
        ValueError: numpy.ufunc has the wrong size, try recompiling
        ImportError: numpy.core.multiarray failed to import
        ModuleNotFoundError: No module named 'numpy._core.numeric' => pickle
    """,
    "version-conflict": r"""
        AttributeError: `np.float_` was removed in the NumPy 2.0 release. Use `np.float64` instead.
        AttributeError: module 'numpy' has no attribute 'float'.
        ValueError: pyarrow.lib.IpcWriteOptions size changed, may indicate binary incompatibility. => pyarrow.lib.IpcWriteOptions
        ImportError: scipy.special.cython_special does not export expected C function gammaln
        TypeError: C function scipy.spatial._qhull._barycentric has wrong signature
        RuntimeError: operator torchvision::nms does not exist
        RuntimeError: Detected that PyTorch and torchvision were compiled with different CUDA major versions.
        ImportError: generic_type: type "Tensor" is already registered! => Tensor; pybind11
    """,
    "init-function": r"""
        ImportError: dynamic module does not define module export function (PyInit__rank) => PyInit__rank; module _rank
    """,
    "missing-extension": r"""
        ModuleNotFoundError: No module named 'pydantic_core._pydantic_core' => pydantic_core._pydantic_core
        ImportError: No module named regex._regex
        Importing the numpy C-extensions failed. This error can happen for many reasons
        ImportError: Error importing numpy: you should not try to import numpy from its source directory
        ImportError: C extension: None not built.
        It seems that scikit-learn has not been built correctly.
        ImportError: Failed to load PyTorch C extensions:
    """,
    "forked-runtime": r"""
        RuntimeError: Cannot re-initialize CUDA in forked subprocess. => spawn
        Terminating: fork() called from a process already using GNU OpenMP, this is unsafe.
    """,
    "cluster-mismatch": r"""
        distributed.protocol.core - CRITICAL - Failed to deserialize => doctor --dask
        distributed.worker - WARNING - Could not deserialize task sum-1
        RuntimeError: Error during deserialization of the task graph. This frequently occurs if
        AttributeError: Can't get attribute '_unpickle_block' on <module 'pandas._libs.internals' from '/s/internals.so'> => pandas._libs.internals._unpickle_block
        AttributeError: Can't get attribute 'Model' on <module '__main__' from 'serve.py'> => move Model
        File "/s/distributed/protocol/pickle.py", line 96, in loads\nModuleNotFoundError: No module named 'lightgbm' => lightgbm
        TypeError: code() argument 13 must be str, not int => minor version
        ValueError: unsupported pickle protocol: 5
        SystemError: unknown opcode
        VersionMismatchWarning: Mismatched versions found
    """,
    "node-failed": "OSError: Timed out trying to connect to tcp://10.0.0.7:8786 after 30 s => tcp://10.0.0.7:8786",
    "no-gpu-code": r"""
        XGBoostError: XGBoost version not compiled with GPU support.
        LightGBMError: CUDA Tree Learner was not enabled in this build.
        NVIDIA H100 with CUDA capability sm_90 is not compatible with the current PyTorch installation.
        RuntimeError: CUDA error: invalid device function
        cupy.CUDARuntimeError: cudaErrorInvalidDeviceFunction
    """,
    "driver-too-old": r"""
        RuntimeError: The NVIDIA driver on your system is too old (found version 11040).
        nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.4
        ptxas application ptx input, line 9; fatal   : Unsupported .version 8.4
    """,
    "cuda-host-compiler": r"""
        type_traits(1236): error: "__is_nothrow_new_constructible" is not a function or static data member => CUDA_STANDARD=14
    """,
    "driver-library": r"""
        Failed to initialize NVML: Driver/library version mismatch => restart
        Error 803: system has unsupported display driver / cuda driver combination
        Error 804: forward compatibility was attempted on non supported HW
        CUDA error 100: no CUDA-capable device is detected => --gpus all
        RuntimeError: Found no NVIDIA driver on your system.
    """,
    "broken-jar": r"""
        java.lang.UnsatisfiedLinkError: Unable to load library 'jq': => jna.library.path
        java.lang.UnsatisfiedLinkError: Can't load library: /usr/lib/libjffi-1.2.so => /usr/lib/libjffi-1.2.so
        java.io.FileNotFoundException: File /lib/linux/aarch64/libxgboost4j.so was not found inside JAR. => /lib/linux/aarch64/libxgboost4j.so
        Native library (linux-aarch64/libjq.so) not found in resource path => linux-aarch64/libjq.so
    """,
    "stale-library": r"""
        java.lang.UnsatisfiedLinkError: 'long org.rank.Native.create(int)' => org.rank.Native.create
        java.lang.UnsatisfiedLinkError: org.rank.Native.init()I => org.rank.Native.init
        java.lang.Error: There is an incompatible JNA native library installed on this system
        java.lang.UnsatisfiedLinkError: unsupported JNI version 0x00150000 required by /a/b.so
    """,
    "load-failed": "UnsatisfiedLinkError: Native Library /a/b.so already loaded in another classloader => /a/b.so",
    "executable-stack": "VM warning: You have loaded library /tmp/a.so which might have disabled stack guard. => /tmp/a.so",
    "java-version": r"""
        UnsupportedClassVersionError: Rank has been compiled by a more recent version of the Java Runtime (class file version 61.0), this version of the Java Runtime only recognizes class file versions up to 55.0 => Java 17
        UnsupportedClassVersionError: Rank : Unsupported major.minor version 52.0 => Java 8
        IllegalArgumentException: Unsupported class file major version 65 => Java 21
    """,
    "resource-limit": r"""
        ImportError: /a/b.so: failed to map segment from shared object: Cannot allocate memory => ulimit -v
        ImportError: /a/b.so: cannot map zero-fill pages
        OSError: /a/b.so: cannot open shared object file: Too many open files => ulimit -n
        distributed.nanny.memory - WARNING - Worker tcp://10.0.0.7:1 (pid=9) exceeded 95% memory budget. => --memory-limit
        c++: internal compiler error: Killed (program cc1plus) => -j
        collect2: fatal error: ld terminated with signal 9 [Killed] => -j
        process didn't exit successfully: `rustc --crate-name polars` (signal: 9, SIGKILL: kill) => -j
        nvcc error   : 'cicc' died due to signal 9 (Kill signal)
        libgomp: Thread creation failed: Resource temporarily unavailable => OMP_NUM_THREADS
        RuntimeError: can't start new thread
        OMP: Error #34: System unable to allocate necessary resources for OMP thread:
        java.lang.OutOfMemoryError: unable to create native thread: possibly out of memory => ulimit -u
        bash: fork: retry: Resource temporarily unavailable
        pthread_create failed (EAGAIN) for attributes: stacksize: 1024k
        what():  Resource temporarily unavailable
        terminate called after throwing an instance of 'std::bad_alloc'
        MemoryError: Unable to allocate 74.5 GiB for an array
        kernel: Out of memory: Killed process 4242 (python)
        Reason: OOMKilled
        slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch
        java.lang.OutOfMemoryError: Java heap space => -Xmx
        # There is insufficient memory for the Java Runtime Environment to continue.
        torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB => GPU
        RuntimeError: CUDA error: out of memory => GPU
        std::bad_alloc: cudaErrorMemoryAllocation: out of memory => GPU
    """,
    "build-setup": r"""
        ModuleNotFoundError: No module named '_ctypes' => built without _ctypes
        RuntimeError: The detected CUDA version (12.4) mismatches the version that was used to compile PyTorch (11.8). => CUDA 12.4
        OSError: CUDA_HOME environment variable is not set. => nvcc
        Failed to find nvcc.
        a.cc:1:10: fatal error: filesystem: No such file or directory => newer C++
        a.c:1:10: fatal error: numpy/arrayobject.h: No such file or directory => get_include
        a.c:1:10: fatal error: yaml.h: No such file or directory => --native-library libyaml
        a.cu:1:10: fatal error: curand.h: No such file or directory => libcurand-dev
        a.c:1:10: fatal error: immintrin.h: No such file or directory => only for x86
        ../meson.build:58:9: ERROR: Dependency "OpenBLAS" not found, tried pkgconfig and cmake => OpenBLAS; needs.libraries
        ../meson.build:31:12: ERROR: Dependency lookup for cairo with method 'pkgconfig' failed: Pkg-config for machine host machine not found. => find cairo
        meson.build:9:4: ERROR: C shared or static library 'snappy' not found => find snappy
        meson.build:9:4: ERROR: C++ header 'zstd.h' not found => find zstd.h
        Package libxml-2.0 was not found in the pkg-config search path. => libxml-2.0
        The system library `dbus-1` required by crate `libdbus-sys` was not found. => dbus-1
        Could not find directory of OpenSSL installation, and this `-sys` crate cannot proceed => openssl-sys
        configure: error: zlib headers not found
        ERROR: Problem encountered: No BLAS library detected! Install one => openblas
        NotFoundError: No BLAS/LAPACK libraries found.
        A required package was not found
        error: command 'x86_64-linux-gnu-gcc' failed: No such file or directory => x86_64-linux-gnu-gcc
        unable to execute 'swig': No such file or directory => swig
        FileNotFoundError: [Errno 2] No such file or directory: 'cmake' => cmake
        ./build.sh: line 4: autoreconf: command not found => autoreconf
        /bin/sh: 1: pkg-config: not found => pkg-config
        make[1]: g++: No such file or directory => g++
        gcc: fatal error: cannot execute 'cc1plus': execvp: No such file or directory => program: g++
        gcc: error trying to exec 'f951': execvp: No such file or directory => gfortran
        meson.build:20:9: ERROR: Program 'pythran' not found or not executable => pythran
        ../meson.build:1:0: ERROR: Unknown compiler(s): [['gfortran'], ['flang'], ['ifort']] => gfortran
        error: linker `cc` not found => program: cc
        error occurred in cc-rs: failed to find tool "aarch64-linux-gnu-gcc": No such file or directory => aarch64-linux-gnu-gcc
        Error: pg_config executable not found. => pg_config
        RuntimeError: CMake must be installed to build the following extensions: rank
        ValueError: Cannot find required utility `patchelf` in PATH => patchelf
        CMake Error: CMake was unable to find a build program corresponding to "Ninja". => Ninja
        No CMAKE_CXX_COMPILER could be found. => CXX_COMPILER
        configure: error: no acceptable C compiler found in $PATH => C compiler
        error: library mach has Fortran sources but no Fortran compiler found => Fortran
        Unable to find libclang: "couldn't find any valid shared libraries" => libclang
        CMake 3.26 or higher is required.  You are running version 3.22.1 => CMake 3.26; 3.22.1
        meson.build:1:0: ERROR: Meson version is 0.53.2 but project requires >= 1.1.0 => >= 1.1.0; 0.53.2
        is not able to compile a simple test program.
        configure: error: C compiler cannot create executables => config.log
        meson.build:1:0: ERROR: Compiler cc cannot compile programs.
        CMake Error: try_run() invoked in cross-compiling mode, please set => EMULATOR
        configure: error: cannot run C compiled programs.
        meson.build:9:4: ERROR: Can not run test applications in this cross environment. => exe_wrapper
        meson.build:1:0: ERROR: Executables created by c compiler cc are not runnable.
        CMake Error: The current CMakeCache.txt directory /b/CMakeCache.txt is different than the directory /a where CMakeCache.txt was created.
        CMake Error: Error: generator : Ninja\nDoes not match the generator used previously: Unix Makefiles
        CMake Error: The source "/b/CMakeLists.txt" does not match the source "/a/CMakeLists.txt" used to generate cache.
        meson.build:1:0: ERROR: Unknown options: "use-blas" => use-blas
        /usr/bin/ld: cannot find crti.o: No such file or directory => crti.o
        ld.lld: error: cannot open Scrt1.o: No such file or directory
        error: externally-managed-environment => venv
        File "setup.py", line 3, in <module>\nModuleNotFoundError: No module named 'Cython' => imports Cython
        File "/p/_in_process.py", line 3\nFile "/p/build_meta.py", line 9\nModuleNotFoundError: No module named 'torch' => --no-build-isolation
        BackendUnavailable: Cannot import 'mesonpy'
        error: invalid command 'bdist_wheel'
        ERROR Backend 'maturin' is not available.
        ValueError: invalid pyproject.toml config: `project.license`.
        configuration error: `project.license` must be valid exactly by one definition
        error: Multiple top-level packages discovered in a flat-layout: ['rank', 'data'].
        rank.pyx:2:0: 'numpy.pxd' not found => numpy.pxd
        ValueError: patchelf 0.10 found. auditwheel repair requires patchelf >= 0.14.
        error: can't find Rust compiler => Rust
        Cargo, the Rust package manager, is not installed or is not on PATH.
        error: Unable to execute 'cargo' - this package requires Rust to be installed
        Caused by: Cargo metadata failed. Do you have cargo in your PATH?
        error: rustup could not choose a version of cargo to run
        Caused by: rustc, the rust compiler, is not installed or not in PATH.
        = note: the `aarch64-unknown-linux-gnu` target may not be installed => rustup target add aarch64-unknown-linux-gnu
        error: cannot produce cdylib for `rank` as the target `x86_64-unknown-linux-musl` does not support these crate types => -crt-static
        warning: dropping unsupported crate type `cdylib` for target `x86_64-unknown-linux-musl`
        Caused by: Couldn't find any python interpreters. Please specify at least one with -i
        error: no Python 3.x interpreter found
        error: PYO3_CROSS_PYTHON_VERSION or an abi3-py3* feature must be specified
        error: The PYO3_CROSS_LIB_DIR environment variable must be set when cross-compiling
        error: the lock file /a/Cargo.lock needs to be updated but --locked was passed to prevent this
    """,
    "incomplete-source": r"""
        The source directory /a/third_party/fmt does not contain a CMakeLists.txt file. => submodule
        add_subdirectory given source "vendor/llama.cpp" which is not an existing directory.
        meson.build:9:0: ERROR: Nonexistent build file 'vendor/meson.build'
        meson.build:9:0: ERROR: Subproject exists but has no meson.build file
        gcc: error: rank/_core.c: No such file or directory => rank/_core.c; Cython
        cc1plus: fatal error: src/a.cpp: No such file or directory => src/a.cpp
        Cannot find source file:\n\n    src/a.cpp => src/a.cpp
        ValueError: 'rank/core.pyx' doesn't match any files => rank/core.pyx
        meson.build:9:0: ERROR: File src/a.c does not exist. => src/a.c
        LookupError: setuptools-scm was unable to detect version for /a. => PRETEND_VERSION
        LookupError: Error getting the version from source `vcs`
    """,
    "download-failed": r"""
        fatal: unable to access 'https://example.invalid/a/': Could not resolve host: example.invalid
        status_string: "Couldn't resolve host name"
        socket.gaierror: [Errno -3] Temporary failure in name resolution
        URLError: <urlopen error [Errno 111] Connection refused>
        Each download failed!
        warning: spurious network error (2 tries remaining)
        ERROR: Unable to connect to remote center=https://example.invalid
        meson.build:9:0: ERROR: Automatic wrap-based subproject downloading is disabled
        [SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed: self-signed certificate => SSL_CERT_FILE
        SSL certificate problem: unable to get local issuer certificate
        Caused by: invalid peer certificate: UnknownIssuer
        error: failed to download from `https://example.invalid/a`
        failed to fetch `https://example.invalid/index`
        failed to update registry `crates-io`
        attempting to make an HTTP request, but --offline was specified
    """,
    "glibc-only-source": r"""
        io.c:3:1: error: unknown type name 'off64_t' => off64_t
        io.c:3:1: error: implicit declaration of function 'lseek64' [-Wimplicit-function-declaration] => lseek64
        a.h:4:10: fatal error: sys/cdefs.h: No such file or directory => sys/cdefs.h
        a.h:4:10: fatal error: 'execinfo.h' file not found
        a.h:4:10: fatal error: 'gnu/libc-version.h' file not found
    """,
    "compiler-version": r"""
        cc1plus: error: unrecognized command line option "-std=c++17" => -std=c++17
        clang: error: unknown argument: '-fno-semantic-interposition'
        clang: error: unsupported option '-fopenmp' => -fopenmp
        cc1: error: bad value ('x86-64-v3') for '-march=' switch
        cc1: error: bad value (skylake) for -march= switch
        error: invalid value 'c++20' in '-std=c++20'
        error: unknown target CPU 'znver4'
        /tmp/a.s:9: Error: no such instruction: `vpdpbusd %ymm1,%ymm0,%ymm2' => binutils
        /tmp/a.s:9: Error: unknown pseudo-op: `.base64'
        /tmp/a.s:9: Error: unsupported instruction `vpdpbusd'
        /tmp/a.s:9: Error: selected processor does not support `sdot v0.4s,v1.16b,v2.16b'
        a.cc:9:1: internal compiler error: Segmentation fault => crashed
        clang: error: clang frontend command failed due to signal
        a.h:9:1: error: 'uint32_t' does not name a type => -include cstdint
        a.h:9:1: error: 'uint8_t' was not declared in this scope
        a.h:9:1: error: 'uint64_t' has not been declared
        a.h:9:1: error: 'uint64_t' in namespace 'std' does not name a type => -include cstdint
        a.h:9:1: error: 'numeric_limits' is not a member of 'std' => -include limits
        a.h:9:1: error: 'optional' in namespace 'std' does not name a template type => -std=c++17
        a.h:9:1: error: 'is_same_v' is not a member of 'std'
        a.h:9:1: error: no template named 'variant' in namespace 'std'
        all.h:4:2: error: #error C++17 or later compatible compiler is required to use PyTorch.
        #error This file requires compiler and library support for the ISO C++ 2011 standard.
        #error "C++ versions less than C++14 are not supported."
        a.c:9:1: error: 'for' loop initial declarations are only allowed in C99 mode
        Target "rank" requires the language dialect "CXX20" (with compiler extensions).
        a.h:9:1: error: ISO C++17 does not allow dynamic exception specifications => gnu++14
        a.h:9:1: error: 'bool' cannot be defined via 'typedef' => gnu17
        a.h:9:1: error: cannot use keyword 'false' as enumeration constant
        a.h:9:1: note: 'bool' is a keyword with '-std=c23' onwards
        a.c:9:1: error: passing argument 1 of 'f' from incompatible pointer type [-Wincompatible-pointer-types] => -Wno-error=incompatible-pointer-types
        a.c:9:1: error: implicit declaration of function 'f' [-Wimplicit-function-declaration]
        a.c:9:1: error: type defaults to 'int' in declaration of 'n' [-Wimplicit-int]
        a.c:9:1: error: assignment to 'char *' from 'int' makes pointer from integer without a cast [-Wint-conversion]
        a.c:9:1: error: 'n' may be used uninitialized [-Werror=maybe-uninitialized] => -Wno-error=maybe-uninitialized
        a.c:9:1: error: unused variable 'n' [-Werror,-Wunused-variable] => -Wno-error=unused-variable
        Error: Type mismatch in argument 'x' at (1); passed REAL(8) to INTEGER(4) => -fallow-argument-mismatch
        Fatal Error: Cannot read module file 'mpi.mod' opened at (1), because it was created by a different version of GNU Fortran
        lto1: fatal error: bytecode stream in file 'a.o' generated with LTO version 11.2 instead of the expected 12.0
        /usr/bin/ld: unrecognized option '--icf=all' => --icf=all
        ld.lld: error: unknown argument '--sort-sections' => --sort-sections
        error: package `home v0.5.11` cannot be built because it requires rustc 1.81 or newer => Rust 1.81
        feature `edition2024` is required
        lock file version 4 requires `-Znext-lockfile-bump`
        this version of Cargo is older than the `2021` edition
        error[E0658]: use of unstable library feature 'int_roundings'
        error: Rust 1.41.0 does not match extension requirement >=1.63.0
        error[E0554]: `#![feature]` may not be used on the stable release channel => nightly
        error: the option `Z` is only accepted on the nightly compiler
    """,
    "outdated-source": r"""
        SystemError: PY_SSIZE_T_CLEAN macro must be defined for '#' formats
        a.c:9:1: error: 'PyArray_Descr' {aka 'struct _PyArray_Descr'} has no member named 'subarray' => NumPy 2
        a.c:9:1: error: no member named 'elsize' in 'struct _PyArray_Descr' => NumPy 2
        a.c:196:12: fatal error: longintrepr.h: No such file or directory => Cython
        a.c:9:1: error: 'PyLongObject' {aka 'struct _longobject'} has no member named 'ob_digit'
        a.c:9:1: error: no member named 'exc_type' in 'struct _ts'
        a.c:9:1: error: invalid use of incomplete typedef 'PyFrameObject' {aka 'struct _frame'}
        a.c:9:1: error: incomplete definition of type 'struct _frame'
        a.c:9:1: error: too few arguments to function '_PyLong_AsByteArray'
        a.c:9:1: error: implicit declaration of function 'PyUnicode_GET_SIZE' [-Wimplicit-function-declaration] => C API
        ModuleNotFoundError: No module named 'distutils' => Python 3.11
        AttributeError: module 'pkgutil' has no attribute 'ImpImporter'.
        AttributeError: module 'configparser' has no attribute 'SafeConfigParser'.
        error in rank setup command: use_2to3 is invalid.
        InvalidConfigError: Invalid dash-separated key 'description-file' in 'metadata'
        ModuleNotFoundError: No module named 'setuptools.command.test'
        ImportError: cannot import name 'Feature' from 'setuptools'
        error in gym setup command: 'extras_require' must be a dictionary whose values are strings
        a.pyx:9:1: Cannot assign type 'int (void *) except -1' to 'callback'. Exception values are incompatible. => Cython<3
        Suggest adding 'noexcept' to the type of 'callback'.
        AttributeError: cython_sources
        a.pyx:9:1: undeclared name not builtin: long
        a.pyx:9:1: 'int_t' is not a type identifier
        error: the configured Python interpreter version (3.14) is newer than PyO3's maximum supported version (3.13) => Python 3.14
    """,
    "link-failed": r"""
        a.o:(.text+0x1): undefined reference to `backtrace_create_state' => defines backtrace_create_state
        a.cc:(.text+0x1): undefined reference to `std::filesystem::status(std::filesystem::path const&)' => -lstdc++fs
        a.cc:(.text+0x1): undefined reference to `geo::name[abi:cxx11]()' => CXX11_ABI
        a.c:(.text+0x1): undefined reference to `__atomic_load_16' => -latomic
        ld.lld: error: undefined symbol: XGBoosterCreate\n>>> referenced by cli.cc => defines XGBoosterCreate
        mold: error: undefined symbol: _Z1fSs => f(std::string)
        ld: /lib/libm.so.6: error adding symbols: DSO missing from command line => /lib/libm.so.6
        ld: b.o:(.bss+0x0): multiple definition of `count'; a.o:(.bss+0x0): first defined here => count is; -fcommon
        ld.lld: error: duplicate symbol: count
        a.cu:(.text+0x9): relocation truncated to fit: R_X86_64_PC32 against `.bss' => 2 GB
        ld.lld: error: a.o:(.text+0x9): relocation R_X86_64_PC32 out of range: 2147483700 is not in
        libtree.so: file not recognized: file format not recognized => git lfs pull
        ld: libtree.a: error adding symbols: archive has no index; run ranlib to add one
    """,
    "not-pic": r"""
        /usr/bin/ld: deps/libtree.a(split.o): relocation R_X86_64_32 against `.rodata' can not be used when making a shared object; recompile with -fPIC => deps/libtree.a
        ld: a.o: relocation R_AARCH64_ADR_PREL_PG_HI21 against symbol `n' which may bind externally can not be used when making a shared object; recompile with -fPIC => a.o
        ld.lld: error: relocation R_X86_64_32 cannot be used against local symbol; recompile with -fPIC
        ld.gold: error: a.o: requires dynamic R_X86_64_PC32 reloc against 'n' which may overflow at runtime; recompile with -fPIC
        ld: read-only segment has dynamic relocations
    """,
    "wrong-tag": r"""
        Binary wheel 'a-1-cp311-cp311-linux_x86_64.whl' has an unsupported platform tag 'linux_x86_64'. => buildkit repair
        INFO:auditwheel.main_repair:This does not look like a platform wheel
        Build failed because a pure Python wheel was generated.
        RuntimeError: Invalid binary wheel, found the following shared library/libraries in purelib folder: => has_ext_modules
        auditwheel: error: can't repair wheel a.whl with aarch64 architecture to a wheel targeting x86_64
        auditwheel repair: error: argument --plat: invalid choice: 'manylinux2014_aarch64'
    """,
    "no-release": r"""
        ERROR: No matching distribution found for catboost==1.2.5 => buildkit wheel catboost==1.2.5
        Because torch==2.7.0 has no wheels with a matching platform tag
        error: Distribution `torch==2.7.0` can't be installed because it doesn't have a source distribution or wheel for the current platform
        ERROR: Package 'rank' requires a different Python: 3.8.10 not in '>=3.10' => rank
        ERROR: ResolutionImpossible: for help visit
        No solution found when resolving dependencies:
        error: failed to select a version for the requirement `pyo3 = "^0.99"` => crate pyo3
    """,
    "conan-setup": r"""
        ERROR: Invalid setting '15' is not a valid 'settings.compiler.version' value. => list 15; settings_user.yml
        ERROR: zlib/1.3: 'settings.compiler' value not defined => settings.compiler
        ERROR: 'settings.compiler.libcxx' doesn't exist for 'msvc'
        ERROR: The default build profile '/root/.conan2/profiles/default' doesn't exist. => conan profile detect
        ERROR: Profile not found: linux
        ERROR: Missing prebuilt package for 'zlib/1.3', 'fmt/10.2' => zlib/1.3; --build=missing
        ERROR: Package 'zlib/9.9' not resolved: Unable to find 'zlib/9.9' in remotes. => zlib/9.9
        Version range '>=9' from requirement 'zlib/[>=9]' required by 'conanfile.txt' could not be resolved.
        ERROR: Version conflict: Conflict between zlib/1.3 and zlib/1.2.13 in the graph. => override=True
        Requirement bzip2/1.0.8 conflicts with already defined bzip2/1.0.6
        ERROR: There are invalid packages:\nabseil/20250127.0: Invalid: Current cppstd (gnu14) is lower than the required C++ standard (17). => abseil/20250127.0
        ImportError: cannot import name 'ConanFile' from 'conans' => conan<2
        ModuleNotFoundError: No module named 'conans.errors'
        Options should be specified as 'pkg/*:option=value'
        ERROR: Error reading 'gcc' profile: ConfigParser: Unrecognized field 'build_requires'
        ERROR: Invalid generator 'cmake_find_package'.
        conan install: error: unrecognized arguments: -if build
        Current Conan version (2.0.5) does not satisfy the defined one (>=2.4).
        ERROR: option 'with_ssl' doesn't exist
        ERROR: 'Yes' is not a valid 'options.shared' value.
        ERROR: Requirement 'fmt/10.2' not in lockfile => fmt/10.2
        ConanException: System requirements: 'libgl-dev' are missing but can't install
    """,
}

FAMILIES = [
    (text.replace("\\n", "\n"), cause, words.split("; ") if words else [])
    for cause, messages in _MESSAGES.items()
    for text, _, words in (line.strip().partition(" => ") for line in messages.strip().split("\n"))
]
