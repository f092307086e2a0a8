"""`--as oci`: a container image, written with no container engine and no root.

The file has OCI's layout, which podman and Apptainer read, and also the manifest.json that
`docker load` needs unless it stores images in containerd.
"""

import gzip
import hashlib
import json
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from buildkit.bundle import stage
from buildkit.bundle.application import Application, Format
from buildkit.bundle.formats.tar import (
    Members,
    compressing,
    documents_of,
    members_of,
    mode_of,
    write_members,
)
from buildkit.bundle.portable import without_trampoline
from buildkit.bundle.settings import BundleSettings
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, inside, link_file, source_date_epoch
from buildkit.core.versions import version_key
from buildkit.probe.from_files import USUAL_PATH, probe_image
from buildkit.probe.image import open_layer_files
from buildkit.sandbox.installed import cached_tree
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile, Python

_LAYER_FORMAT = 2
_TYPE = "application/vnd.oci.image"
_COMPRESSIONS = {b"\x1f\x8b\x08": "+gzip", b"\x28\xb5\x2f": "+zstd"}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_USER = "65532:65532"  # a number, so that Kubernetes can tell that it is not root
_ETC = {
    "etc/passwd": b"root:x:0:0::/:/sbin/nologin\nnonroot:x:65532:65532::/tmp:/sbin/nologin\n",
    "etc/group": b"root:x:0:\nnonroot:x:65532:\n",
    "etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
}
_OLDEST_PYTHON = (3, 10)
"""An older Python in a base is there for the system's own tools."""
_LARGE_BYTES = 1 << 20
# Apptainer shows the user's home, with any packages in it. Logs are read from a pipe.
_VARIABLES = {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1"}
_FOR_THE_BASES_PROGRAM = ("Cmd", "Healthcheck", "OnBuild", "StopSignal")
_FOR_THE_BASES_PYTHON = ("PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV")


class _Layer(NamedTuple):
    file: Path
    digest: str
    unpacked_digest: str


class OciImage(Format):
    """An image with layers for a base or a libc, Python, the dependencies and the application."""

    suffix = ".oci.tar"
    default_profile = "manylinux_2_28"

    def choose_profile(self, context: Context, settings: BundleSettings) -> Profile:
        if not settings.base:
            return super().choose_profile(context, settings)
        with open_layer_files(context, settings.base):  # it refuses what is not an image
            base = probe_image(settings.base, context=context)
        if not settings.profile:
            is_old = version_key(base.python.version or "") < _OLDEST_PYTHON
            python = Python() if is_old else base.python
            return base.model_copy(update={"name": settings.base.name, "python": python})
        profile = load_profile(settings.profile)
        is_alike = (profile.arch, profile.libc.kind) == (base.arch, base.libc.kind)
        if not is_alike or version_key(profile.libc.version) > version_key(base.libc.version):
            wanted, found = (
                f"{it.libc.kind} {it.libc.version} on {it.arch}" for it in (profile, base)
            )
            raise InputError(
                f"Profile '{profile.name}' is for {wanted}, and {settings.base} has {found}.",
                "Leave out --profile, or name another base.",
            )
        return profile

    def write(self, context: Context, application: Application, file: Path) -> None:
        context.note(f"The image is {_write_image(context, application, file)}")


def _write_image(context: Context, application: Application, file: Path) -> str:
    """Write the image, and return its name and its digest."""
    with context.scratch() as scratch:
        base, layers = _read_base(context, application.settings.base, scratch)
        added = dict(_own_layers(context, application, scratch))
        layers += added.values()
        blobs: dict[str, Path | bytes] = {each.digest: each.file for each in layers}

        def add_json(kind: str, document: Mapping[str, Any]) -> dict[str, Any]:
            content = _json(document)
            blobs[digest := hashlib.sha256(content).hexdigest()] = content
            return _descriptor(f"{kind}.v1+json", digest, len(content))

        config = add_json("config", _config(application, base, layers, list(added)))
        manifest = add_json(
            "manifest",
            {
                "schemaVersion": 2,
                "mediaType": f"{_TYPE}.manifest.v1+json",
                "config": config,
                "layers": [_layer_descriptor(each) for each in layers],
            },
        )
        name = "-".join(re.findall("[a-z0-9]+", application.name.lower())) or "app"
        tag = f"localhost/{name}:latest"
        names = {"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": tag}
        index = {"schemaVersion": 2, "manifests": [manifest | {"annotations": names}]}
        for_docker = {
            "Config": f"blobs/{config['digest'].replace(':', '/')}",
            "RepoTags": [tag],
            "Layers": [f"blobs/sha256/{each.digest}" for each in layers],
        }
        members: Members = {
            **{f"blobs/sha256/{digest}": blob for digest, blob in blobs.items()},
            **dict.fromkeys(("blobs", "blobs/sha256"), scratch),
            "oci-layout": _json({"imageLayoutVersion": "1.0.0"}),
            "index.json": _json(index),
            "manifest.json": _json([for_docker]),
        }
        with file.open("wb") as stream:
            write_members(members, stream)
    return f"{tag}, with the digest {manifest['digest']}"


def _read_base(
    context: Context, base: Path | None, scratch: Path
) -> tuple[dict[str, Any], list[_Layer]]:
    """Return the base's configuration, and copies of its layers as they are."""
    if not base:
        return {}, []
    layers: list[_Layer] = []
    with open_layer_files(context, base) as (config, streams):
        for stream, unpacked in zip(streams, config["rootfs"]["diff_ids"], strict=True):
            with (copy := scratch / f"base-{len(layers)}").open("wb") as written:
                shutil.copyfileobj(stream, written)
            layers.append(_Layer(copy, file_digest(copy), unpacked.removeprefix("sha256:")))
    return config, layers


def _own_layers(
    context: Context, application: Application, scratch: Path
) -> Iterator[tuple[str, _Layer]]:
    """Yield each layer with its title. Those that change least come first.

    The application's layers are not cached, since the cache keeps no copy of a user's project. They
    are not compressed either, which would take most of the time after an edit.
    """
    (folder := scratch / "folder").mkdir()
    root = application.staged.root
    python = members_of(root / "python", "python")
    if not application.settings.base:
        system = _system_members(application, folder)
        yield "libc", _cached_layer(context, application, system, None, scratch / "libc")
    packages = f"{application.packages.relative_to(root)}/"
    dependencies: dict[str, Path | bytes] = {}
    for name, path in list(python.items()):
        if name.startswith(packages):
            dependencies[name] = python.pop(name)
        elif name.startswith("python/bin/") and _is_script(path):  # the image may have no shell
            dependencies[name] = without_trampoline(python.pop(name).read_bytes())
    fresh: Members = {**python, "python/.wh..wh..opq": b""}  # it hides any /python of the base
    for title, members in (("Python", fresh), ("dependencies", dependencies)):
        whole, key = _with_parents(members, folder), application.staged.key
        yield title, _cached_layer(context, application, whole, key, scratch / title)
    own = members_of(inside(root, stage.APP), "app") | documents_of(application, "about")
    large = {name: own.pop(name) for name in list(own) if own[name].lstat().st_size > _LARGE_BYTES}
    for title, files in (("large files", large), ("application", own)):
        if files:
            with (file := scratch / title).open("wb") as stream:
                write_members(_with_parents(files, folder), stream)
            yield title, _Layer(file, digest := file_digest(file), digest)


def _is_script(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"#!"


def _system_members(application: Application, folder: Path) -> Members:
    """Return what takes the place of a base: the libc that the test ran on, /etc and /tmp."""
    system, libraries = application.sandbox.system, inside(application.staged.root, stage.LIBRARIES)
    members: dict[str, Path] = {}
    for path in system.paths:
        members |= members_of(inside(system.root, path), path.lstrip("/"))
    in_tree = {each.name for each in libraries.glob("*.so*")}
    members = {name: path for name, path in members.items() if path.name not in in_tree}
    (temporary := folder.with_name("tmp")).mkdir()
    temporary.chmod(0o1700)
    return _with_parents({**members, **_ETC, "tmp": temporary}, folder)


def _with_parents(members: Members, folder: Path) -> Members:
    """Add the folders above the members, whose permissions would be up to the engine otherwise."""
    parents = {name.rpartition("/")[0] for name in members} - {"", *members}
    return (
        _with_parents({**members, **dict.fromkeys(parents, folder)}, folder) if parents else members
    )


def _cached_layer(
    context: Context, application: Application, members: Members, key: str | None, file: Path
) -> _Layer:
    """Put a compressed layer at `file`. It is cached under `key`, or else its members' hashes."""

    def identity(source: Path | bytes) -> object:
        if isinstance(source, bytes):
            return source
        if source.is_symlink():
            return str(source.readlink())
        return mode_of(source), source.is_file() and file_digest(source)

    def fill(entry: Path) -> None:
        with (entry / "layer").open("wb") as stream, compressing(stream) as compressed:
            write_members(members, compressed)
        with gzip.open(entry / "layer") as unpacked:
            digests = (
                file_digest(entry / "layer"),
                hashlib.file_digest(unpacked, "sha256").hexdigest(),
            )
        (entry / "digests").write_text(" ".join(digests))

    listing = [(name, key or identity(members[name])) for name in sorted(members)]
    kind = f"layer-{fingerprint(application.name, application.sandbox.profile.name, file.name)}"
    with cached_tree(context, kind, [_LAYER_FORMAT, source_date_epoch(), listing], fill) as entry:
        link_file(entry / "layer", file)
        return _Layer(file, *(entry / "digests").read_text().split())


def _config(
    application: Application, base: Mapping[str, Any], layers: list[_Layer], titles: list[str]
) -> dict[str, Any]:
    """Return the image's configuration: the base's, changed to start the application."""
    inherited = base.get("config") or {}
    settings = {key: it for key, it in inherited.items() if key not in _FOR_THE_BASES_PROGRAM}
    variables = dict(each.partition("=")[::2] for each in inherited.get("Env") or ())
    variables = {name: it for name, it in variables.items() if name not in _FOR_THE_BASES_PYTHON}
    path = f"{application.environment['PATH']}:{variables.get('PATH', USUAL_PATH)}"
    variables |= {**_VARIABLES, **application.environment, "PATH": path}
    if (settings.get("User") or "root").partition(":")[0] in ("root", "0"):
        settings["User"], variables["HOME"] = _USER, "/tmp"
    variables |= application.settings.environment or {}
    settings |= {
        "Env": [f"{name}={it}" for name, it in sorted(variables.items())],
        "Entrypoint": list(application.command),
        "WorkingDir": "/app",
    }
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(source_date_epoch()))
    # Engines expect one entry of the history for each layer.
    history = base.get("history") or [{}] * (len(layers) - len(titles))
    return {
        "created": created,
        "os": "linux",
        "architecture": _ARCHITECTURES[application.sandbox.profile.arch],
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{it.unpacked_digest}" for it in layers]},
        "history": [
            *history,
            *({"created": created, "created_by": f"buildkit bundle: {each}"} for each in titles),
        ],
    }


def _layer_descriptor(layer: _Layer) -> dict[str, Any]:
    with layer.file.open("rb") as stream:
        compression = _COMPRESSIONS.get(stream.read(3), "")
    return _descriptor(f"layer.v1.tar{compression}", layer.digest, layer.file.stat().st_size)


def _descriptor(kind: str, digest: str, size: int) -> dict[str, Any]:
    return {"mediaType": f"{_TYPE}.{kind}", "digest": f"sha256:{digest}", "size": size}


def _json(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
