"""The one HTTP client: it downloads with pip's settings, retries, and checks what it gets."""

import gzip
import hashlib
import io
import itertools
import shutil
import ssl
import tarfile
import threading
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import should_bypass_proxies

from buildkit.core import files, process
from buildkit.core.errors import InputError, UnavailableError
from buildkit.network.faults import diagnose, is_transient
from buildkit.network.settings import (
    Logins,
    NetworkSettings,
    ca_bundle,
    pause_before,
    without_login,
)

Progress = Callable[[int, int], None]

_MOST_REDIRECTS = 20
_CHUNK = 1 << 18
_FAILURES = (requests.RequestException, urllib3.exceptions.HTTPError, ValueError)


class DownloadError(UnavailableError):
    """A download by `Downloader` failed."""

    status: int | None = None
    """The server's answer, if it gave one."""
    unreachable = False
    """No connection could be made, or the server was silent."""
    transient = False
    """Another attempt may succeed."""


class Downloader:
    """An HTTP client that has pip's certificates, proxy, logins, timeout and retries.

    The logins in the addresses of `servers` are also used for other files on the same server.
    """

    def __init__(self, settings: NetworkSettings, servers: Iterable[str] = ()) -> None:
        self.settings = settings
        self.logins = Logins(settings.netrc, servers)
        self._adapter = cache(self._new_adapter)
        self._adapter_lock = threading.Lock()
        # The user has asked for it with trusted-host.
        warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)

    def fetch(
        self,
        what: str,
        url: str,
        file: IO[bytes],
        *,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        decode: bool = True,
        progress: Progress = lambda done, total: None,
    ) -> requests.Response:
        """Write the response's body to `file`, trying again after a transient fault."""

        def download() -> requests.Response:
            time.sleep(pause_before(attempt))
            file.seek(0)
            file.truncate()
            with self._open(method, url, headers or {}) as response:
                response.raise_for_status()
                for chunk in response.raw.stream(_CHUNK, decode_content=decode):
                    file.write(chunk)  # which ends an abandoned download, once `file` is closed
                    progress(file.tell(), file.tell() + (response.raw.length_remaining or 0))
            return response

        for attempt in itertools.count():
            try:
                response = process.interruptibly(download)
                break
            except _FAILURES as error:
                failure = _download_error(what, url, error)
                if attempt >= self.settings.retries or not failure.transient:
                    raise failure from None
        file.seek(0)
        return response

    def read(
        self,
        what: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        most_bytes: int = files.TEXT_BYTES,
    ) -> tuple[requests.Response, bytes]:
        """Return the response and its body, which is held in memory."""

        def check_size(done: int, total: int) -> None:
            if total > most_bytes:
                raise files.exceeded(url, f"{most_bytes >> 20} MiB")

        with io.BytesIO() as body:
            response = self.fetch(what, url, body, headers=headers, progress=check_size)
            return response, body.getvalue()

    def save_archive(
        self,
        what: str,
        url: str,
        path: Path,
        hashes: Mapping[str, str],
        progress: Progress = lambda done, total: None,
    ) -> None:
        """Download an archive to `path`, which appears only if the file is intact.

        It must have one of these hashes, or with none given, be a whole archive.
        """
        with files.replacing(path) as partial:
            if url.startswith("file:"):
                shutil.copyfile(url2pathname(urlsplit(url).path), partial)
            else:
                with partial.open("wb") as file:
                    plain = {"Accept-Encoding": "identity"}
                    answer = self.fetch(
                        what, url, file, headers=plain, decode=False, progress=progress
                    )
                # Most servers that say so only describe a .tar.gz. Some do compress.
                is_gzip = "gzip" in answer.headers.get("Content-Encoding", "").lower()
                if is_gzip and _archive_problem(partial, hashes):
                    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
                        partial.write_bytes(gzip.decompress(partial.read_bytes()))
            if problem := _archive_problem(partial, hashes):
                raise UnavailableError(
                    f"Cannot download {what} from {url}. {problem} The download was discarded.",
                    "Try again. If it persists, the server or a proxy sends something else than "
                    "that file; use another server, or a copy that you trust.",
                )

    def _open(self, method: str, url: str, headers: Mapping[str, str]) -> requests.Response:
        """Send a request. Each step of a redirect gets its own server's login, proxy and trust."""
        cookies = requests.cookies.RequestsCookieJar()
        for _ in range(_MOST_REDIRECTS):
            self.logins.add(url)
            login = self.logins.find(url)
            auth = login and requests.auth.HTTPBasicAuth(*(each.encode() for each in login))
            sent = {**requests.utils.default_headers(), **headers}
            request = requests.Request(method, without_login(url), sent, auth=auth, cookies=cookies)
            proxies = dict(self.settings.proxies)
            if should_bypass_proxies(url, proxies.pop("no", None)):
                proxies = {}
            with self._adapter_lock:  # or each thread would make its own
                adapter = self._adapter(self.settings.trusts(url))
            response = adapter.send(
                request.prepare(), stream=True, timeout=self.settings.timeout, proxies=proxies
            )
            if not response.is_redirect:
                return response
            response.close()
            cookies.update(response.cookies)
            url = urljoin(url, response.headers["Location"])
        raise requests.TooManyRedirects("the server redirects in a circle")

    def _new_adapter(self, is_trusted: bool) -> HTTPAdapter:
        """Return an adapter that checks certificates, unless the host is a trusted one."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if is_trusted:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        else:
            tls.load_verify_locations(cadata=ca_bundle(self.settings.authorities))
            tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the named CA need not be a root
        if path := self.settings.client_certificate:
            try:
                tls.load_cert_chain(path, password="")
            except OSError as error:
                raise InputError(
                    f"pip's client-cert {path} cannot be used: {error.strerror}.",
                    "Name one PEM file with the certificate and its unencrypted key.",
                ) from error
        return _Adapter(tls)


class _Adapter(HTTPAdapter):
    """An adapter that leaves all of TLS to one SSLContext."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__()
        self._tls = tls

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, _ = super().build_connection_pool_key_attributes(*arguments, **options)
        secure = {"ssl_context": self._tls, "cert_reqs": self._tls.verify_mode}
        return host, secure if host["scheme"] == "https" else {}

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        secure = {"proxy_ssl_context": self._tls} if proxy.startswith("https:") else {}
        return super().proxy_manager_for(proxy, **options, **secure)

    def cert_verify(self, *arguments: Any, **options: Any) -> None:
        pass


def _archive_problem(path: Path, hashes: Mapping[str, str]) -> str:
    """Return a sentence that says what is wrong with a downloaded archive, if anything is."""
    with path.open("rb") as file:
        if problem := web_page_problem(file):
            return problem
        for name in ("sha256", "sha512", "sha384", "sha224", "sha1", "md5"):
            if expected := hashes.get(name, "").lower():
                file.seek(0)
                actual = hashlib.file_digest(file, name).hexdigest()
                mismatch = f"Checksum mismatch: expected {name} {expected}, got {actual}."
                return "" if actual == expected else mismatch
    try:
        if not zipfile.is_zipfile(path):
            with tarfile.open(path) as archive:
                archive.getmembers()
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
        return "It is not a whole archive."
    return ""


def web_page_problem(file: IO[bytes]) -> str:
    """Return a sentence if the file is a web page: proxies send errors with status 200."""
    is_page = file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
    return "It is a web page, such as an error or a login form." if is_page else ""


def _download_error(what: str, url: str, error: Exception) -> DownloadError:
    """Return an exception of requests or urllib3 as an error with a cause and a fix."""
    inner = error.args[0] if error.args and isinstance(error.args[0], Exception) else error
    reason = inner.reason if isinstance(inner, urllib3.exceptions.MaxRetryError) else inner
    words, what, status = str(reason), f"{what} from {url.partition('#')[0]}", None
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        words = f"HTTP status {status} from {error.response.url}"
    known = diagnose(what, words) or UnavailableError(
        f"Cannot download {what}.\n{words}", "Check the address, and the proxy's if there is one."
    )
    explained = DownloadError(known.cause, known.cure)
    explained.status, explained.transient = status, is_transient(words)
    # A refusal and an unknown name count as timeouts too.
    explained.unreachable = isinstance(reason, urllib3.exceptions.TimeoutError)
    return explained
