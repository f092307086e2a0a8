"""How ND4J's backends and JavaCPP's presets are laid out in their jars."""

import re
from dataclasses import dataclass

API_CLASS = "org.nd4j.linalg.factory.Nd4j"
LOADER_CLASS = "org.bytedeco.javacpp.Loader"
SERVICE = "META-INF/services/org.nd4j.linalg.factory.Nd4jBackend"

REQUIRED_CLASS_KEYS = (
    "affinitymanager",
    "blas.ops",
    "constantsprovider",
    "memorymanager",
    "native.ops",
    "ndarrayfactory.class",
    "shapeinfoprovider",
    "workspacemanager",
)
# Released files also name classes that are long gone, under keys that nothing reads, such as fft.
CLASS_KEYS = (*REQUIRED_CLASS_KEYS, "databufferfactory", "opexec", "random")
REQUIRED_KEYS = ("dtype", *REQUIRED_CLASS_KEYS)

UNPACKED_BY_JAVACPP = re.compile(r"(?:^|/)org/(?:bytedeco|nd4j)/")
LINKED_BY_JAVACPP = {"libopenblas_nolapack.so.0": "libopenblas.so.0"}
"""Names that it makes as symbolic links when it unpacks."""
PRELOADED_BY_ND4J = ("libgomp.so.1",)
"""What its presets have JavaCPP unpack from the classifier jar, beyond libnd4j itself."""
_EXTENDED_FOLDER = re.compile(r"(org/nd4j/.*/linux-[^/-]+)-[^/]+")

CUDA_PRESETS = {
    "1.5.2": "10.1-7.6",
    "1.5.4": "11.0-8.0",
    "1.5.5": "11.2-8.1",
    "1.5.6": "11.4-8.2",
    "1.5.7": "11.6-8.3",
    "1.5.8": "11.8-8.6",
    "1.5.9": "12.1-8.9",
    "1.5.10": "12.3-8.9",
    "1.5.11": "12.6-9.5",
    "1.5.12": "12.9-9.10",
}
"""The versions of CUDA and cuDNN that go with each JavaCPP."""


@dataclass(frozen=True)
class Backend:
    """The names under which one of ND4J's backends appears in jars."""

    artifact: str
    """The start of its Maven name."""
    main_class: str
    properties: str
    jni: str
    preset: str
    """The JavaCPP preset that it cannot start without."""
    preset_jni: str
    """A regex for the name of that preset's JNI library."""
    optional_jni: str
    """A regex for the bindings that come with it, and are loaded only if a program asks."""


CPU = Backend(
    "nd4j-native",
    "org.nd4j.linalg.cpu.nativecpu.CpuBackend",
    "nd4j-native.properties",
    "jnind4jcpu",
    "openblas",
    "jniopenblas(?:_nolapack)?",
    r"libjnimkl\w*\.so",
)
CUDA = Backend(
    "nd4j-cuda",
    "org.nd4j.linalg.jcublas.JCublasBackend",
    "nd4j-jcublas.properties",
    "jnind4jcuda",
    "cuda",
    "jnicuda(?:rt)?",
    r"libjni(?!(?:cuda|cudart|cublas|cusolver)\.)(?:cu|nccl|npp|nv)\w*\.so",
)
BACKENDS = (CPU, CUDA)


def matching_preset(preset: str, javacpp: str) -> str:
    """Name the release of a preset that belongs to a release of JavaCPP."""
    if preset.startswith("cuda") and javacpp in CUDA_PRESETS:
        return f"org.bytedeco:{preset}:{CUDA_PRESETS[javacpp]}-{javacpp}"
    return f"a version of org.bytedeco:{preset} that ends in -{javacpp}"


def platform_name(arch: str) -> str:
    """Return JavaCPP's name for Linux on a processor, which is also Maven's classifier."""
    return "linux-" + {"aarch64": "arm64", "armv7l": "armhf", "i686": "x86"}.get(arch, arch)


def preset_spelling(soname: str) -> str:
    """Return a JavaCPP preset's name for a library: gomp@.1 for libgomp.so.1."""
    stem, _, version = soname.removeprefix("lib").partition(".so")
    return f"{stem}@{version}" if version else stem


def without_extension(folder: str) -> str:
    """Return a folder of ND4J's with linux-x86_64 in place of linux-x86_64-avx2."""
    match = _EXTENDED_FOLDER.fullmatch(folder)
    return match[1] if match else folder
