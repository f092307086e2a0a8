"""The other machines that a build may lean on."""

import re
from dataclasses import dataclass, field

from buildkit.core.errors import InputError

DISTCC_PORT = 3632
_DISTCC_JOBS = 4
_WORKER = re.compile(r"(\w[\w.-]*|\[[\da-f:]+\])(?::(\d{1,5}))?(?:/([1-9]\d{0,3}))?", re.I | re.A)


@dataclass(frozen=True)
class Worker:
    host: str
    port: int
    jobs: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.jobs}"


@dataclass(frozen=True)
class Servers:
    # The addresses may hold passwords.
    compiler_cache: str | None = field(default=None, repr=False)
    conan_remote: str | None = field(default=None, repr=False)
    workers: tuple[Worker, ...] = ()


def parse_servers(
    compiler_cache: str | None, conan_remote: str | None, distcc: str | None
) -> Servers:
    return Servers(
        _address(compiler_cache, "--compiler-cache", ("redis", "http", "file")),
        _address(conan_remote, "--conan-remote", ("https", "http")),
        tuple(map(_worker, (distcc or "").replace(",", " ").split())),
    )


def _address(text: str | None, option: str, schemes: tuple[str, ...]) -> str | None:
    if not text or not text.strip():
        return None
    scheme, _, rest = text.strip().partition("://")
    if scheme.lower() not in schemes or not re.fullmatch(r"[!-~]+", rest):
        # The text is not repeated: it may hold a password in a form that we cannot spot.
        raise InputError(
            f"{option} is not an address that buildkit can use.",
            f"Start it with {' or '.join(f'{each}://' for each in schemes)}, and percent-encode "
            "spaces and accents.",
        )
    return f"{scheme.lower()}://{rest}"


def _worker(text: str) -> Worker:
    match = _WORKER.fullmatch(text)
    if not match or not 0 < (port := int(match[2] or DISTCC_PORT)) < 65536:
        raise InputError(
            f"'{text}' is not a distcc worker.", "Write HOST[:PORT][/JOBS], as in node1/8,node2/8."
        )
    return Worker(match[1], port, int(match[3] or _DISTCC_JOBS))
