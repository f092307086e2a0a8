"""Add a built wheel's SBOM (PEP 770) and licence texts, and take this machine's paths out of it.

That code is linked statically, bundled as a shared library, or vendored in the source.
"""

import mmap
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from packaging.utils import canonicalize_name

from buildkit.binary.elf import read_elf_tables
from buildkit.binary.wheel import parse_metadata
from buildkit.builder.env.libraries import without_shared_library
from buildkit.builder.env.prepare import Environment
from buildkit.core.files import file_digest
from buildkit.core.ledger import Input
from buildkit.core.toml import read_toml
from buildkit.network import conda
from buildkit.records import sbom
from buildkit.toolchain.cargo import RustBuild
from buildkit.toolchain.musl import runtime_versions

_LICENCE_NAMES = ("licen", "copying", "copyright", "notice")
# In the type names of libstdc++'s own exceptions, which stripping does not remove.
_STATIC_RUNTIME_MARK = b"N9__gnu_cxx24__concurrence_lock_errorE"
_LLVM_RUNTIME_MARK = b"libc++abi: "
_RUST_COPYRIGHT = "share/doc/rust/COPYRIGHT-library.html"
_STATIC_CUDA_MARK = b"cudaErrorInsufficientDriver"

SBOM_FILE = "sboms/buildkit.cdx.json"


@dataclass(frozen=True)
class Component:
    """A third party's library that is in the wheel."""

    name: str
    how: Literal["static", "bundled", "vendored"]
    version: str = ""
    purl: str = ""
    sha256: str = ""
    licence: str = ""
    licence_files: tuple[Path, ...] = ()
    reference: str = ""
    """Where its name alone may not tell it from the others, as with two versions of a crate."""

    @property
    def key(self) -> str:
        return self.reference or self.name

    def as_cyclonedx(self) -> sbom.Entry:
        return sbom.library(
            self.name,
            self.version,
            ref=self.key,
            purl=self.purl,
            licenses=sbom.licenses(self.licence),
            properties=[{"name": "buildkit:included", "value": self.how}],
            hashes=sbom.hashes(self.sha256),
        )


def add_sbom_and_licences(
    environment: Environment,
    dist_info: Path,
    bundled: Mapping[str, Path],
    vendored: Mapping[str, Path],
) -> None:
    """Add the SBOM and licences to an unpacked wheel, and take this machine's paths out of it.

    `bundled` says where each copied library came from, and `vendored` where each source is.
    """
    context, tree = environment.runner.context, dist_info.parent
    components = _find_components(environment, tree, bundled, vendored)
    _write_sbom(dist_info, components, context.ledger.used)
    _copy_licences(dist_info, components)
    if source := environment.runner.source:
        _hide_source_path(dist_info, source.copy)
    _hide_home_in_cython_output(tree, context.home)
    _hide_home_in_old_rpaths(tree, context.home)
    for each in components:
        if each.how != "vendored" and not each.licence_files:
            context.note(f"The wheel includes {each.name}, whose licence text was not found.")
        if each.how != "vendored" and conda.is_gpl(each.licence):
            context.warn(
                f"The wheel includes {each.name}, which is under {each.licence}. If you pass the "
                "wheel on, those terms apply to it."
            )
    if leaking := files_containing(tree, os.fsencode(f"{context.home}{os.sep}")):
        context.warn(
            f"The project puts a path of this machine into {', '.join(leaking)}, so the wheel "
            "depends on BUILDKIT_HOME."
        )


def files_containing(tree: Path, text: bytes) -> list[str]:
    """Return the files of the tree that contain those bytes."""
    holding = []
    for path in sorted(tree.rglob("*")):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if data.find(text) >= 0:
                    holding.append(path.relative_to(tree).as_posix())
    return holding


def _find_components(
    environment: Environment, tree: Path, bundled: Mapping[str, Path], vendored: Mapping[str, Path]
) -> list[Component]:
    """Return the third parties' libraries in `tree`, which is the unpacked wheel."""
    found = [*_from_conan(environment, bundled), *_from_toolchain(environment, tree, bundled)]
    found += _from_rust(environment.rust) if environment.rust else ()
    for name, folder in vendored.items():
        found.append(Component(name, "vendored", licence_files=_licence_files(folder)))
    return sorted({each.key: each for each in found}.values(), key=lambda each: each.key)


def _from_conan(environment: Environment, bundled: Mapping[str, Path]) -> Iterator[Component]:
    for package in environment.dependencies.packages:
        if package.linked and (folder := package.folder):
            copied = any(origin.is_relative_to(folder) for origin in bundled.values())
            texts = sorted(path for path in (folder / "licenses").rglob("*") if path.is_file())
            yield Component(
                package.name,
                "bundled" if copied else "static",
                package.version,
                f"pkg:conan/{package.name}@{package.version}?rrev={package.revision}",
                licence=package.licence,
                licence_files=tuple(texts),
            )


def _from_toolchain(
    environment: Environment, tree: Path, bundled: Mapping[str, Path]
) -> Iterator[Component]:
    """Yield the compilers' runtimes and the named native libraries that are in the wheel."""
    toolchain = environment.toolchain
    compilers, cuda = toolchain.compilers, toolchain.cuda
    prefixes = [compilers.prefix, environment.libraries]
    prefixes += [each.prefix for each in (cuda, toolchain.fortran) if each]
    installed = {prefix: conda.packages_in(prefix) for prefix in prefixes if prefix}
    packages = [package for each in installed.values() for package in each]

    def describe(name: str, how: Literal["static", "bundled"], file: Path) -> Component:
        real = file.resolve()
        if toolchain.own_runtimes and real.is_relative_to(toolchain.sysroot.root):
            return _from_llvm(name, how, toolchain.sysroot.root)
        owners = (
            each
            for prefix, in_prefix in installed.items()
            for each in in_prefix
            if real.is_relative_to(prefix) and str(real.relative_to(prefix)) in each.files
        )
        if (package := next(owners, None)) is None:
            return Component(name, how, sha256=file_digest(file))
        # Of the packages that one recipe makes, as for FreeType, only one may have the texts.
        release = package.version, package.licence
        siblings = (each for each in packages if (each.version, each.licence) == release)
        texts = next(filter(None, (each.licence_files for each in (package, *siblings))), ())
        if "GCC-exception" in package.licence:
            # GCC's packages carry the exception only, and not all do. Make's has the GPL itself.
            texts = (*prefix_texts("gcc_impl_linux-64"), *_gpl_text(toolchain.make))
        return replace(_from_conda(package, how), name=name, licence_files=texts)

    def prefix_texts(name: str) -> tuple[Path, ...]:
        return next((each.licence_files for each in packages if each.name == name), ())

    conan = [each.folder for each in environment.dependencies.packages if each.folder]
    for origin in bundled.values():
        if not any(origin.is_relative_to(folder) for folder in conan):
            yield describe(origin.name.partition(".so")[0], "bundled", origin)
    if toolchain.libraries and (fetched := environment.libraries):
        yield from (_from_conda(each, "static") for each in without_shared_library(fetched))
    if toolchain.static_runtime and files_containing(tree, _STATIC_RUNTIME_MARK):
        for name in ("libstdc++", "libgcc"):
            if archive := compilers.find_library(f"{name}.a"):
                yield describe(name, "static", archive)
    if toolchain.own_runtimes and files_containing(tree, _LLVM_RUNTIME_MARK):
        yield _from_llvm("libc++", "static", toolchain.sysroot.root)
    if cuda and files_containing(tree, _STATIC_CUDA_MARK):
        archives = (
            each for folder in cuda.library_folders for each in folder.glob("libcudart_st*")
        )
        yield from (describe("libcudart", "static", archive) for archive in archives)


def _from_conda(package: conda.CondaPackage, how: Literal["static", "bundled"]) -> Component:
    name, version = package.name, package.version
    purl = f"pkg:conda/{name}@{version}?build={package.build}"
    return Component(
        name, how, version, purl, package.sha256, package.licence, package.licence_files
    )


def _from_rust(build: RustBuild) -> Iterator[Component]:
    rust, digests = build.rust, {(it.name, it.version): it.digest for it in build.crates.inputs}
    if not any(build.objects.rglob("*.d")):
        return  # the project has done without its Rust
    texts = (*rust.root.glob(".licences/rust-[0-9]*/*"), *rust.root.glob(_RUST_COPYRIGHT))
    yield Component(
        "rust-std",
        "static",
        rust.version,
        f"pkg:generic/rust-std@{rust.version}",
        licence="MIT OR Apache-2.0",
        licence_files=tuple(sorted(texts)),
    )
    for folder in build.compiled_crates():
        package = read_toml(folder / "Cargo.toml")["package"]
        name, version = package["name"], str(package.get("version", "0.0.0"))
        digest = digests.get((name, version), "")
        yield Component(
            name,
            "static",
            version,
            f"pkg:cargo/{name}@{quote(version)}",
            digest if len(digest) == 64 else "",  # or else git's commit
            package.get("license", "").replace("/", " OR "),  # as old crates write it
            _licence_files(folder),
            reference=f"{name}-{version}",
        )


def _from_llvm(name: str, how: Literal["static", "bundled"], sysroot: Path) -> Component:
    version, texts = runtime_versions("llvm-runtimes")[-1], _licence_files(sysroot / "licenses")
    purl = f"pkg:conan/llvm-runtimes@{version}"
    return Component(name, how, version, purl, "", "Apache-2.0 WITH LLVM-exception", texts)


def _gpl_text(make: Path) -> tuple[Path, ...]:
    packages = conda.packages_in(make.parents[1])
    return next(each.licence_files for each in packages if each.name == "make")


def _licence_files(folder: Path) -> tuple[Path, ...]:
    files = sorted(path for path in folder.glob("*") if path.is_file())
    return tuple(path for path in files if path.name.lower().startswith(_LICENCE_NAMES))


def _hide_home_in_cython_output(tree: Path, home: Path) -> None:
    """Rewrite the header paths in the comments of generated sources, which setuptools packs."""
    for source in tree.rglob("*.c*"):
        is_source = source.suffix in (".c", ".cpp") and source.is_file()
        if is_source and (text := source.read_bytes()).startswith(b"/* Generated by Cython"):
            source.write_bytes(text.replace(os.fsencode(f"{home}{os.sep}"), b"buildkit/"))


def _hide_home_in_old_rpaths(tree: Path, home: Path) -> None:
    """Blank the rpaths that the repair has removed, whose text patchelf leaves in the file."""
    from elftools.elf.elffile import ELFFile

    marker = os.fsencode(f"{home}{os.sep}")
    # The last part stays, since a linker may share it with a symbol's name.
    folders = re.compile(re.escape(marker) + rb"(?:[^\0]*/)?")
    for file in (tree / name for name in files_containing(tree, marker)):
        elf = read_elf_tables(file)
        if not elf.needed or str(home) in ":".join((*elf.needed, *elf.rpath, *elf.runpath)):
            continue
        with file.open("r+b") as opened:
            if strings := ELFFile(opened).get_section_by_name(".dynstr"):
                blanked = folders.sub(lambda old: b"X" * len(old[0]), strings.data())
                opened.seek(strings["sh_offset"])
                opened.write(blanked)


def _write_sbom(
    dist_info: Path, components: Sequence[Component], inputs: Collection[Input]
) -> None:
    metadata = parse_metadata((dist_info / "METADATA").read_bytes())
    name, version = canonicalize_name(metadata.name), metadata.version
    purl = sbom.pypi_purl(name, version)
    text = sbom.sbom_text(
        sbom.library(name, version, ref=purl, purl=purl, pedigree=_pedigree(sorted(inputs))),
        [each.as_cyclonedx() for each in components],
        {purl: [each.key for each in components]},
    )
    (dist_info / SBOM_FILE).parent.mkdir(exist_ok=True)
    (dist_info / SBOM_FILE).write_text(text, "utf-8")


def _hide_source_path(dist_info: Path, source: Path) -> None:
    """Rewrite the source's address in a backend's own SBOM, such as maturin's."""
    address = re.compile(rb'file://[^"]*?/' + re.escape(os.fsencode(Path(*source.parts[-2:]))))
    for path in (dist_info / SBOM_FILE).parent.glob("*.json"):
        path.write_bytes(address.sub(b"file:///source", path.read_bytes()))


def _copy_licences(dist_info: Path, components: Sequence[Component]) -> None:
    for component in components:
        folder = dist_info / "licenses/third-party" / re.sub(r"[^\w+-]", "_", component.key)
        for text in component.licence_files:
            folder.mkdir(parents=True, exist_ok=True)
            copy = folder / text.name
            while copy.exists():
                copy = copy.with_name(f"_{copy.name}")
            shutil.copyfile(text, copy)


def _pedigree(inputs: Sequence[Input]) -> dict[str, Any]:
    """Describe the source that the wheel was built from, and the patches."""
    sources = (each for each in inputs if each.kind == "source" and each.digest)
    return {
        "ancestors": [
            {"type": "library", "name": it.name, "version": it.version}
            | {"hashes": sbom.hashes(it.digest)}
            for it in sources
        ],
        "patches": [
            {"type": "unofficial", "diff": {"url": f"{quote(each.name)}#sha256={each.digest}"}}
            for each in inputs
            if each.kind == "patch"
        ],
    }
