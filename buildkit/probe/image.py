"""The layers and the environment of an image that Docker, podman, buildah or skopeo has saved."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.limits import parse_json
from buildkit.probe.rootfs import (
    MAX_READ_MB,
    SAVE_AGAIN,
    Folder,
    Layers,
    Root,
    decompressor_for,
    open_tar,
    tarfile,
)

_PREFERRED_ARCH = "amd64"
_MAX_LAYERS, _MAX_JSON_MB = 500, 16
_IMAGE_CONFIG_TYPES = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    None,
)


@dataclass(frozen=True)
class Image:
    root: Root
    environment: Mapping[str, str]


class _Layer(BaseModel, frozen=True):
    name: str
    """Its path in the archive."""
    digest: str | None = Field(None, pattern="^sha(256|512):")
    digest_is_unpacked: bool = False
    """Docker's own layout has only the digest of the uncompressed layer."""


class _Manifest(BaseModel):
    os: str
    architecture: str
    variables: Sequence[str]
    layers: tuple[_Layer, ...]
    """The lowest first."""


@contextmanager
def open_image(context: Context, path: Path) -> Iterator[Image]:
    """Open a tar file or folder in Docker's or OCI's layout, or a plain tar file of a root."""
    if not path.exists():
        raise InputError(
            f"There is no file {path}.", f"Save the image first: docker save {path} -o image.tar"
        )
    if not (path.is_dir() or path.is_file()):
        raise InputError(f"{path} is a pipe or a device, and not a file.", SAVE_AGAIN)
    with ExitStack() as stack:
        saved: Root = Folder(path)
        if path.is_file():
            file = stack.enter_context(path.open("rb"))
            saved = Layers([stack.enter_context(open_tar(context, file, str(path)))])
        if not (manifest := _choose(context, path, saved)):
            yield Image(saved, {})
            return
        if len(manifest.layers) > _MAX_LAYERS:
            raise InputError(
                f"{path} is over the limit of {_MAX_LAYERS} layers.", "Probe its base image."
            )
        layers = (_open_layer(context, path, saved, each) for each in manifest.layers)
        root = Layers(map(stack.enter_context, layers))
        yield Image(root, dict(each.partition("=")[::2] for each in manifest.variables))


@contextmanager
def _open_layer(
    context: Context, path: Path, saved: Root, layer: _Layer
) -> Iterator[tarfile.TarFile]:
    """Open a layer, after checking its digest."""
    if not (name := saved.find(layer.name)):
        raise InputError(f"{path} lacks its layer {layer.name}.", SAVE_AGAIN)
    title = f"The layer {layer.name} of {path}"
    with saved.open(name) as file:
        # A decompressor checks what it unpacks.
        digest = None if layer.digest_is_unpacked and decompressor_for(file) else layer.digest
        if digest:
            algorithm, _, expected = digest.partition(":")
            if hashlib.file_digest(file, algorithm).hexdigest() != expected:  # type: ignore[call-overload]
                raise InputError(
                    f"{title} is damaged or cut short: its digest differs.", SAVE_AGAIN
                )
        with open_tar(
            context, file, title, largest_needed=MAX_READ_MB << 20, is_verified=bool(digest)
        ) as archive:
            yield archive


def _choose(context: Context, path: Path, saved: Root) -> _Manifest | None:
    """The image to describe, where an archive holds one for each of several processors."""
    if not (saved.find("oci-layout") or saved.find("manifest.json")):
        return None
    try:
        found = {each.layers: each for each in _manifests(saved)}.values()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"The manifest of {path} is damaged.", SAVE_AGAIN) from None
    by_arch: dict[str, list[_Manifest]] = {}
    for each in (it for it in found if it.os == "linux"):
        by_arch.setdefault(each.architecture, []).append(each)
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
        yield from _described(saved, _json(saved, "index.json"), "blobs/{}/{}", set())
    elif isinstance(listed := _json(saved, "manifest.json"), dict):
        yield from _described(saved, listed, "{1}", set())  # as the transport dir: writes it
    else:
        for entry in listed:
            config = _json(saved, entry["Config"])
            digests = iter((config.get("rootfs") or {}).get("diff_ids") or ())
            layers = [
                _Layer(name=name, digest=next(digests, None), digest_is_unpacked=True)
                for name in entry["Layers"]
            ]
            yield _manifest(config, layers)


def _described(
    saved: Root, document: Mapping[str, Any], place: str, seen: set[str]
) -> Iterator[_Manifest]:
    """The images that an OCI index or manifest leads to, without attestations and signatures.

    The manifests that an index names for other platforms are often left out of the archive.
    """

    def blob(descriptor: Mapping[str, str]) -> str:
        return place.format(*descriptor["digest"].split(":"))

    if "manifests" in document:
        if not (present := list(filter(saved.find, map(blob, document["manifests"])))):
            raise LookupError
        for name in (each for each in present if each not in seen):
            seen.add(name)
            yield from _described(saved, _json(saved, name), place, seen)
    elif "subject" not in document and document["config"].get("mediaType") in _IMAGE_CONFIG_TYPES:
        layers = [_Layer(name=blob(each), digest=each["digest"]) for each in document["layers"]]
        yield _manifest(_json(saved, blob(document["config"])), layers)


def _manifest(config: Mapping[str, Any], layers: Sequence[_Layer]) -> _Manifest:
    return _Manifest(
        os=config.get("os", "linux"),
        architecture=config.get("architecture", _PREFERRED_ARCH),
        variables=(config.get("config") or {}).get("Env") or (),
        layers=tuple(layers),
    )


def _json(saved: Root, name: str) -> Any:
    return parse_json(saved.read(name, _MAX_JSON_MB), f"The image's {name}")
