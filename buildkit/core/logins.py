"""Which login belongs to which server."""

import netrc
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from buildkit.core.errors import InputError
from buildkit.core.files import read_text

Login = tuple[str, str]


def without_login(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise InputError(f"'{url}' is not a valid address.", "Correct it.") from None
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


class Logins:
    """Those in some servers' addresses, and those in a netrc file."""

    def __init__(self, netrc_file: Path, addresses: Iterable[str] = ()) -> None:
        self._netrc = _read_netrc(netrc_file)
        self._known: dict[str, Login] = {}
        for address in addresses:
            self.add(address)

    def add(self, address: str, login: Login | None = None) -> None:
        public, parts = without_login(address), urlsplit(address)
        if parts.username is not None and not login:
            login = unquote(parts.username), unquote(parts.password or "")
        if login:
            self._known[public] = login

    def find(self, url: str) -> Login | None:
        """Never another server's. Of two indexes on one server, that of the nearer one."""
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
