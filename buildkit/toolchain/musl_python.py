"""Build the Python for musl, and the static libraries that all its versions share."""

from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.core.context import Context
from buildkit.core.files import link_tree
from buildkit.core.ledger import Ledger
from buildkit.network import conda
from buildkit.target.profile import Arch
from buildkit.toolchain import musl
from buildkit.toolchain.compilers import default_compilers, get_gcc

_ZONES, _LICENCES = "share/zoneinfo", "share/licenses"


@dataclass(frozen=True)
class Part:
    """CPython or a library of its, as an SBOM lists it."""

    name: str
    version: str
    licence: str
    licence_files: tuple[Path, ...]


def build_python(
    context: Context, release: str, arch: Arch, *, native: Path, free_threaded: bool
) -> Path:
    """Return the prefix of a CPython for musl, and build it on first use.

    `native` is the executable of the same version from conda-forge, which runs here.
    """
    sysroot, openssl = musl.get(context, musl.from_source(arch)), get_openssl(context, arch)
    variables = musl.gcc_variables(get_gcc(context, arch), sysroot)
    tools = {
        "BUILD_CC": str(default_compilers(context).cc),
        "TCLSH": str(native.with_name("tclsh")),
    }
    libraries = musl.get_runtime(
        context,
        "python-libraries",
        musl.runtime_versions("python-libraries")[-1],
        variables | tools,
        arch=arch,
        built_with=sysroot.identity,
    )

    def add_zones_and_licences(prefix: Path) -> None:
        link_tree(native.parents[1] / _ZONES, prefix / _ZONES)
        for each in (sysroot.root, openssl, libraries):
            link_tree(each / _LICENCES, prefix / _LICENCES)

    folders = {"BUILD_PYTHON": native, "OPENSSL": openssl, "LIBRARIES": libraries}
    return musl.get_runtime(
        context,
        "cpython-free-threaded" if free_threaded else "cpython",
        release,
        variables | {name: str(path) for name, path in folders.items()},
        arch=arch,
        built_with=(openssl.name, libraries.name),
        finish=add_zones_and_licences,
    )


def get_openssl(context: Context, arch: Arch) -> Path:
    """Return a folder with OpenSSL's headers and static libraries, and build it on first use."""
    sysroot = musl.get(context, musl.from_source(arch))
    # A lock file may come from a release that built no OpenSSL, and so pins no Perl.
    is_unpinned = context.ledger.is_frozen and context.ledger.omits("conda", "perl")
    perl = conda.program(replace(context, ledger=Ledger()) if is_unpinned else context, "perl")
    return musl.get_runtime(
        context,
        "openssl",
        musl.runtime_versions("openssl")[-1],
        musl.gcc_variables(get_gcc(context, arch), sysroot) | {"PERL": str(perl)},
        arch=arch,
        built_with=sysroot.identity,
    )


def parts_of(prefix: Path, release: str) -> list[Part]:
    """Return what the Python in `prefix` is made of: CPython itself, zlib, OpenSSL and so on."""

    def texts(name: str) -> tuple[Path, ...]:
        return tuple(sorted((prefix / _LICENCES / name).iterdir()))

    libraries = [
        Part(name, version, source["licence"], texts(name))
        for name, releases in musl.runtime_sources().items()
        for version, source in releases.items()
        if "licence" in source
    ]
    return [Part("python", release, "PSF-2.0", texts("cpython")), *libraries]
