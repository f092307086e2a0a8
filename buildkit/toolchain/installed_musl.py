from buildkit.toolchain.compilers import has_openmp as has_openmp
