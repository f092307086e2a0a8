"""Why a download failed, read from the words of whichever program tried it."""

import re
from typing import NamedTuple

from buildkit.core.errors import BuildkitError, UnavailableError, full_disk, is_full_disk
from buildkit.core.network import read_settings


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
        from buildkit.core.certificates import holds_any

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
