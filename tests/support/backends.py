"""Tiny projects for setuptools and meson-python. In each, `tiny.facts()` tells how it was built."""

MODULE = """
    #include <Python.h>
    #ifdef WITH_NUMPY
    #include <numpy/halffloat.h>
    #define FROM_NUMPY npy_half_to_double(0x4500)
    #else
    #define FROM_NUMPY 0.0
    #endif
    #ifndef __GLIBC_MINOR__
    #define __GLIBC_MINOR__ 0
    #endif
    #if !defined __OPTIMIZE__ || !defined NDEBUG
    #error not a release build
    #endif
    #if __has_include(<ffi.h>) || __has_include(<openssl/ssl.h>)
    #error the headers of the build machine, or those beside its Python, are in reach
    #endif
    #ifndef ANSWER
    #define ANSWER 0
    #endif

    static PyObject* facts(PyObject* self, PyObject* none) {
        PyObject* tuple = PyTuple_New(0);  // its inline functions put Python's paths into the file
        Py_XDECREF(tuple);
        return Py_BuildValue("{sisisd}", "glibc", __GLIBC_MINOR__, "answer", ANSWER,
                             "half", FROM_NUMPY);
    }
    static PyMethodDef methods[] = {{"facts", facts, METH_NOARGS, NULL}, {NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_tiny", NULL, -1, methods};
    PyMODINIT_FUNC PyInit__tiny(void) { return PyModule_Create(&definition); }
"""
PACKAGE = {"tiny.c": MODULE, "tiny/__init__.py": "from ._tiny import facts\n"}


def pyproject(backend, *requires):
    return (
        f"[build-system]\nrequires = {list(requires)}\nbuild-backend = '{backend}'\n"
        "[project]\nname = 'tiny'\nversion = '1.0'\n"
    )


def by_setuptools(*requires):
    return pyproject("setuptools.build_meta", "setuptools", *requires)


def by_command(compiler, source):
    """Its setup.py makes tiny/libtiny.so with one line for the shell."""
    command = f"{compiler} -shared -fPIC tiny.c -o tiny/libtiny.so"
    setup = f"""
        import subprocess, sys, setuptools
        if "bdist_wheel" in sys.argv:
            subprocess.run({command!r}, shell=True, check=True)
        setuptools.setup(packages=["tiny"], package_data={{"tiny": ["*.so"]}})
    """
    files = {"pyproject.toml": by_setuptools(), "setup.py": setup, "tiny/__init__.py": ""}
    return files | {"tiny.c": source}


# With no pyproject.toml. It also runs CMake, and a compiler by name as a Makefile would.
BARE_SETUP = PACKAGE | {
    "setup.py": """
        import subprocess
        from setuptools import Extension, setup
        from setuptools.command.build_ext import build_ext

        class Build(build_ext):
            def run(self):
                super().run()
                package = f"{self.build_lib}/tiny"
                for command in (
                    f"gcc -g -shared side.c -o {package}/by_name.so",
                    f"cmake -B {self.build_temp}/cmake",
                    f"cmake --build {self.build_temp}/cmake",
                    f"cmake --install {self.build_temp}/cmake --prefix {package}",
                ):
                    subprocess.run(command.split(), check=True)

        module = Extension("tiny._tiny", ["tiny.c"], extra_compile_args=["-g"])
        setup(name="tiny", version="1.0", packages=["tiny"], ext_modules=[module],
              cmdclass={"build_ext": Build})
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(side C)
        add_library(side SHARED side.c)
        target_include_directories(side PRIVATE "${Python_INCLUDE_DIR}")
        target_compile_options(side PRIVATE -g -include Python.h -DSIDE=${SIDE}+0)
        install(TARGETS side DESTINATION .)
    """,
    "side.c": """
        #include <stdio.h>
        #if !defined __OPTIMIZE__ || __GLIBC_MINOR__ > 28
        #error not optimised, or not for the target
        #endif
        #ifndef SIDE
        #define SIDE 0
        #endif
        int side(FILE* file) { return SIDE; }
    """,
}

# It links NumPy's static library, and then imports the new module to write a file of the wheel.
WITH_NUMPY = PACKAGE | {
    "pyproject.toml": by_setuptools("numpy"),
    "setup.py": """
        import platform, subprocess, sys
        import numpy
        from setuptools import Extension, setup
        from setuptools.command.build_ext import build_ext

        class Build(build_ext):
            def run(self):
                super().run()
                code = "import numpy, tiny; print('half =', numpy.sum([tiny.facts()['half']]))"
                with open(f"{self.build_lib}/tiny/generated.py", "w") as file:
                    print(f"machine = {platform.machine()!r}", file=file, flush=True)
                    subprocess.run([sys.executable, "-c", code], cwd=self.build_lib,
                                   stdout=file, check=True)

        module = Extension(
            "tiny._tiny", ["tiny.c"], [numpy.get_include()], [("WITH_NUMPY", "1")],
            library_dirs=[numpy.get_include() + "/../lib"], libraries=["npymath", "m"],
        )
        setup(packages=["tiny"], ext_modules=[module], cmdclass={"build_ext": Build})
    """,
}

# It runs a program of the target's while it configures.
MESON = PACKAGE | {
    "pyproject.toml": pyproject("mesonpy", "meson-python"),
    "meson.options": "option('answer', type: 'integer', value: 0)\n",
    "meson.build": """
        project('tiny', 'c')
        ran = meson.get_compiler('c').run('int main(void) { return 2; }').returncode()
        python = import('python').find_installation(pure: false)
        python.install_sources('tiny/__init__.py', subdir: 'tiny')
        python.extension_module('_tiny', 'tiny.c', subdir: 'tiny', install: true,
                                c_args: ['-g', '-DANSWER=@0@'.format(get_option('answer') + ran)])
    """,
}

_CYTHON = {
    "tiny/__init__.py": "from ._tiny import total\n",
    "tiny/_tiny.pyx": """
        cimport numpy
        import numpy
        numpy.import_array()

        def total(*values):
            cdef numpy.ndarray array = numpy.array(values)
            return int(array.sum()) * numpy.PyArray_NDIM(array)
    """,
}
# Each has `tiny.total(a, b)`.
BINDINGS = {
    "cython": _CYTHON
    | {
        "pyproject.toml": by_setuptools("cython", "numpy") + "dependencies = ['numpy']\n",
        "setup.py": """
            import numpy
            from Cython.Build import cythonize
            from setuptools import Extension, setup
            module = Extension("tiny._tiny", ["tiny/_tiny.pyx"], [numpy.get_include()])
            setup(packages=["tiny"], ext_modules=cythonize([module]))
        """,
    },
    "cython-meson": _CYTHON
    | {
        "pyproject.toml": pyproject("mesonpy", "meson-python", "cython", "numpy")
        + "dependencies = ['numpy']\n",
        "tool.c": '#include <stdio.h>\nint main(void) { return puts("int made;") < 0; }\n',
        "meson.build": """
            project('tiny', 'c', 'cython')
            tool = executable('tool', 'tool.c', native: true)
            made = custom_target(output: 'made.c', command: tool, capture: true)
            python = import('python').find_installation(pure: false)
            python.install_sources('tiny/__init__.py', subdir: 'tiny')
            python.extension_module('_tiny', 'tiny/_tiny.pyx', made, subdir: 'tiny', install: true,
                                    dependencies: dependency('numpy'))
        """,
    },
    "cffi": {
        "pyproject.toml": by_setuptools("cffi") + "dependencies = ['cffi']\n",
        "tiny/__init__.py": "from ._tiny import lib\ntotal = lib.total\n",
        "binding.py": """
            from cffi import FFI
            ffi = FFI()
            ffi.cdef("int total(int, int);")
            ffi.set_source("tiny._tiny", "static int total(int a, int b) { return a + b; }")
        """,
        "setup.py": """
            from setuptools import setup
            setup(packages=["tiny"], cffi_modules=["binding.py:ffi"])
        """,
    },
    # As pybind11's users write it: setup.py runs CMake and then make.
    "pybind11-cmake": {
        "pyproject.toml": by_setuptools("pybind11"),
        "tiny.cpp": """
            #include <pybind11/pybind11.h>
            PYBIND11_MODULE(tiny, m) { m.def("total", [](int a, int b) { return a + b; }); }
        """,
        "CMakeLists.txt": """
            cmake_minimum_required(VERSION 3.4)
            project(tiny CXX)
            find_package(pybind11 CONFIG REQUIRED)
            pybind11_add_module(tiny NO_EXTRAS tiny.cpp)
        """,
        "setup.py": """
            import os, subprocess
            from setuptools import Extension, setup
            from setuptools.command.build_ext import build_ext

            class Build(build_ext):
                def build_extension(self, module):
                    place = f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={os.path.abspath(self.build_lib)}"
                    subprocess.run(["cmake", "-B", self.build_temp, place], check=True)
                    subprocess.run(["make"], cwd=self.build_temp, check=True)

            setup(packages=[], ext_modules=[Extension("tiny", [])], cmdclass={"build_ext": Build})
        """,
    },
}

_CRATE = """
    [package]
    name = "tiny"
    version = "1.0.0"
    edition = "2021"
    [lib]
    name = "_tiny"
    path = "lib.rs"
    crate-type = ["cdylib"]
    [dependencies]
"""
_BY_CTYPES = """
    import ctypes, glob, os
    total = ctypes.CDLL(glob.glob(os.path.dirname(__file__) + "/**/*.so", recursive=True)[0]).total
"""
BINDINGS |= {
    "maturin": {
        "pyproject.toml": pyproject("maturin", "maturin")
        + "[tool.maturin]\nmodule-name='tiny._tiny'",
        "Cargo.toml": _CRATE + "pyo3-ffi = { version = '0.27', features = ['extension-module'] }",
        "tiny/__init__.py": _BY_CTYPES,
        "lib.rs": """
            use pyo3_ffi::*;

            #[cfg(any(debug_assertions, target_feature = "avx2"))]
            compile_error!("not a release build for the target's CPU");

            #[no_mangle]
            pub extern "C" fn total(a: i32, b: i32) -> i32 {
                let unwound = std::thread::spawn(|| std::panic::resume_unwind(Box::new(()))).join();
                a + b * i32::from(unwound.is_err())
            }

            #[no_mangle]
            pub unsafe extern "C" fn PyInit__tiny() -> *mut PyObject {
                let definition = Box::leak(Box::new(std::mem::zeroed::<PyModuleDef>()));
                definition.m_base = PyModuleDef_HEAD_INIT;
                definition.m_name = c"_tiny".as_ptr();
                PyModuleDef_Init(definition)
            }
        """,
        ".cargo/config.toml": "build.rustflags = ['-Ctarget-cpu=native']",
    },
    "setuptools-rust": {
        "pyproject.toml": by_setuptools("setuptools-rust")
        + "[[tool.setuptools-rust.ext-modules]]\ntarget = 'tiny._tiny'\nbinding = 'NoBinding'",
        "Cargo.toml": _CRATE,
        "tiny/__init__.py": _BY_CTYPES,
        "lib.rs": '#[no_mangle] pub extern "C" fn total(a: i32, b: i32) -> i32 { a + b }',
    },
}

# Its input and output need libgfortran.
FORTRAN = {
    "pyproject.toml": pyproject("mesonpy", "meson-python"),
    "tiny/__init__.py": _BY_CTYPES,
    "meson.build": """
        project('tiny', 'fortran')
        python = import('python').find_installation(pure: false)
        python.install_sources('tiny/__init__.py', subdir: 'tiny')
        shared_library('tiny', 'tiny.f90', install: true,
                       install_dir: python.get_install_dir() / 'tiny')
    """,
    "tiny.f90": """
        integer function total(a, b) bind(c)
            integer, value :: a, b
            character(9) :: text
            write (text, '(i9)') a + b
            read (text, *) total
        end function
    """,
}

# Like PyYAML, it does without its extension if that does not compile.
OPTIONAL_YAML = {
    "pyproject.toml": by_setuptools(),
    "tiny/__init__.py": "",
    "yaml.c": "#include <yaml.h>\nconst char* version(void) { return yaml_get_version_string(); }",
    "setup.py": """
        from setuptools import Extension, setup
        module = Extension("tiny._tiny", ["tiny.c", "yaml.c"], libraries=["yaml"], optional=True)
        setup(packages=["tiny"], ext_modules=[module])
    """,
    "tiny.c": MODULE,
}
