"""GPU code: real from nvcc, with cuobjdump to judge it, and generated where any will do."""

import re
import struct
import subprocess

import pytest

from buildkit.core.context import Context
from buildkit.cuda.releases import known_releases
from buildkit.network import conda
from buildkit.toolchain.cuda import CudaChoice, get_cuda
from tests.support.elf import PLAIN, Tree, tool

KERNEL = "__global__ void fill(int *p) { *p = 1; }"
LZ4, ZSTD = 0x2000, 0x8000
_VARIANTS = {"": 0, "a": 0x100000, "f": 0x200000}


def toolkit(version):
    [release] = [each for each in known_releases() if each.version == version]
    return get_cuda(Context(), CudaChoice(release, ()))


def compile_kernel(nvcc, output, *flags):
    source = output.with_suffix(".cu")
    source.write_text(KERNEL)
    tool(str(nvcc), "-shared", "-Xcompiler", "-fPIC", source, "-o", output, *flags)
    return output


def gencode(*codes):
    """From names such as sm_86 and compute_90a."""
    return [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes]


def cuobjdump(path, *options):
    """The architectures of the machine code, and of the PTX."""
    prefix = conda.environment(Context(), "cuobjdump", ["cuda-cuobjdump=12.9"], glibc="2.28")
    argv = [prefix / "bin/cuobjdump", "-lelf", "-lptx", *options, path]
    listed = subprocess.run(argv, capture_output=True, text=True).stdout
    return tuple(set(re.findall(rf"\.(sm_\w+)\.{kind}\n", listed)) for kind in ("cubin", "ptx"))


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    """Each library is compiled by CUDA 12.9 once, when a test first names it."""
    folder = Tree(tmp_path_factory.mktemp("kernels")).root
    compressed = ["-Xfatbin", "-compress-all"]
    flags = {
        "sm_80": gencode("sm_80"),
        "ptx_80": gencode("compute_80"),
        "shared": [*gencode("sm_86"), *compressed, "-cudart", "shared"],
        "zstd": [*gencode("sm_86"), *compressed, "--compress-mode=size"],
        "variants": gencode("sm_75", "sm_90a", "compute_90a", "sm_100f", "compute_100f", "sm_120"),
        "relocatable": [*gencode("sm_86", "compute_80"), "-rdc=true"],
    }

    def get(name):
        path = folder / f"{name}.so"
        return path if path.exists() else compile_kernel(toolkit("12.9").nvcc, path, *flags[name])

    return get


def entry(code, *, version=None, flags=0, payload=None, extras=b""):
    """`code` is like sm_86 or compute_90a. By default it is from CUDA 12.6."""
    kind, architecture, variant = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", code).groups()
    major, minor = version or ((1, 7) if kind == "sm" else (8, 5))
    if payload is None:
        payload = (b"\x7fELF".ljust(20, b"\0") + struct.pack("<I", 126)).ljust(2048, b"\0")
    header = struct.pack(
        "<HHIQIIHHI8xQ8xQ",
        *(2 if kind == "sm" else 1, 0x101, 64 + len(extras), len(payload), 0, 64 if extras else 0),
        *(minor, major, int(architecture), 0x11 | flags | _VARIANTS[variant], 4096),
    )
    return header + extras + payload


def fatbin(*entries):
    body = b"".join(entry(each) if isinstance(each, str) else each for each in entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def gpu_library(tree, name, content, *flags, section=".nv_fatbin", relocatable=b""):
    source = PLAIN
    for place, raw in ((section, content), ("__nv_relfatbin", relocatable)):
        if raw:
            file = tree.root.parent / f"{place}.bin"
            file.write_bytes(raw)
            source += f'\nasm(".pushsection {place},\\"a\\"; .incbin \\"{file}\\"; .popsection");'
    return tree.library(name, source, *flags)
