"""One entry of a fatbin. NVIDIA publishes no layout; this one is tested against its tools."""

import struct
from dataclasses import dataclass

from buildkit.binary.gpu_code import ZSTD_SINCE, DeviceCode, Release
from buildkit.binary.image import MAGIC

_HEADER = struct.Struct("<H2xIQ4xIHHI8xQ8xQ")
HEADER_BYTES = _HEADER.size
PEEK_BYTES = 512
"""Of each entry, enough for its header and the start of its code."""

_PTX, _CUBINS = 1, (2, 0x10)
_LZ4, _ZSTD = 0x2000, 0x8000
_VARIANTS = {0x100000: "a", 0x200000: "f"}
_ARCHITECTURES = range(10, 1000)
_ELF_VERSION = slice(20, 24)
_BLACKWELL = 100
_CUDA_13_ATTRIBUTE = b"\0\2\x09"
_FIRST_RELEASES = {100: (12, 8), 89: (11, 8), 86: (11, 1), 80: (11, 0), 75: (10, 0), 70: (9, 0)}
# Other versions of PTX are four major numbers below their release: 7.8 came with CUDA 11.8.
_PTX_RELEASES = {
    (5, 0): (8, 0),
    (6, 0): (9, 0),
    (6, 1): (9, 1),
    (6, 2): (9, 2),
    (6, 3): (10, 0),
    (6, 4): (10, 1),
    (6, 5): (10, 2),
    (8, 6): (12, 7),
    (8, 7): (12, 8),
    (8, 8): (12, 9),
}


@dataclass(frozen=True)
class Entry:
    length: int
    """With its header."""
    code: DeviceCode | None
    """None for what no driver runs, such as input to link-time optimisation."""
    code_bytes: int
    """Once it is unpacked."""


def read_entry(start: bytes) -> Entry | None:
    """The entry that begins with these bytes, or None if they are not one."""
    if len(start) < HEADER_BYTES:
        return None
    kind, header_size, size, extras, minor, major, architecture, flags, unpacked = (
        _HEADER.unpack_from(start)
    )
    if not kind or header_size < HEADER_BYTES or architecture not in _ARCHITECTURES:
        return None
    variant = next((name for flag, name in _VARIANTS.items() if flags & flag), "")
    code, is_zstd = None, bool(flags & _ZSTD)
    if kind == _PTX:
        code = DeviceCode("ptx", architecture, variant, _ptx_release(major, minor), is_zstd)
    elif kind in _CUBINS:
        if (major, minor) < (1, 8):
            shown = _release_in_elf_header(start[header_size : header_size + size], flags)
        else:
            # CUDA 12 writes this format only for Blackwell, and then without that attribute.
            is_13 = architecture < _BLACKWELL or _extras(start, extras) == _CUDA_13_ATTRIBUTE
            shown = (13, 0) if is_13 else (0, 0)
        first = max((r for a, r in _FIRST_RELEASES.items() if a <= architecture), default=(0, 0))
        code = DeviceCode("sass", architecture, variant, max(shown, first), is_zstd)
    return Entry(header_size + size, code, unpacked if flags & (_LZ4 | _ZSTD) else size)


def _ptx_release(major: int, minor: int) -> Release:
    return _PTX_RELEASES.get((major, minor), (major + 4, minor) if major >= 7 else (0, 0))


def _extras(start: bytes, place: int) -> bytes:
    """The first attribute of a cubin, which an offset at `place` leads to."""
    offset = int.from_bytes(start[place : place + 4], "little") if place else len(start)
    return start[offset : offset + len(_CUDA_13_ATTRIBUTE)]


def _release_in_elf_header(cubin: bytes, flags: int) -> Release:
    """Until CUDA 13, the ELF version of a cubin is its toolkit's: 129 for 12.9."""
    if flags & _ZSTD:
        return ZSTD_SINCE
    header = _start_of_lz4(cubin, _ELF_VERSION.stop) if flags & _LZ4 else cubin
    version = int.from_bytes(header[_ELF_VERSION], "little")
    return divmod(version, 10) if header.startswith(MAGIC) and 50 <= version < 130 else (0, 0)


def _start_of_lz4(block: bytes, wanted: int) -> bytes:
    """The first bytes of an LZ4 block, or fewer if it is cut short or wrong."""
    source, out = iter(block), bytearray()

    def length(count: int) -> int:
        more = 255 if count == 15 else 0
        while more == 255:
            more = next(source, 0)
            count += more
        return count

    while len(out) < wanted and (token := next(source, None)) is not None:
        out += bytes(byte for _, byte in zip(range(length(token >> 4)), source, strict=False))
        distance = next(source, 0) | next(source, 0) << 8
        if not 0 < distance <= len(out):
            break
        for _ in range(min(length(token & 15) + 4, wanted)):
            out.append(out[-distance])
    return bytes(out)
