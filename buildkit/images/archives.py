"""The layers and the environment of an image that Docker, podman, buildah or skopeo has saved."""

import json
import lzma
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.images.roots import Folder, Layers, Root, tarfile, zstd

_PREFERRED_ARCH = "amd64"
_SAVE = "Save it again, as with 'docker save IMAGE -o FILE'."
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)


@dataclass(frozen=True)
class Image:
    root: Root
    environment: Mapping[str, str]


@dataclass(frozen=True)
class _Manifest:
    config: Mapping[str, Any]
    layers: Sequence[str]
    """Their names in the archive, the lowest first."""


@contextmanager
def open_image(context: Context, path: Path) -> Iterator[Image]:
    """A tar file or a folder, in Docker's or OCI's layout. A plain tar file is a root by itself."""
    if not path.exists():
        raise InputError(
            f"There is no file {path}.", f"Save the image first: docker save {path} -o image.tar"
        )
    try:
        with ExitStack() as stack:
            saved = Folder(path) if path.is_dir() else Layers([stack.enter_context(_tar(path))])
            if not (manifest := _choose(context, path, saved)):
                yield Image(saved, {})
                return
            if lacking := [name for name in manifest.layers if not saved.find(name)]:
                raise InputError(f"{path} lacks its layer {lacking[0]}.", _SAVE)
            files = (stack.enter_context(saved.open(name)) for name in manifest.layers)
            root = Layers(stack.enter_context(tarfile.open(fileobj=each)) for each in files)
            variables = (manifest.config.get("config") or {}).get("Env") or ()
            yield Image(root, dict(each.partition("=")[::2] for each in variables))
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0].rstrip(":.")
        raise InputError(f"{path} is damaged or cut short: {reason}.", _SAVE) from error


def _tar(path: Path) -> tarfile.TarFile:
    if not tarfile.is_tarfile(path):
        raise InputError(f"{path} is not a tar file, and so no saved image.", _SAVE)
    return tarfile.open(path)


def _choose(context: Context, path: Path, saved: Root) -> _Manifest | None:
    """An archive may hold one image for several processors, and attestations beside them."""
    try:
        if not (found := {str(each.layers): each for each in _manifests(saved)}.values()):
            return None
        by_arch: dict[str, list[_Manifest]] = {}
        for each in (it for it in found if it.config.get("os", "linux") == "linux"):
            by_arch.setdefault(each.config.get("architecture", _PREFERRED_ARCH), []).append(each)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"The manifest of {path} is damaged.", _SAVE) from None
    if not by_arch:
        raise InputError(f"{path} holds no image for Linux.", "Save one that is.")
    arch = min(by_arch, key=lambda each: (each != _PREFERRED_ARCH, each != "arm64"))
    if len(by_arch[arch]) > 1:
        raise InputError(f"{path} holds {len(by_arch[arch])} images.", "Save just one of them.")
    if len(by_arch) > 1:
        context.warn(f"{path} is for {' and '.join(sorted(by_arch))}. This describes {arch}.")
    return by_arch[arch][0]


def _manifests(saved: Root) -> Iterator[_Manifest]:
    if saved.find("oci-layout"):
        yield from _described(saved, json.loads(saved.read("index.json")), "blobs/{}/{}")
    elif saved.find("manifest.json"):
        if isinstance(listed := json.loads(saved.read("manifest.json")), dict):
            yield from _described(saved, listed, "{1}")  # as the transport dir: writes it
        else:
            yield from (_Manifest(json.loads(saved.read(e["Config"])), e["Layers"]) for e in listed)


def _described(saved: Root, document: Mapping[str, Any], place: str) -> Iterator[_Manifest]:
    """The images that an OCI index or manifest leads to. Other platforms' are often left out."""

    def blob(descriptor: Mapping[str, str]) -> str:
        return place.format(*descriptor["digest"].split(":"))

    if "layers" in document:
        config = json.loads(saved.read(blob(document["config"])))
        yield _Manifest(config, list(map(blob, document["layers"])))
    elif not (present := list(filter(saved.find, map(blob, document["manifests"])))):
        raise LookupError
    else:
        for name in present:
            yield from _described(saved, json.loads(saved.read(name)), place)
