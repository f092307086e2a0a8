"""Choose a release of a project on the package index, and download its sdist into the cache."""

import glob
import re
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.specifiers import SpecifierSet

from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, write_if_changed
from buildkit.core.versions import allows_python
from buildkit.index.cache import PARTIAL, offline_fallback
from buildkit.network import settings as network

if TYPE_CHECKING:
    from buildkit.index.client import File

_SOURCES = ("index-url", "extra-index-url", "find-links", "no-index")


class UnknownProjectError(UnavailableError):
    """Every index has answered, and none has the name."""


def choose_sdist(
    context: Context, name: str, versions: str, python: str, sha256: str | None = None
) -> tuple[str, Path]:
    """Return the newest version that fits the specifier `versions` and `python`, and its sdist.

    With `sha256`, the specifier must be exact. Offline, the last choice is repeated.
    """
    exact = versions[2:] if re.fullmatch(r"==[^,*]+", versions) else ""
    choices = context.folder("downloads", "sdists")
    last = choices / f"{name}-choice-{fingerprint(versions, python)}.sdist"
    if sha256 or context.offline:
        version = exact or (last.read_text("utf-8") if last.is_file() else "")
        if not version:
            context.require_network(f"{name}{versions} for Python {python}")
        return version, fetch_sdist(context, name, version, sha256)

    # Only here, since a build with a warm cache should not wait for the HTTP client to load.
    from buildkit.index.client import Indexes, hashes_of

    with context.scratch() as scratch:
        indexes = Indexes(context, settings := network.read_settings(), scratch)
        if not (files := indexes.files(name)):
            raise UnknownProjectError(f"The package index has no project {name}.")
    wanted = SpecifierSet(versions, prereleases=settings.pip_flag("pre") or None)
    chosen = _newest_sdist(name, files, wanted, python, exact=bool(exact))
    _warn_if_yanked(context, name, version := str(chosen.version), chosen.link.yank_reason)
    path = fetch_sdist(context, name, version, hashes_of(chosen.link).get("sha256"))
    write_if_changed(last, version)
    return version, path


def _newest_sdist(
    name: str, files: list["File"], wanted: SpecifierSet, python: str, *, exact: bool
) -> "File":
    """Return the sdist of the newest release that fits, or fail if it has only wheels.

    An older release is never taken in its place, since that may be years behind.
    """
    offered = [each for each in files if exact or each.link.yank_reason is None]
    if not (fitting := [each for each in offered if wanted.contains(each.version, True)]):
        newest = sorted({each.version for each in files})[-5:]
        yanked = "" if exact or offered == files else " that is not yanked"
        raise UnavailableError(
            f"The package index has no release of {name}{wanted}{yanked}.",
            f"Name one of its versions, of which the newest are {', '.join(map(str, newest))}.",
        )
    usable = [
        it for it in fitting if allows_python(it.link.requires_python, python, any_patch=True)
    ]
    if not usable:
        last = max(fitting, key=lambda each: each.version)
        raise InputError(
            f"{name} {last.version} needs Python {last.link.requires_python}, not {python}.",
            "Choose such a version with --python.",
        )
    version = max(wanted.filter(each.version for each in usable))
    if sdists := [each for each in usable if each.version == version and not each.tags]:
        return min(sdists, key=lambda each: each.link.yank_reason is not None)
    fix = "Build it from its repository, as git+URL@REF, or from a checkout's folder."
    if older := [each.version for each in offered if not each.tags and each.version < version]:
        fix += f" The last release with an sdist is {name}=={max(older)}."
    raise UnavailableError(
        f"The package index has only wheels of {name} {version}, and no sdist to build.",
        f"{fix}\nTo take one of those wheels if it suits the target, use 'buildkit wheelhouse'.",
    )


def _warn_if_yanked(context: Context, name: str, version: str, reason: str | bool | None) -> None:
    if reason is not None:  # an index that speaks JSON may say only "true"
        why = f": {reason.strip().rstrip('.')}" if reason and isinstance(reason, str) else ""
        context.warn(f"{name} {version} was yanked from the index{why}.")


def fetch_sdist(
    context: Context, name: str, version: str, sha256: str | None, url: str | None = None
) -> Path:
    """Return the sdist, or the archive at `url`, downloading it unless the cache has it intact."""
    folder, stem = context.folder("downloads", "sdists"), f"{name}-{version}"
    # With a checksum any copy will do. Without, only one from the same place: it may be a fork.
    places = [url] if url else network.read_settings().pip_list(*_SOURCES)
    key, start = fingerprint(sha256 or list(map(network.without_login, places))), glob.escape(stem)
    path = folder / (f"{stem}-{key}.sdist" if url else f"{stem}-index-{key}.sdist")
    with context.lock(f"downloads-{stem}.sdist"):
        others = [*folder.glob(f"{start}-index-*.sdist"), *folder.glob(f"{start}.sdist")]
        others = [each for each in others if not each.stem.endswith(PARTIAL)]
        if context.offline and others and not (sha256 or url or path in others):
            path = offline_fallback(context, f"source of {name} {version}", others)
        for copy in folder.glob(f"{start}*.sdist") if sha256 else [path]:
            cache.hold(copy)
            if copy.is_file() and sha256 in (None, file_digest(copy)):
                copy.touch()  # for pruning by age
                return copy
        if path.is_file():
            context.warn(f"The cached {path} is damaged, and must be downloaded again.")
        context.require_network(f"{name} {version}")
        context.step(f"Downloading {name} {version}", "downloading")
        return _download(context, name, version, sha256, url, path)


def _download(
    context: Context, name: str, version: str, sha256: str | None, url: str | None, path: Path
) -> Path:
    # Only here, since a build with a warm cache should not wait for the HTTP client to load.
    from unearth import Link

    from buildkit.index.client import Indexes, hashes_of

    def matching(files: list["File"]) -> list[Link]:
        links = [each.link for each in files if each.has_version(version) and not each.tags]
        return sorted(links, key=lambda link: hashes_of(link).get("sha256") != sha256)

    with context.scratch() as scratch:
        indexes = Indexes(context, network.read_settings(), scratch)
        # The checksum vouches for the file, whichever index fails.
        enough = (lambda files: bool(matching(files))) if sha256 else None
        links = [Link(url)] if url else matching(indexes.files(name, enough))
        if not links:
            raise UnavailableError(
                f"The package index offers no sdist of {name} {version}.",
                "Check the version and pip's index settings (pip config list), or use --source.",
            )
        _warn_if_yanked(context, name, version, links[0].yank_reason)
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
            fix = f"{error.cure}\nOr fetch it in another way, and give it with --source."
            raise UnavailableError(error.cause, fix) from error
    return path
