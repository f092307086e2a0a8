"""Model the jars of one audit as a class path, and find the libraries that a JVM would load.

This takes knowing how ND4J's backends and JavaCPP's presets are laid out in their jars.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from buildkit.audit.findings import library_table
from buildkit.audit.target import Target
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.jar import parse_properties
from buildkit.binary.loader import Link

API_CLASS = "org.nd4j.linalg.factory.Nd4j"
BACKPORT_FOLDER = "META-INF/buildkit"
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

_POM = re.compile(r"META-INF/maven/([^/]+)/([^/]+)/pom\.properties")

# A library that needs no libc looks like one for Linux, so its folder has to tell.
_OTHER_SYSTEM = re.compile(
    r"(?:^|[/_-])(?:android|aix|dragonfly\w*|(?:free|net|open)bsd|solaris|sunos)(?:$|[/_-])",
    re.IGNORECASE,
)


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
    if preset.startswith("cuda") and (versions := library_table("cuda_presets").get(javacpp)):
        return f"org.bytedeco:{preset}:{versions}-{javacpp}"
    return f"a version of org.bytedeco:{preset} that ends in -{javacpp}"


def platform_name(arch: str) -> str:
    """Return JavaCPP's name for Linux on a processor, which is also Maven's classifier."""
    return "linux-" + {"aarch64": "arm64", "armv7l": "armhf", "i686": "x86"}.get(arch, arch)


def preset_spelling(soname: str) -> str:
    """Return a JavaCPP preset's name for a library: gomp@.1 for libgomp.so.1."""
    stem, _, version = soname.removeprefix("lib").partition(".so")
    return f"{stem}@{version}" if version else stem


@dataclass(frozen=True)
class Resource:
    """A file in a jar: its `name` on the class path, and its `path` through any nested jars."""

    name: str
    jar: Artifact
    path: str
    text: str = ""


class ClassPath:
    """All the jars among an audit's inputs, as one JVM would see them."""

    def __init__(self, artifacts: Iterable[Artifact] = ()) -> None:
        self.jars = [artifact for artifact in artifacts if artifact.kind == "jar"]

    def find_class(self, name: str) -> Resource | None:
        file = f"{name.replace('.', '/')}.class"
        holders = (jar for jar in self.jars if file in jar.java.resources)
        return next((Resource(file, jar, jar.java.resources[file]) for jar in holders), None)

    def texts(self, name: str) -> list[Resource]:
        """Return every copy of a properties or service file."""
        return [each for each in self._texts if each.name == name]

    def natives(self, library: str) -> list[Resource]:
        """Return the JNI libraries, for every system, whose name matches a regex."""
        pattern = re.compile(rf".*/(?:lib)?{library}\.(?:so|dll|dylib)")
        return [each for each in self._relevant if pattern.fullmatch(each.name)]

    def preset_class(self, preset: str) -> Resource | None:
        """Return any class of a JavaCPP preset, such as openblas."""
        pattern = re.compile(rf"org/bytedeco/(?:{preset}/.*|javacpp/{preset})\.class")
        return next((each for each in self._relevant if pattern.fullmatch(each.name)), None)

    def versions(self, group: str) -> list[tuple[str, str, Resource]]:
        """Return the name, version and pom.properties of each Maven artifact in a group."""
        return [
            (match[2], version, each)
            for each in self._texts
            if (match := _POM.fullmatch(each.name)) and match[1] == group
            if (version := parse_properties(each.text).get("version"))
        ]

    def version_of(self, group: str, artifact: str) -> str | None:
        return next(
            (version for name, version, _ in self.versions(group) if name == artifact), None
        )

    @cached_property
    def is_assembled(self) -> bool:
        """Whether the jars look like an application's whole class path.

        One published jar, or classifier jars alone, lack the rest by design.
        """
        classes = [
            self.find_class(LOADER_CLASS) or self.version_of("org.bytedeco", "javacpp"),
            self.find_class(API_CLASS),
            *(self.find_class(backend.main_class) for backend in BACKENDS),
            *(self.preset_class(backend.preset) for backend in BACKENDS),
        ]
        has_natives = any(self.natives(backend.jni) for backend in BACKENDS)
        return sum(map(bool, classes)) + has_natives > 1

    def preloads(self, link: Link) -> bool:
        """Whether the JVM has the library, or JavaCPP loads it first from whichever jar has it."""
        requester = link.requester
        if link.name == "libjvm.so":
            return True
        if not UNPACKED_BY_JAVACPP.search(requester.path):
            return False
        return any(
            self.has_library(name, requester.elf.machine)
            for name in (link.name, LINKED_BY_JAVACPP.get(link.name, link.name))
        )

    def is_optional(self, library: Binary) -> bool:
        """Whether it is a preset's binding that ND4J brings along, and starts without."""
        return "org/bytedeco/" in library.path and any(
            re.fullmatch(backend.optional_jni, library.name) and self.natives(backend.jni)
            for backend in BACKENDS
        )

    def has_library(self, library: str, machine: str) -> bool:
        """Whether JavaCPP can unpack a library of this name for this processor."""
        return (library, machine) in self._libraries

    @cached_property
    def _libraries(self) -> set[tuple[str, str]]:
        return {
            (name, binary.elf.machine)
            for jar in self.jars
            for binary in jar.binaries
            if UNPACKED_BY_JAVACPP.search(binary.path) and binary.elf.libc != "other"
            for name in (binary.name, binary.elf.soname or binary.name)
        }

    @cached_property
    def _texts(self) -> list[Resource]:
        return [
            Resource(n, jar, path, text) for jar in self.jars for n, path, text in jar.java.texts
        ]

    @cached_property
    def _relevant(self) -> list[Resource]:
        return [
            Resource(name, jar, path)
            for jar in self.jars
            for name, path in jar.java.resources.items()
            if "jni" in name or name.startswith("org/bytedeco/")
        ]


def is_from_backport(binary: Binary) -> bool:
    """Whether a backport has added this library to its jar, for LD_LIBRARY_PATH to offer."""
    return binary.path.rpartition("!/")[2].startswith(f"{BACKPORT_FOLDER}/")


def binaries_for(jar: Artifact, target: Target, others: Sequence[Artifact] = ()) -> list[Binary]:
    """Return the libraries in a jar that a JVM on the target would load.

    If there are none, return those that come nearest, so that the findings say why. A classifier
    jar for another platform gives nothing if one of `others` has the same libraries for the target.
    """
    chosen = _chosen_on(target, [jar, *others])
    if own := [each for each in jar.binaries if each in chosen]:
        return own
    if {each.name for each in chosen}.intersection(each.name for each in jar.binaries):
        return []
    linux = [each for each in jar.binaries if is_for_linux(each)]
    same_cpu = [each for each in linux if each.elf.machine == target.arch]
    return same_cpu or linux or list(jar.binaries)


def _chosen_on(target: Target, jars: Sequence[Artifact]) -> set[Binary]:
    """Return the libraries in all the jars that a JVM on the target would choose."""
    binaries = (each for jar in jars if jar.kind == "jar" for each in jar.binaries)
    folders = {b: _resource_folder(b) for b in binaries if target.fits(b) and is_for_linux(b)}
    # JavaCPP looks in linux-x86_64-compat and its like before it looks in linux-x86_64.
    hidden = {
        (extended[1], each.name)
        for each, folder in folders.items()
        if (extended := _EXTENDED_FOLDER.fullmatch(folder))
    }
    return {each for each, folder in folders.items() if (folder, each.name) not in hidden}


def _resource_folder(binary: Binary) -> str:
    return binary.folder.rpartition("!/")[2]


def is_for_linux(binary: Binary) -> bool:
    return binary.elf.libc != "other" and not _OTHER_SYSTEM.search(_resource_folder(binary))
