"""Processor families, by their number in the ELF header."""

# (e_machine, bits, little-endian) -> the name in wheel tags
_NAMES = {
    (3, 32, True): "i686",
    (8, 64, True): "mips64el",
    (20, 32, False): "ppc",
    (21, 64, False): "ppc64",
    (21, 64, True): "ppc64le",
    (22, 64, False): "s390x",
    (40, 32, True): "armv7l",
    (62, 32, True): "x32",
    (62, 64, True): "x86_64",
    (183, 64, True): "aarch64",
    (243, 64, True): "riscv64",
    (258, 64, True): "loongarch64",
}
_ARM_SOFT_FLOAT = 0x200

ACCELERATORS = {164: "hexagon", 190: "cuda", 205: "intel-gpu", 224: "amdgpu", 247: "bpf"}

# The relocations that ask for an offset from the thread pointer: TPOFF or TPREL.
STATIC_TLS_RELOCATIONS = {
    3: {14, 37},
    21: {73},
    22: {56},
    40: {19},
    62: {18, 23},
    183: {1030},
    243: {11},
    258: {11},
}


def machine_name(number: int, bits: int, little_endian: bool, flags: int) -> str:
    name = _NAMES.get((number, bits, little_endian)) or ACCELERATORS.get(number)
    if name == "armv7l" and flags & _ARM_SOFT_FLOAT:
        return "armel"
    return name or f"machine-{number}-{bits}{'le' if little_endian else 'be'}"
