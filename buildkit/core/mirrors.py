"""Where upstream's archives can be had when upstream itself cannot be reached."""

import re
from pathlib import Path

from buildkit.core.files import read_text


def apt_mirrors(apt: Path = Path("/etc/apt")) -> list[str]:
    """The machine's Debian mirrors. They hold upstream's archives where upstream is blocked."""
    found: list[str] = []
    for path in (apt / "sources.list", *sorted(apt.glob("sources.list.d/*"))):
        text = read_text(path) if path.is_file() else ""
        found += re.findall(r"^(?:URIs:|deb(?: \[.*\])?)\s+(https?://\S+)", text, re.MULTILINE)
    # An address with a password would end up in the log.
    mirrors = (url.rstrip("/") for url in found if "@" not in url)
    return list(dict.fromkeys(url for url in mirrors if url.endswith(("debian", "ubuntu"))))
