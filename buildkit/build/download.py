"""Fetching sdists from the package index that pip is set up for."""

import ast
import ssl
from pathlib import Path
from typing import cast

import httpx2
from unearth import Link, PackageFinder
from unearth.fetchers import Fetcher, PyPIClient

from buildkit.core import entries, pip
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.core.files import file_digest, replacing

_TIMEOUT_SECONDS = 60
_CURE = "Check the network and pip's index settings (pip config list), or use --source."


def fetch_sdist(
    context: Context, name: str, version: str, sha256: str | None, url: str | None = None
) -> Path:
    """The sdist, or the archive at `url`, from the cache if it is there and sound."""
    label = f"{name} {version}"
    path = context.folder("downloads", "sdists") / f"{name}-{version}.sdist"
    entries.hold(path)
    with context.lock(f"downloads-{path.name}"):
        if path.is_file() and sha256 in (None, file_digest(path)):
            path.touch()  # for pruning by age
            return path
        if path.is_file():
            context.warn(f"The cached {path} is damaged, and must be downloaded again.")
        context.require_network(label)
        context.step(f"Downloading {label}")
        try:
            finder = _finder(context, name)
            link = Link(url) if url else _find(finder, name, version)
            with replacing(path) as partial:
                _save(context, finder, link, partial)
                expected = sha256 or next(iter((link.hash_option or {}).get("sha256", ())), None)
                if expected not in (None, actual := file_digest(partial)):
                    raise UnavailableError(
                        f"Checksum mismatch for {link.filename}: expected SHA-256 {expected}, "
                        f"got {actual}. The download was discarded.",
                        "Try again. If it persists, the index serves another file than the one "
                        "expected; use another index, or --source with a copy that you trust.",
                    )
        except httpx2.HTTPError as error:
            # The text of a status error holds the address, and so perhaps a password.
            status = isinstance(error, httpx2.HTTPStatusError) and error.response.status_code
            cure = f"Check the network, or fetch {url} and give it with --source." if url else _CURE
            reason = f"HTTP status {status}" if status else error
            raise UnavailableError(f"Cannot download {label}: {reason}.", cure) from error
    return path


def _finder(context: Context, name: str) -> PackageFinder:
    settings = _pip_settings(context)
    indexes = settings.get("index-url", "").split() or [
        source["url"] for source in PackageFinder().sources
    ]
    indexes += settings.get("extra-index-url", "").split()
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        indexes = []
    trusted = settings.get("trusted-host", "").split()
    certificates = settings.get("cert")
    client = PyPIClient(
        trusted_hosts=trusted,
        verify=ssl.create_default_context(cafile=certificates) if certificates else True,
        timeout=_TIMEOUT_SECONDS,
    )
    finder = PackageFinder(
        cast(Fetcher, client),
        index_urls=indexes,
        find_links=settings.get("find-links", "").split(),
        no_binary=[name],
        ignore_compatibility=True,
    )
    if not indexes:
        finder.sources = [source for source in finder.sources if source["type"] != "index"]
    return finder


def _pip_settings(context: Context) -> dict[str, str]:
    listed = pip.run_pip(context, ["config", "list"]).output.splitlines()
    settings: dict[str, str] = {}
    for section in ("global.", "install.", "download.", ":env:."):
        for line in listed:
            if line.startswith(section):
                key, _, value = line.removeprefix(section).partition("=")
                settings[key] = ast.literal_eval(value)
    return settings


def _find(finder: PackageFinder, name: str, version: str) -> Link:
    """As with pip, an index that cannot be reached matters only if no other has the release."""
    unreachable = None
    for source in list(finder.sources):
        finder.sources = [source]
        try:
            if best := finder.find_best_match(f"{name}=={version}").best:
                return best.link
        except httpx2.TransportError as error:
            unreachable = error
    raise unreachable or UnavailableError(
        f"The package index offers no sdist of {name} {version}.", f"Check the version. {_CURE}"
    )


def _save(context: Context, finder: PackageFinder, link: Link, path: Path) -> None:
    with finder.session.get_stream(link.normalized) as response, path.open("wb") as file:
        response.raise_for_status()
        total = int(response.headers.get("Content-Length", 0))
        for chunk in response.iter_bytes(1 << 20):
            file.write(chunk)
            context.progress(file.tell() >> 10, total >> 10, "KiB")
