"""Every known error text, by the program that prints it."""

from buildkit.explain.patterns import (
    building,
    compilers,
    conan,
    cuda,
    dask,
    enclave,
    imports,
    java,
    jvm,
    limits,
    linkers,
    loader,
    packaging,
    python,
    rust,
    symbols,
)

_AT_RUN_TIME = (loader, symbols, imports, python, dask, cuda, jvm, java, enclave, limits)
_IN_BUILDS = (building, compilers, linkers, packaging, rust, conan)
PATTERNS = tuple(each for source in (*_AT_RUN_TIME, *_IN_BUILDS) for each in source.PATTERNS)
