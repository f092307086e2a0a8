"""buildkit's one HTTP client.

Why a download failed, read from the words of whichever program tried it.
"""

import gzip
import hashlib
import io
import itertools
import re
import shutil
import ssl
import tarfile
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import should_bypass_proxies

from buildkit.core import limits, process
from buildkit.core.errors import (
    BuildkitError,
    InputError,
    UnavailableError,
    full_disk,
    is_full_disk,
)
from buildkit.core.files import replacing
from buildkit.network import authentication
from buildkit.network.authentication import Logins, without_login
from buildkit.network.settings import Settings, pause_before, read_settings

Progress = Callable[[int, int], None]

_MOST_REDIRECTS = 20
_CHUNK = 1 << 18
_FAILURES = (requests.RequestException, urllib3.exceptions.HTTPError, ValueError)


class _Fault(NamedTuple):
    pattern: str
    cause: str
    cure: str


def _status(codes: str) -> str:
    """As requests, Conan, curl, git and CMake write an HTTP status."""
    before = r"HTTP status|HTTP/[\d.]+|\berror:?|\bcode|response|connection failed:|too many"
    return rf"(?:{before}) ({codes})\b|\s({codes})(?: Client Error| Server Error|: [A-Z])"


_CERTIFICATE = _Fault(
    "certificate.verif(y|ication).failed|SSL certificate problem|SSL peer certificate"
    "|certificate subject name|does not match target host",
    "the server's certificate is not trusted",
    "Name your company's CA, as a file or a folder, in SSL_CERT_FILE or in pip's 'cert'. If the "
    "certificate has expired or is for another host, tell the server's owner.",
)
# The most telling first, since a program that tries several servers reports several faults.
_LASTING = (
    _Fault(
        "certificate.required|alert.(unknown.ca|bad.certificate)",
        "the server wants a client certificate that it accepts",
        "Name a file with the certificate and its key in pip's 'client-cert'.",
    ),
    _CERTIFICATE,
    _Fault(
        f"{_status('407')}|SOCKS5 authentication",
        "the proxy wants a login (HTTP status 407)",
        "Give the proxy's address with a user and password in HTTPS_PROXY or in pip's 'proxy'.",
    ),
    _Fault(
        f"{_status('401')}|Authentication failed|could not read Username|Wrong user or password",
        "the login is missing or wrong (HTTP status 401)",
        "Put a valid login for that host in ~/.netrc, or in the server's address. A package "
        "index's may also be in your keyring, unless pip's settings turn that off.",
    ),
    _Fault(
        _status("403"),
        "access is forbidden (HTTP status 403)",
        "Check that your login may read this, and that no proxy or firewall blocks it.",
    ),
    _Fault(
        "(Authentication|Forbidden)Exception",  # Conan does not say which
        "the login is missing, wrong or not allowed this (HTTP status 401 or 403)",
        "Put a valid login for that host in ~/.netrc.",
    ),
)
_PASSING = (
    _Fault(
        _status(r"5\d\d|408|429"),
        "the server is failing or busy (HTTP status {status})",
        "Try again later, or use a mirror.",
    ),
    _Fault(
        "Unable to connect to proxy|resolve proxy|connecting to SOCKS",
        "the proxy cannot be reached",
        "Check HTTPS_PROXY, ALL_PROXY and pip's 'proxy'.",
    ),
    _Fault(
        "timed out|Timeout was reached|Operation too slow",
        "the server did not answer in time (timed out)",
        "Check the network and the proxy. For a slow server, raise PIP_TIMEOUT.",
    ),
    _Fault(
        "Connection refused|(Couldn't|Could not|Failed to) connect to|Network is unreachable"
        "|No route to host",
        "the connection was refused, or the host is unreachable",
        "Check the address, and whether this network needs a proxy (HTTPS_PROXY).",
    ),
    _Fault(
        "Name or service not known|failure in name resolution|(not|n't|Failed to) resolve (host|')",
        "the server's name is not known here",
        "Check the address, and whether this network needs a proxy (HTTPS_PROXY) or a mirror.",
    ),
    _Fault(
        "Connection (reset|broken|aborted)|IncompleteRead|(early|unexpected).EOF|Empty reply",
        "the connection broke off",
        "Try again. If it persists, check the proxy.",
    ),
)


def diagnose(what: str, output: str, more_cure: str = "") -> BuildkitError | None:
    """The error for a program that failed to download `what`, if `output` shows why."""
    if is_full_disk(output):
        return full_disk()
    if not (found := _find(output)):
        return None
    fault, match = found
    cause = fault.cause.format(status=next(filter(None, match.groups()), ""))
    line = output[output.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0].strip()
    cures = [fault.cure, more_cure] if more_cure else [fault.cure]
    if fault is _CERTIFICATE:
        from buildkit.network.authentication import holds_any

        useless = (path for path in read_settings().authorities if not holds_any(path))
        cures = [*(f"Your settings name {path}, which holds no CA." for path in useless), *cures]
    return UnavailableError(f"Cannot download {what}: {cause}.\n{line}", "\n".join(cures))


def may_pass(output: str) -> bool:
    """Whether it is worth trying again."""
    found = _find(output)
    return bool(found and found[0] in _PASSING)


def _find(output: str) -> tuple[_Fault, re.Match[str]] | None:
    matches = ((it, re.search(it.pattern, output, re.IGNORECASE)) for it in _LASTING + _PASSING)
    return next(((fault, match) for fault, match in matches if match), None)


class DownloadError(UnavailableError):
    status: int | None = None
    """The server's answer, if it gave one."""
    unreachable = False
    """No connection could be made, or the server was silent."""
    may_pass = False


class Downloader:
    """`servers` are addresses whose logins also serve for other files on the same server."""

    def __init__(self, settings: Settings, servers: Iterable[str] = ()) -> None:
        self.settings = settings
        self.logins = Logins(settings.netrc, servers)
        self._adapter = cache(self._new_adapter)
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
        """Write the answer's body to `file`, trying again after a fault that may pass."""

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
                failure = _explained(what, url, error)
                if attempt >= self.settings.retries or not failure.may_pass:
                    raise failure from None
        file.seek(0)
        return response

    def read(
        self,
        what: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        most_bytes: int = limits.TEXT_BYTES,
    ) -> tuple[requests.Response, bytes]:
        """Return the answer and its body, which is held in memory."""

        def check_size(done: int, total: int) -> None:
            if total > most_bytes:
                raise limits.exceeded(url, f"{most_bytes >> 20} MiB")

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
        """`path` comes to exist only as a file with those hashes, or else as a whole archive."""
        with replacing(path) as partial:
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
                if is_gzip and _flaw(partial, hashes):
                    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
                        partial.write_bytes(gzip.decompress(partial.read_bytes()))
            if flaw := _flaw(partial, hashes):
                raise UnavailableError(
                    f"Cannot download {what} from {url}. {flaw} The download was discarded.",
                    "Try again. If it persists, the server or a proxy sends something else than "
                    "that file; use another server, or a copy that you trust.",
                )

    def _open(self, method: str, url: str, headers: Mapping[str, str]) -> requests.Response:
        """Each step of a redirect gets the login, proxy and trust of its own server."""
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
            response = self._adapter(self.settings.trusts(url)).send(
                request.prepare(), stream=True, timeout=self.settings.timeout, proxies=proxies
            )
            if not response.is_redirect:
                return response
            response.close()
            cookies.update(response.cookies)
            url = urljoin(url, response.headers["Location"])
        raise requests.TooManyRedirects("the server redirects in a circle")

    def _new_adapter(self, is_trusted: bool) -> HTTPAdapter:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if is_trusted:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        else:
            tls.load_verify_locations(cadata=authentication.bundle(self.settings.authorities))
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
    """Leaves all of TLS to one context."""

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


def _explained(what: str, url: str, error: Exception) -> DownloadError:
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
    explained.status, explained.may_pass = status, may_pass(words)
    # A refusal and an unknown name count as timeouts too.
    explained.unreachable = isinstance(reason, urllib3.exceptions.TimeoutError)
    return explained


def flaw_of_web_page(file: IO[bytes]) -> str:
    """Proxies send their errors and login forms with status 200."""
    is_page = file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
    return "It is a web page, such as an error or a login form." if is_page else ""


def _flaw(path: Path, hashes: Mapping[str, str]) -> str:
    with path.open("rb") as file:
        if flaw := flaw_of_web_page(file):
            return flaw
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
