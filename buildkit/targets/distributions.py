"""Which libc each well-known system has, and the names that people give those systems."""

import re

from buildkit.targets.platforms import LibcKind
from buildkit.targets.versions import Numbers, version_key

DISTRIBUTIONS: dict[LibcKind, dict[str, Numbers]] = {
    "glibc": {
        "CentOS 7": (2, 17),
        "Amazon Linux 2": (2, 26),
        "Ubuntu 18.04": (2, 27),
        "RHEL 8": (2, 28),
        "Debian 11": (2, 31),
        "Ubuntu 20.04": (2, 31),
        "Amazon Linux 2023": (2, 34),
        "RHEL 9": (2, 34),
        "Ubuntu 22.04": (2, 35),
        "Debian 12": (2, 36),
        "RHEL 10": (2, 39),
        "Ubuntu 24.04": (2, 39),
        "Debian 13": (2, 41),
    },
    "musl": {"Alpine 3.12": (1, 1, 24), "Alpine 3.16": (1, 2, 3), "Alpine 3.20": (1, 2, 5)},
}
"""An audit names these."""
_OTHERS: dict[LibcKind, dict[str, Numbers]] = {
    "glibc": {
        "CentOS 6": (2, 12),
        "Debian 8": (2, 19),
        "Debian 10": (2, 28),
        "manylinux 2010": (2, 12),
        "manylinux 2014": (2, 17),
        "SLES 15": (2, 26),
        "Ubuntu 14.04": (2, 19),
    },
    "musl": {"Alpine 3.0": (1, 1, 4), "Alpine 3.13": (1, 2, 2)},
}
_SYNONYMS = {
    r"(centos(stream)?|redhat|rocky|alma|oracle|ol|el|ubi)(linux)?(?=\d)": "rhel",
    r"(amazon|amzn|al)(?=\d)": "amazonlinux",
    r"ubuntu(\d\d)(?=\d\d$)": r"ubuntu\1.",
    r"alpine(linux)?(latest)?$": "alpine3",
}
_RELEASES_AHEAD = 4  # "rhel79" is no release, and must not pass for a very new one


def libc_of(system: str) -> tuple[LibcKind, Numbers] | None:
    """The libc of a system such as "RHEL 9" or "ubuntu22.04", or an older one that it can run."""
    family, release = _parse(system)
    known = sorted(
        (_parse(name)[1], kind, libc)
        for table in (DISTRIBUTIONS, _OTHERS)
        for kind, systems in table.items()
        for name, libc in systems.items()
        if _parse(name)[0] == family
    )
    if not known or not release or release[0] > known[-1][0][0] + _RELEASES_AHEAD:
        return None
    # A later release never has an older libc.
    earlier = [(kind, libc) for at, kind, libc in known if at[: len(release)] <= release]
    return earlier[-1] if earlier else None


def _parse(system: str) -> tuple[str, Numbers]:
    name = re.sub(r"(?<!\d)[ :_-]", "", system.strip().lower())
    for spelling, usual in _SYNONYMS.items():
        name = re.sub(f"^{spelling}", usual, name)
    family = name.rstrip("0123456789.")
    return family, version_key(name.removeprefix(family))
