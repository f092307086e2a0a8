"""Find the login for a server, and the certificate authorities to trust."""

import netrc
import os
import re
import ssl
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import certifi

from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, read_text

Login = tuple[str, str]

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
# A Python from conda or uv does not know where the distribution keeps its own.
_IN_ETC_SSL = ("certs/ca-certificates.crt", "ca-bundle.pem", "cert.pem")
_SYSTEM = (*(f"/etc/ssl/{name}" for name in _IN_ETC_SSL), "/etc/pki/tls/certs/ca-bundle.crt")


def without_login(url: str) -> str:
    """Return an address without its user and password."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise InputError(f"'{url}' is not a valid address.", "Correct it.") from None
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


class Logins:
    """The known logins: those in some servers' addresses, and those in a netrc file."""

    def __init__(self, netrc_file: Path, addresses: Iterable[str] = ()) -> None:
        self._netrc = _read_netrc(netrc_file)
        self._known: dict[str, Login] = {}
        for address in addresses:
            self.add(address)

    def add(self, address: str, login: Login | None = None) -> None:
        """Remember a login for an address: the given one, or else the one in the address."""
        public, parts = without_login(address), urlsplit(address)
        if parts.username is not None and not login:
            login = unquote(parts.username), unquote(parts.password or "")
        if login:
            self._known[public] = login

    def find(self, url: str) -> Login | None:
        """Return the login for an address, and never one that belongs to another server.

        Of two indexes on one server, the one with the longer common path wins.
        """
        parts = urlsplit(url := without_login(url))
        known = list(self._known)  # other downloads add to it meanwhile
        same = (it for it in known if urlsplit(it).netloc.lower() == parts.netloc.lower())
        near = (it for it in same if parts.scheme in (urlsplit(it).scheme, "https"))  # no downgrade
        nearest = max(near, key=lambda each: len(os.path.commonpath([each, url])), default="")
        login = self._known.get(nearest)
        entry = self._netrc.authenticators(parts.hostname or "") if self._netrc else None
        if entry and (not login or login == (entry[0], "")):
            return entry[0] or entry[1] or "", entry[2] or ""
        return login


def _read_netrc(path: Path) -> netrc.netrc | None:
    if not os.access(path, os.R_OK) or path.is_dir():
        return None
    with tempfile.TemporaryFile("w+", encoding="utf-8") as clean:  # the parser trips on a BOM
        clean.write(read_text(path))
        clean.seek(0)
        try:
            return netrc.netrc(os.dup(clean.fileno()))  # type: ignore[arg-type]  # open() takes it
        except netrc.NetrcParseError:  # pip ignores such a file too
            return None


def bundle(named: Iterable[Path]) -> str:
    """Return the public, the system's and the named certificate authorities as one PEM text.

    Each named path is a file or a folder.
    """
    public = set(_PEM.findall(certifi.contents()))
    openssl = ssl.get_default_verify_paths()
    places = {*map(Path, (openssl.openssl_cafile, openssl.openssl_capath, *_SYSTEM)), *named}
    others = {each for place in places for each in _certificates_in(place)} - public
    return "\n".join([*sorted(public), *sorted(filter(_is_valid, others)), ""])


def holds_certificate(path: Path) -> bool:
    """Return whether a file or a folder has any usable certificate."""
    return any(map(_is_valid, _certificates_in(path)))


def _certificates_in(path: Path) -> list[str]:
    found = []
    for file in path.glob("*") if os.path.isdir(path) else [path]:  # noqa: PTH112
        with suppress(OSError):
            raw = file.read_bytes()
            is_der = raw.startswith(b"\x30\x82")  # as Windows exports it
            found += _PEM.findall(ssl.DER_cert_to_PEM_cert(raw) if is_der else decode_text(raw))
    return found


def _is_valid(certificate: str) -> bool:
    """Return whether OpenSSL accepts a certificate. A broken one would spoil the whole bundle."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificate)
    except (ssl.SSLError, TypeError):
        return False
    return True
