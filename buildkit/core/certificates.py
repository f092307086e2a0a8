"""The certificate authorities to trust: the public ones, this machine's and the company's."""

import os
import re
import ssl
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import certifi

from buildkit.core.files import decode_text

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
# A Python from conda or uv does not know where the distribution keeps its own.
_IN_ETC_SSL = ("certs/ca-certificates.crt", "ca-bundle.pem", "cert.pem")
_SYSTEM = (*(f"/etc/ssl/{name}" for name in _IN_ETC_SSL), "/etc/pki/tls/certs/ca-bundle.crt")


def bundle(named: Iterable[Path]) -> str:
    """All of them as one PEM text. Each named path is a file or a folder."""
    public = set(_PEM.findall(certifi.contents()))
    openssl = ssl.get_default_verify_paths()
    places = {*map(Path, (openssl.openssl_cafile, openssl.openssl_capath, *_SYSTEM)), *named}
    others = {each for place in places for each in _certificates_in(place)} - public
    return "\n".join([*sorted(public), *sorted(filter(_is_sound, others)), ""])


def holds_any(path: Path) -> bool:
    return any(map(_is_sound, _certificates_in(path)))


def _certificates_in(path: Path) -> list[str]:
    found = []
    for file in path.glob("*") if os.path.isdir(path) else [path]:  # noqa: PTH112
        with suppress(OSError):
            raw = file.read_bytes()
            is_der = raw.startswith(b"\x30\x82")  # as Windows exports it
            found += _PEM.findall(ssl.DER_cert_to_PEM_cert(raw) if is_der else decode_text(raw))
    return found


def _is_sound(certificate: str) -> bool:
    """One broken certificate would make OpenSSL refuse the whole bundle."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificate)
    except (ssl.SSLError, TypeError):
        return False
    return True
