"""Where a symbol that is missing should have come from, going by its name.

Which release of GCC or of NVIDIA's driver supplies what a binary asks for.
"""

import re
from typing import NamedTuple

from buildkit.audit.libc_symbols import glibc_additions
from buildkit.core.versions import dotted, version_key

# Each symbol version, and the release that introduced it.
_FIRST_GCC = {
    "GLIBCXX": """
        3.4.9=4.2 3.4.10=4.3 3.4.11=4.4 3.4.12=4.4.1 3.4.13=4.4.2 3.4.14=4.5 3.4.15=4.6
        3.4.16=4.6.1 3.4.17=4.7 3.4.18=4.8 3.4.19=4.8.3 3.4.20=4.9 3.4.21=5.1 3.4.22=6.1
        3.4.23=7.1 3.4.24=7.2 3.4.25=8.1 3.4.26=9.1 3.4.27=9.2 3.4.28=9.3 3.4.29=11.1
        3.4.30=12.1 3.4.31=13.1 3.4.32=13.2 3.4.33=14.1 3.4.34=15.1
    """,
    "CXXABI": """
        1.3.2=4.3 1.3.3=4.4 1.3.4=4.5 1.3.5=4.6 1.3.6=4.7 1.3.7=4.8 1.3.8=4.9 1.3.9=5.1
        1.3.10=6.1 1.3.11=7.1 1.3.12=9.1 1.3.13=11.1 1.3.14=13.1 1.3.15=14.1
    """,
    "GOMP": "2.0=4.4 3.0=4.7 4.0=4.9 4.5=6.1 5.0=9.1",
}


class Origin(NamedTuple):
    what: str
    cure: str


_OLDER_COPY = "take any older copy of it off LD_LIBRARY_PATH, or upgrade that copy"
# Each is matched against mangled names, which loaders print, and plain ones, which linkers do.
_ORIGINS = {
    r"__\w+_finite$": Origin(
        "a call that -ffast-math made with the headers of a glibc before 2.31",
        "recompile it, and any static library in it, without -ffast-math or on the newer glibc",
    ),
    r"(_ZNK?St(12experimental)?10|std::(experimental::)?)filesystem": Origin(
        "from std::filesystem, which is a library of its own before GCC 9, and in experimental",
        "link with -lstdc++fs after the objects, or use GCC 9 or later",
    ),
    r"_Z(T[VTIS])?N?K?(S[tsaiod]|10__cxxabiv1)|__gxx_personality|__cxa_|std::|operator\s": Origin(
        "from libstdc++",
        "link with g++, not gcc; if it was, an older libstdc++ is in use than the compiler's",
    ),
    r"GOMP_|omp_|__kmpc_": Origin("from OpenMP's runtime", "pass -fopenmp when linking too"),
    r"__atomic_": Origin("from libatomic", "link with -latomic"),
    r"_gfortran_": Origin("from Fortran's runtime", "link with gfortran, or with -lgfortran"),
    r"_ZGV[a-z]N\d": Origin("from glibc's vector maths", "link with -lmvec, or drop -ffast-math"),
    r"(pthread_|dl(open|sym|close|error|addr)$|shm_(open|unlink)$|clock_gettime$)": Origin(
        "in a library of its own in older glibcs", "link with -pthread -ldl -lrt"
    ),
    r"cblas_|LAPACKE_|[sdcz](ge|sy|he|po|tr)[a-z]{2,3}_(64_)?$": Origin(
        "from BLAS or LAPACK", "link one that has it, such as OpenBLAS with -lopenblas"
    ),
    r"__(a|t|ub)san_": Origin(
        "from a sanitizer's runtime", "name that runtime in LD_PRELOAD, or build without -fsanitize"
    ),
    r"iJIT_": Origin("from MKL before 2024.1", "install mkl 2024.0, or a newer PyTorch"),
    r"_Z(T[VIS])?NK?(3c10|2at|5torch|6caffe2)": Origin(
        "from another release of PyTorch than the installed one",
        "install the build for this torch, or rebuild with pip's --no-build-isolation",
    ),
    r"_Z(T[VIS])?NK?(10tensorflow|3tsl)": Origin(
        "from another release of TensorFlow than the installed one",
        "install the release that is made for this TensorFlow, or rebuild against it",
    ),
    r"nccl|cu(da|blas|dnn|sparse|solver|pti)[A-Z]|__nvJitLink": Origin(
        "from a newer NVIDIA library than the one that is in use", _OLDER_COPY
    ),
    r"SSL_|EVP_|OPENSSL_|CRYPTO_|X509_": Origin(
        "from another release of OpenSSL", "link with -lssl -lcrypto of the headers' own release"
    ),
}


def origin_of(symbol: str) -> Origin | None:
    return next((origin for name, origin in _ORIGINS.items() if re.match(name, symbol)), None)


def first_glibc(symbol: str) -> str | None:
    """The release that brought one of glibc's newer functions."""
    if symbol.startswith("__isoc23_"):
        return "2.38"
    since = glibc_additions().get(symbol)
    return dotted(since) if since else None


def oldest_gcc(namespace: str, version: str) -> str | None:
    """The first GCC whose runtime libraries define a symbol version, such as GLIBCXX 3.4.20."""
    if namespace == "GCC":  # libgcc names its versions after the release
        major, *rest = version_key(version) or (0,)
        return str(major) if major > 4 else f"{major}.{rest[0]}" if rest else None
    pairs = (pair.split("=") for pair in _FIRST_GCC.get(namespace, "").split())
    return next((gcc for supplied, gcc in pairs if supplied == version), None)
