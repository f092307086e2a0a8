"""Parse the addresses of a build's servers: compiler cache, Conan remote and distcc workers."""

import re
import shutil
from dataclasses import dataclass, field

from buildkit.core.errors import InputError, UnavailableError

DISTCC_PORT = 3632
_DISTCC_JOBS = 4
_HOST = r"(?P<host>\w[\w.-]*|\[[\da-fA-F:]+\])(?::(?P<port>\d{1,5}))?"
_WORKER = re.compile(rf"{_HOST}(?:/([1-9]\d{{0,3}}))?", re.ASCII)
_PLACE = re.compile(rf"(?:(?P<login>[\w.~%!$&'()*+,;=:-]+)@)?(?:{_HOST})?(?P<path>/[\w.~%+/-]*)?")


@dataclass(frozen=True)
class Worker:
    """A machine that runs distccd, and how many jobs it takes."""

    host: str
    port: int
    jobs: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.jobs}"


@dataclass(frozen=True)
class Servers:
    """The other machines that a build may use."""

    # The addresses may hold passwords.
    compiler_cache: str | None = field(default=None, repr=False)
    conan_remote: str | None = field(default=None, repr=False)
    workers: tuple[Worker, ...] = ()


def parse_servers(
    compiler_cache: str | None, conan_remote: str | None, distcc: str | None
) -> Servers:
    """Return the servers that the three options name, or fail on a malformed address."""
    return Servers(
        _address(compiler_cache, "--compiler-cache", ("redis", "http", "file")),
        _address(conan_remote, "--conan-remote", ("https", "http")),
        tuple(map(_worker, (distcc or "").replace(",", " ").split())),
    )


def find_distcc() -> str:
    """Return the path of distcc, or fail if it is not installed."""
    if found := shutil.which("distcc"):
        return found
    raise UnavailableError("--distcc needs the program distcc.", "Install your system's package.")


def _address(text: str | None, option: str, schemes: tuple[str, ...]) -> str | None:
    if not text or not text.strip():
        return None
    scheme, _, rest = text.strip().partition("://")
    if scheme.lower() not in schemes or not _is_well_formed(scheme.lower(), rest):
        # The text is not repeated: it may hold a password in a form that we cannot spot.
        raise InputError(
            f"{option} is not an address that buildkit can use.",
            f"Start it with {' or '.join(f'{each}://' for each in schemes)}, and go on with "
            "[USER:PASSWORD@]HOST[:PORT][/PATH]. Percent-encode spaces and '/' in a password.",
        )
    return f"{scheme.lower()}://{rest}"


def _is_well_formed(scheme: str, rest: str) -> bool:
    """Return whether ccache can parse the address. Otherwise it would fail every file."""
    match = _PLACE.fullmatch(rest) if rest.isascii() else None
    if not match or scheme == "file":
        return bool(match and rest.startswith("/"))
    lacks_password = match["login"] and ":" not in match["login"] and scheme != "redis"
    path_suits = scheme != "redis" or re.fullmatch(r"(/\d*)?", match["path"] or "")
    port = int(match["port"] or 1)
    return bool(match["host"] and 0 < port < 65536 and path_suits and not lacks_password)


def _worker(text: str) -> Worker:
    match = _WORKER.fullmatch(text)
    if not match or not 0 < (port := int(match[2] or DISTCC_PORT)) < 65536:
        raise InputError(
            f"'{text}' is not a distcc worker.", "Write HOST[:PORT][/JOBS], as in node1/8,node2/8."
        )
    return Worker(match[1], port, int(match[3] or _DISTCC_JOBS))
