"""Stand-ins for Occlum's SDK, made of a real glibc 2.28."""

import re
import shutil

from buildkit import Context, load_profile
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot


def write_bare_prefix(prefix):
    """As glibc's `make install` would lay it out: no usr/ and no kernel headers."""
    root = get_sysroot(Context(), choose_sysroot(load_profile("manylinux_2_28"))).root
    kernel = shutil.ignore_patterns("linux", "asm", "asm-generic")
    shutil.copytree(root / "usr/include", prefix / "include", ignore=kernel)
    (prefix / "lib").mkdir()
    for library in [*(root / "lib64").iterdir(), *(root / "usr/lib64").iterdir()]:
        if library.is_file():
            content = library.read_bytes()
            if content.startswith(b"/* GNU ld script"):
                for folder in (b" /usr/lib64/", b" /lib64/"):
                    content = content.replace(folder, b" %s/lib/" % bytes(prefix))
            (prefix / "lib" / library.name).write_bytes(content)
            (prefix / "lib" / library.name).chmod(0o755)
    return prefix


def write_occlum_sdk(prefix):
    """With the real one's two traps.

    Its elf.h includes a header that is not installed, and its libc needs a symbol version that
    only its own loader has.
    """
    elf = write_bare_prefix(prefix) / "include/elf.h"
    elf.write_text(f'#include "occlum_entry.h"\n{elf.read_text()}')
    for library in prefix.glob("lib/*.so*"):
        private = b"GLIBC_PRIVATE"
        library.write_bytes(library.read_bytes().replace(private, b"OCCLUM".ljust(13, b"\0")))
    claim_version(prefix, 31)
    return prefix


def claim_version(prefix, minor):
    features = prefix / "include/features.h"
    features.write_text(
        re.sub(r"(define\s+__GLIBC_MINOR__\s+)\d+", rf"\g<1>{minor}", features.read_text())
    )
