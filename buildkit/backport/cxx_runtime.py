"""Make the wheel that gives backported wheels a new libstdc++.

Two copies of libstdc++ in a process crash it. So this one keeps its soname, all backported wheels
share it, and a .pth file loads it before any module can load the system's.
"""

import csv
import hashlib
import io
import struct
import time
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from buildkit.audit.system_libraries import CXX_RUNTIME, CXX_RUNTIME_PACKAGE, LIBSTDCXX
from buildkit.binary.wheel import WheelName, record_digest
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import DEFAULT_EPOCH, data_folder
from buildkit.network import conda
from buildkit.records import sbom

_GCC = "16.2.0"
# One exact build, so that wheels which were backported apart can be installed together. The audit
# lists its symbol versions. It lacks the text of the GPL, which GNU Make's package has.
_PACKAGES = (f"libstdcxx =={_GCC} *_7", "make ==4.4.1")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_ALLOCATED = 2


@dataclass(frozen=True)
class CxxRuntime:
    """The runtime's wheel, in the cache."""

    wheel: Path

    @property
    def requirement(self) -> str:
        """What a backported wheel requires. No public index can offer a local version."""
        return f"{CXX_RUNTIME}=={WheelName.of(self.wheel).version}"


def get_cxx_runtime(context: Context, arch: str) -> CxxRuntime:
    """Return the runtime for a processor, and make it on first use. It runs on glibc 2.17."""
    prefix = conda.environment(context, "cxx-runtime", _PACKAGES, arch=arch)
    loader = (data_folder("toolchains") / "cxx_runtime.py").read_text("utf-8")
    key = fingerprint(prefix.name, loader, Path(__file__).read_bytes())
    name = f"cxx-runtime-{arch}-{key}"
    entry = context.cached("tools", name, lambda folder: _make_wheel(prefix, loader, arch, folder))
    return CxxRuntime(next(entry.glob("*.whl")))


def _make_wheel(prefix: Path, loader: str, arch: str, folder: Path) -> None:
    packages = {each.name: each for each in conda.packages_in(prefix)}
    origin, library = packages["libstdcxx"], (prefix / "lib" / LIBSTDCXX).resolve()
    loader = loader.replace("RELEASE = 0", f"RELEASE = {library.name.rpartition('.')[2]}")
    files = {  # Python runs .pth files in the order of their names
        f"0_{CXX_RUNTIME_PACKAGE}.pth": f"import {CXX_RUNTIME_PACKAGE}\n".encode(),
        f"{CXX_RUNTIME_PACKAGE}/__init__.py": loader.encode(),
        f"{CXX_RUNTIME_PACKAGE}/{LIBSTDCXX}": _stripped(library.read_bytes()),
    }
    texts = (*packages["make"].licence_files, *origin.licence_files)
    licences = {text.name: text.read_bytes() for text in texts}
    version = f"{_GCC}+buildkit.h{fingerprint(files, licences)[:8]}"
    stem, tag = f"{CXX_RUNTIME_PACKAGE}-{version}", f"py3-none-manylinux_2_17_{arch}"
    headers = [
        "Metadata-Version: 2.4",
        f"Name: {CXX_RUNTIME}",
        f"Version: {version}",
        f"Summary: The libstdc++ of GCC {_GCC}, for the wheels that buildkit has backported",
        f"Project-URL: Source, https://gcc.gnu.org/pub/gcc/releases/gcc-{_GCC}/",
        f"License-Expression: {origin.licence}",
        *(f"License-File: {name}" for name in licences),
    ]
    subject = sbom.library(CXX_RUNTIME, version, ref=CXX_RUNTIME)
    component = sbom.library(
        "libstdc++",
        origin.version,
        ref=LIBSTDCXX,
        purl=f"pkg:conda/{origin.name}@{origin.version}?build={origin.build}&channel=conda-forge",
        hashes=sbom.hashes(origin.sha256),
        licenses=sbom.licenses(origin.licence),
    )
    metadata = {
        "METADATA": "".join(f"{each}\n" for each in headers),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: buildkit\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "sboms/buildkit.cdx.json": sbom.sbom_text(subject, [component], {CXX_RUNTIME: [LIBSTDCXX]}),
    }
    files |= {f"{stem}.dist-info/licenses/{name}": text for name, text in licences.items()}
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in metadata.items()}
    _pack(files, f"{stem}.dist-info/RECORD", folder / f"{stem}-{tag}.whl")


def _pack(files: Mapping[str, bytes], record: str, wheel: Path) -> None:
    """Write a wheel with a fixed time. Builds share it, so SOURCE_DATE_EPOCH does not apply."""
    rows = [
        (name, record_digest("sha256", hashlib.sha256(content).digest()), len(content))
        for name, content in files.items()
    ]
    csv.writer(table := io.StringIO(), lineterminator="\n").writerows([*rows, (record, "", "")])
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in {**files, record: table.getvalue().encode()}.items():
            entry = zipfile.ZipInfo(name, time.gmtime(DEFAULT_EPOCH)[:6])
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def _stripped(library: bytes) -> bytes:
    """Return a 64-bit library without the sections that are not loaded, which come last in it.

    `strip` would take binutils for each processor.
    """
    (table,), (count, names) = (
        struct.unpack_from("<Q", library, 40),
        struct.unpack_from("<HH", library, 60),
    )
    sections = list(_SECTION.iter_unpack(library[table : table + count * _SECTION.size]))
    kept = [sections[0], *(each for each in sections if each[2] & _ALLOCATED)]
    content = bytearray(library[: sections[len(kept)][4]])
    start, size = sections[names][4:6]
    kept.append((*sections[names][:4], len(content), *sections[names][5:]))
    content += library[start : start + size]
    content += bytes(-len(content) % 8)
    struct.pack_into("<Q", content, 40, len(content))
    struct.pack_into("<HH", content, 60, len(kept), len(kept) - 1)
    return bytes(content) + b"".join(_SECTION.pack(*each) for each in kept)
