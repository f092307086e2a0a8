"""Install programs and libraries from conda-forge or its mirror, with no conda and no root."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError, full_disk, is_full_disk
from buildkit.core.ledger import Input
from buildkit.network import settings as network
from buildkit.network.settings import conda_config, without_login

# These import requests and http.server, for which a build with a warm cache should not wait.
if TYPE_CHECKING:
    from buildkit.network.download import DownloadError
    from buildkit.network.relay import Relay, Reply

_NAME = "conda-forge"
# With these rattler keeps its copy of the repodata for as long as that is current, and can read
# a part of a package.
_CONDITIONS = ("if-none-match", "if-modified-since", "range")
_FRESHNESS = ("etag", "last-modified", "cache-control", "content-range", "accept-ranges")

OLDEST_GLIBC = "2.17"
_OWN_ARCH = "x86_64"
_LICENCES = ".licences"


class SolveError(UnavailableError):
    """conda-forge has no set of packages that meets the request."""

    unknown: Sequence[str] = ()
    """The names for which it has no package at all."""


@dataclass(frozen=True)
class CondaPackage:
    """One installed conda package."""

    name: str
    version: str
    build: str
    sha256: str
    licence: str
    licence_files: tuple[Path, ...]
    files: tuple[str, ...]
    """Relative to the prefix."""


def is_gpl(licence: str) -> bool:
    """Whether an SPDX expression is the GPL or the AGPL, with no exception and no other choice."""
    return bool(re.search(r"\bA?GPL", licence)) and not re.search(" (OR|WITH) ", licence)


def environment(
    context: Context,
    name: str,
    specs: Sequence[str],
    *,
    glibc: str = OLDEST_GLIBC,
    arch: str = _OWN_ARCH,
    adjust: Callable[[Path], None] | None = None,
    bounds: Sequence[str] = (),
    avoid: Sequence[str] = (),
) -> Path:
    """Return the prefix that holds `specs`, and install them on first use.

    Everything in it runs on `glibc` and `arch`. `adjust` edits a new prefix before it is trusted;
    its files are hard links into the package cache, so it must replace them and never edit them.
    `bounds` limit a new installation, and leave one that is cached or locked alone. It goes
    without the packages in `avoid` if other builds of the same releases allow that.
    """
    name = name_for(name, arch)

    def install(prefix: Path, pins: Sequence[Input]) -> list[Input]:
        context.require_network(name)
        context.step(f"Fetching {name} from conda-forge", phase="fetching")
        exact = [f"{pin.name} =={pin.version.replace('=', ' ')}" for pin in pins]
        # While a lock is renewed, its pins must also meet the specs, which may have been edited.
        pinned = set() if context.ledger.relocking else {pin.name for pin in pins}
        free = [spec for spec in specs if re.split(r"[^\w.-]", spec)[0] not in pinned]
        with context.lock(cache.CONDA_DOWNLOADS_LOCK):
            _install(context, name, prefix, [*free, *(exact or bounds)], glibc, arch, avoid)
            _keep_licences(prefix)
        if adjust:
            adjust(prefix)
        return [
            Input("conda", name, each.name, f"{each.version}={each.build}", each.sha256)
            for each in packages_in(prefix)
        ]

    key = fingerprint(sorted(specs), glibc)
    return context.pinned("toolchains", f"{name}-{key}", ("conda", name), install)


def program(context: Context, name: str, package: str | None = None) -> Path:
    """Return one program, such as `bwrap` from the package `bubblewrap`, fetched on first use."""
    return environment(context, package or name, [package or name]) / "bin" / name


def packages_in(prefix: Path) -> list[CondaPackage]:
    """Return the packages that are installed in a prefix."""
    packages = []
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_bytes())
        files = tuple(record["files"])
        texts = [prefix / name for name in files if name.startswith("share/licenses/")]
        texts += (prefix / _LICENCES / path.stem).rglob("*")
        packages.append(
            CondaPackage(
                name=record["name"],
                version=record["version"],
                build=record["build"],
                sha256=record["sha256"],
                licence=record.get("license", ""),
                licence_files=tuple(sorted(text for text in texts if text.is_file())),
                files=files,
            )
        )
    return packages


def platform(arch: str) -> str:
    """Return conda's name for Linux on an architecture, such as linux-64."""
    return "linux-64" if arch == _OWN_ARCH else f"linux-{arch}"


def triple(arch: str) -> str:
    """Return the target triple of conda-forge's compilers for an architecture."""
    return f"{arch}-conda-linux-gnu"


def name_for(name: str, arch: str) -> str:
    """Return the name that the cache and lock files give to something that is for `arch`."""
    return name if arch == _OWN_ARCH else f"{name}-{arch}"


def index_projects(context: Context, names: Sequence[str]) -> dict[str, str | None]:
    """Return the project of the Python index that each package is built from, by its recipe.

    That is "" for a package with another source, and None if conda-forge has no such package.
    """
    with context.lock(cache.CONDA_DOWNLOADS_LOCK):
        request = ["look up", list(names)]
        result, channel, relay = _run_rattler(context, "the conda packages' recipes", request)
    for line in result.output.splitlines():
        if line.startswith("projects ") and not relay.failure:
            return dict(json.loads(line.removeprefix("projects ")))
    raise relay.failure or UnavailableError(
        f"Cannot look up {', '.join(names)} in {channel.public}:\n"
        + result.tail(1).replace(relay.url, ""),
        "Check your mirror of conda-forge, or list those packages under 'pip:' instead.",
    )


def _run_rattler(
    context: Context,
    what: str,
    request: Sequence[object],
    on_line: Callable[[str], None] = lambda line: None,
) -> "tuple[process.Completed, Channel, Relay]":
    """Run one of conda_worker.py's tasks in a child process, with its downloads relayed."""
    from buildkit.network.relay import relaying

    cache.hold(downloads := context.folder("downloads", "conda"))
    with context.scratch() as scratch:
        channel = Channel(what, scratch)
        with relaying(channel.answer) as relay:
            env = process.clean_environment(
                HOME=str(scratch), TMPDIR=str(scratch), CHANNEL=channel.public, RELAY=relay.url
            )
            env |= network.environment(context)  # for packages that lie on another server
            worker = Path(__file__).with_name("conda_worker.py")
            result = process.run(
                [sys.executable, "-P", worker, downloads, json.dumps(request)],
                env=env | relay.exempt_from_proxy() | process.import_environment(),
                on_line=on_line,
            )
    return result, channel, relay


def _install(
    context: Context,
    name: str,
    prefix: Path,
    specs: Sequence[str],
    glibc: str,
    arch: str,
    avoid: Sequence[str],
) -> None:
    """Install `specs` with rattler, and explain a failure."""

    def follow(line: str) -> None:
        match line.split():
            case ["progress", done, total]:
                context.progress(int(done), int(total))

    request = ["install", str(prefix), list(specs), glibc, platform(arch), list(avoid)]
    result, channel, relay = _run_rattler(context, name, request, follow)
    # py-rattler can crash while Python exits, so its last word counts and its exit code does not.
    lines = [line for line in result.output.splitlines() if not line.startswith("progress ")]
    if "installed" in lines:
        return
    # The solver may name a missing package at any depth of a long explanation.
    missing = [line for line in lines[:-12] if "no candidates" in line.lower()]
    reason = "\n".join([*missing, *lines[-12:]]).replace(relay.url, "")
    if relay.failure:
        raise relay.failure
    if is_full_disk(result.output):
        raise full_disk(f" ({context.home})")
    is_absent = re.search("404|not found|could not find", reason, re.IGNORECASE)
    is_unsolvable = "Cannot solve" in result.output
    if channel.refusal and is_absent and not is_unsolvable:
        raise channel.refusal
    error = (SolveError if is_unsolvable else UnavailableError)(
        f"Cannot get {name} ({', '.join(specs)}) from {channel.public}:\n{reason}",
        "Check the versions asked for, and that your mirror of conda-forge, if any, is complete.",
    )
    if isinstance(error, SolveError):
        error.unknown = re.findall(r"(?i)no candidates were found for ([\w.+-]+) \*", reason)
    raise error


def _keep_licences(prefix: Path) -> None:
    """Copy the licence texts into the prefix, since the downloads that hold them may be pruned."""
    for path in prefix.glob("conda-meta/*.json"):
        texts = Path(json.loads(path.read_bytes())["extracted_package_dir"], "info/licenses")
        if texts.is_dir():
            shutil.copytree(texts, prefix / _LICENCES / path.stem)


class Channel:
    """conda-forge, or the user's mirror of it, as rattler sees it through the relay."""

    def __init__(self, what: str, scratch: Path) -> None:
        from buildkit.network.download import Downloader

        config, settings = conda_config(), network.read_settings()
        try:
            self._address = _mirror(config).rstrip("/")
            proxies = {**(config.get("proxy_servers") or {}), **settings.proxies}
            self.public = re.sub(r"(://[^/]+)/t/[^/]+", r"\1", without_login(self._address))
            """Its name, or its address without a login or a token."""
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(
                "The mirror or proxy in .condarc or BUILDKIT_CONDA_MIRROR is malformed.",
                "Correct it, or set BUILDKIT_CONDA_MIRROR to the address of conda-forge's mirror.",
            ) from None
        is_unchecked = str(config["ssl_verify"]).lower() in network.NO
        trusted = ("*",) if is_unchecked else settings.trusted_hosts
        self._downloader = Downloader(replace(settings, proxies=proxies, trusted_hosts=trusted))
        self._what, self._scratch = what, scratch
        self.refusal: DownloadError | None = None
        """The last refused request. It may be harmless: rattler also asks for optional files."""

    def answer(self, method: str, url: str, headers: Mapping[str, str]) -> "Reply":
        """Download what rattler asks for, with the user's login and proxy."""
        from buildkit.network.download import DownloadError, web_page_problem
        from buildkit.network.relay import Reply

        if url.startswith(f"{self.public}/"):
            url = self._address + url.removeprefix(self.public)
        conditions = {name: headers[name] for name in _CONDITIONS if name in headers}
        body = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115  # the relay closes it
        try:
            response = self._downloader.fetch(
                self._what, url, body, method=method, headers=conditions
            )
        except DownloadError as error:
            body.close()
            # A mirror that fails on shards may still have a good repodata.json.
            if error.status not in (400, 403, 404, 405, 501) and not _is_shard(url):
                raise
            self.refusal = error
            return Reply(status=404)
        if problem := web_page_problem(body):
            body.close()
            if _is_shard(url):
                return Reply(status=404)
            raise UnavailableError(
                f"Cannot download {self._what} from {url}. {problem}",
                "Try again. If it persists, check the mirror's address and the proxy.",
            )
        kept = {name: response.headers[name] for name in _FRESHNESS if name in response.headers}
        return Reply(body, kept, response.status_code)


def _mirror(config: Mapping[str, Any]) -> str:
    """Return the address of the user's mirror of conda-forge, or else just the channel's name."""
    if named := os.environ.get("BUILDKIT_CONDA_MIRROR"):
        return named
    if mirrors := (config.get("mirrored_channels") or {}).get(_NAME):
        return str(mirrors if isinstance(mirrors, str) else mirrors[0])
    for channel in (*(config.get("channels") or ()), *(config.get("default_channels") or ())):
        if "://" in channel and _NAME in channel.rstrip("/").rpartition("/")[2]:
            return str(channel)
    server = (config.get("custom_channels") or {}).get(_NAME) or config["channel_alias"]
    return f"{server.rstrip('/')}/{_NAME}" if server else _NAME


def _is_shard(url: str) -> bool:
    return url.endswith(".msgpack.zst")
