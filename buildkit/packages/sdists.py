"""Fetching a release's source."""

import glob
from pathlib import Path

from buildkit.core import cache, network
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import UnavailableError
from buildkit.core.files import file_digest
from buildkit.core.logins import without_login
from buildkit.packages.caching import PARTIAL, stand_in

_SOURCES = ("index-url", "extra-index-url", "find-links", "no-index")


def fetch_sdist(
    context: Context, name: str, version: str, sha256: str | None, url: str | None = None
) -> Path:
    """The sdist, or the archive at `url`, from the cache if it is there and sound."""
    folder, stem = context.folder("downloads", "sdists"), f"{name}-{version}"
    # With a checksum any copy serves. Without, only one from the same place: it may be a fork.
    places = [url] if url else network.read_settings().pip_list(*_SOURCES)
    key, start = fingerprint(sha256 or list(map(without_login, places))), glob.escape(stem)
    path = folder / (f"{stem}-{key}.sdist" if url else f"{stem}-index-{key}.sdist")
    with context.lock(f"downloads-{stem}.sdist"):
        others = [*folder.glob(f"{start}-index-*.sdist"), *folder.glob(f"{start}.sdist")]
        if context.offline and others and not (sha256 or url or path in others):
            path = stand_in(context, f"source of {name} {version}", others)
        for copy in folder.glob(f"{start}*.sdist") if sha256 else [path]:
            cache.hold(copy)
            if copy.is_file() and sha256 in (None, file_digest(copy)):
                copy.touch()  # for pruning by age
                return copy
        if path.is_file():
            context.warn(f"The cached {path} is damaged, and must be downloaded again.")
        context.require_network(f"{name} {version}")
        context.step(f"Downloading {name} {version}")
        return _download(context, name, version, sha256, url, path)


def _download(
    context: Context, name: str, version: str, sha256: str | None, url: str | None, path: Path
) -> Path:
    # Only here, since a build with a warm cache should not wait for the HTTP client to load.
    from unearth import Link

    from buildkit.packages.indexes import File, Indexes, hashes_of

    def matching(files: list[File]) -> list[Link]:
        links = [each.link for each in files if each.has_version(version) and not each.tags]
        return sorted(links, key=lambda link: hashes_of(link).get("sha256") != sha256)

    with context.scratch() as scratch:
        indexes = Indexes(context, network.read_settings(), scratch)
        # The checksum vouches for the file, whichever index fails.
        enough = (lambda files: bool(matching(files))) if sha256 else None
        links = [Link(url)] if url else matching(indexes.files(name, enough))
        if not links:
            raise next(iter(indexes.skipped.values()), None) or UnavailableError(
                f"The package index offers no sdist of {name} {version}.",
                "Check the version and pip's index settings (pip config list), or use --source.",
            )
        if not url and indexes.report_skipped(vouched=bool(sha256)):
            path = path.with_stem(path.stem + PARTIAL)
        cache.hold(path)
        try:
            indexes.downloader.save_archive(
                f"{name} {version}",
                links[0].url,
                path,
                {"sha256": sha256} if sha256 else hashes_of(links[0]),
                lambda done, total: context.progress(done >> 10, total >> 10, "KiB"),
            )
        except UnavailableError as error:
            cure = f"{error.cure}\nOr fetch it in another way, and give it with --source."
            raise UnavailableError(error.cause, cure) from error
    return path
