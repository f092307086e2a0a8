"""conda-forge, or the user's mirror of it, as rattler sees it through the relay."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from buildkit.core import network
from buildkit.core.download import Downloader, DownloadError, flaw_of_web_page
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.logins import without_login
from buildkit.core.relay import Reply
from buildkit.core.user_config import conda_config

_NAME = "conda-forge"
# With these rattler keeps its copy of the repodata for as long as that is current.
_CONDITIONS = ("if-none-match", "if-modified-since")
_FRESHNESS = ("etag", "last-modified", "cache-control")


class Channel:
    def __init__(self, what: str, scratch: Path) -> None:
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
        """The last. rattler also asks for files that a channel need not have."""

    def answer(self, method: str, url: str, headers: Mapping[str, str]) -> Reply:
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
        if flaw := flaw_of_web_page(body):
            body.close()
            if _is_shard(url):
                return Reply(status=404)
            raise UnavailableError(
                f"Cannot download {self._what} from {url}. {flaw}",
                "Try again. If it persists, check the mirror's address and the proxy.",
            )
        kept = {name: response.headers[name] for name in _FRESHNESS if name in response.headers}
        return Reply(body, kept, response.status_code)


def _is_shard(url: str) -> bool:
    return url.endswith(".msgpack.zst")


def _mirror(config: Mapping[str, Any]) -> str:
    if named := os.environ.get("BUILDKIT_CONDA_MIRROR"):
        return named
    if mirrors := (config.get("mirrored_channels") or {}).get(_NAME):
        return str(mirrors if isinstance(mirrors, str) else mirrors[0])
    for channel in (*(config.get("channels") or ()), *(config.get("default_channels") or ())):
        if "://" in channel and _NAME in channel.rstrip("/").rpartition("/")[2]:
            return str(channel)
    server = (config.get("custom_channels") or {}).get(_NAME) or config["channel_alias"]
    return f"{server.rstrip('/')}/{_NAME}" if server else _NAME
