"""Read the network settings of pip, conda and apt, and pass them to the programs that download.

They say which proxy to use, which certificate authorities to trust, and each server's login.
"""

import configparser
import netrc
import os
import re
import ssl
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import certifi
from packaging.utils import canonicalize_name

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, read_text, write_if_changed
from buildkit.core.redaction import hide_tokens

Login = tuple[str, str]

# What a project's own files say of its indexes and builds, kept among pip's settings.
FIRST_INDEXES = "first-index-url"
"""Indexes that are asked in order before pip's. The first that has a project supplies it alone."""
PACKAGE_INDEXES = "package-index-url"
"""NAME=URL for each project that only one index may supply."""
PACKAGE_DATES = "package-uploaded-prior-to"
"""NAME=DATE for each project with a cut-off of its own, or NAME= for one with none."""
BUILD_LIMITS = "build-limits"
"""Constraints on build requirements, one on each line."""
SHIPPED = "shipped-releases"
"""What the package being built will run with, as NAME==VERSION or NAME @ URL on each line."""

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
# A Python from conda or uv does not know where the distribution keeps its own.
_IN_ETC_SSL = ("certs/ca-certificates.crt", "ca-bundle.pem", "cert.pem")
_SYSTEM = (*(f"/etc/ssl/{name}" for name in _IN_ETC_SSL), "/etc/pki/tls/certs/ca-bundle.crt")

_PIP_SECTIONS = ("global", "install", "download")
_PIP_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}

_CA_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT")
_CA_FOLDERS = ("SSL_CERT_DIR", "GIT_SSL_CAPATH")
_GIT_VARIABLES = "GIT_|HOME$|XDG_|SSH_AUTH_SOCK$"
_YES, NO = ("1", "true", "yes", "on", "y", "t"), ("0", "false", "no", "off", "n", "f")
_overrides: ContextVar[Mapping[str, str]] = ContextVar("overrides")


@dataclass(frozen=True, repr=False)  # it may hold passwords
class NetworkSettings:
    """The certificates, proxies, logins, timeout and retries for every download."""

    pip: Mapping[str, str]
    """All of pip's options, by their long names."""
    authorities: tuple[Path, ...]
    """Files and folders of certificates that are trusted beside the public ones."""
    client_certificate: Path | None
    trusted_hosts: tuple[str, ...]
    """HOST or HOST:PORT whose certificate is not checked, or "*"."""
    proxies: Mapping[str, str]
    """By "http", "https" and "all". Under "no" are the hosts that need none."""
    netrc: Path
    timeout: float
    """Seconds of silence after which an attempt has failed."""
    retries: int

    def pip_list(self, *options: str) -> list[str]:
        """Return the values of those options of pip's that may have several."""
        return [word for option in options for word in self.pip.get(option, "").split()]

    def pip_flag(self, option: str) -> bool:
        """Return whether one of pip's options is switched on."""
        return self.pip.get(option, "").lower() in _YES

    def pip_choice(self, name: str, *options: str) -> str:
        """Return which of some rival options, such as only-binary and no-binary, covers a project.

        As in pip, its name wins over :all:. The result is empty if none does.
        """
        for key, option in product((name, ":all:"), options):
            if key in {canonicalize_name(it) for it in ",".join(self.pip_list(option)).split(",")}:
                return option
        return ""

    def allows_prereleases(self, name: str) -> bool | None:
        """Return whether a project's pre-releases may be taken, or None for the usual rule."""
        if option := self.pip_choice(name, "only-final", "all-releases"):
            return option == "all-releases"
        return self.pip_flag("pre") or None

    def by_package(self, option: str) -> dict[str, str]:
        """Return the NAME=VALUE pairs of a setting such as PACKAGE_INDEXES."""
        return dict(each.partition("=")[::2] for each in self.pip_list(option))

    def uploaded_prior_to(self, name: str) -> datetime | None:
        """Return the time from which on a project's files must not be taken, if there is one."""
        text = self.by_package(PACKAGE_DATES).get(name, self.pip.get("uploaded-prior-to"))
        try:
            if days := re.fullmatch(r"P([0-9.]+)D", text or ""):
                return datetime.now(UTC) - timedelta(days=float(days[1]))
            return datetime.fromisoformat(text).astimezone() if text else None
        except (OverflowError, ValueError):
            raise InputError(
                f"pip's setting 'uploaded-prior-to' is '{text}', which is not a time.",
                "Write it like 2026-01-31T00:00:00Z, or like P7D for seven days ago.",
            ) from None

    def trusts(self, url: str) -> bool:
        """Return whether the user has turned off the certificate check for this host."""
        parts = urlsplit(url)
        names = {"*", parts.hostname, parts.netloc.rpartition("@")[2].lower()}
        return not names.isdisjoint(self.trusted_hosts)

    def is_secure(self, url: str) -> bool:
        """Return whether pip would use this address: plain HTTP needs loopback or trust."""
        parts = urlsplit(url)
        if parts.scheme != "http" or parts.hostname == "localhost" or self.trusts(url):
            return True
        try:
            return ip_address(parts.hostname or "").is_loopback
        except ValueError:
            return False


def read_settings() -> NetworkSettings:
    """Read the settings from pip's and conda's files and from the environment."""
    pip = {**_pip_config(), **_overrides.get({})}
    for option in ("index-url", "extra-index-url", "find-links", FIRST_INDEXES):
        for address in pip.get(option, "").split():
            hide_tokens(address)
    named = [os.environ.get(name, "") for name in (*_CA_FILES, *_CA_FOLDERS)]
    named.append(pip.get("cert", ""))
    verify = str(conda_config(skip_broken=True)["ssl_verify"] or "")
    named += [] if verify.lower() in (*_YES, *NO, "truststore") else [verify]
    paths = (user_path(path) for each in named for path in each.split(os.pathsep) if path)
    client = user_path(pip["client-cert"]) if "client-cert" in pip else None
    return NetworkSettings(
        pip=pip,
        authorities=tuple(dict.fromkeys(paths)),
        client_certificate=client,
        trusted_hosts=tuple(pip.get("trusted-host", "").lower().split()),
        proxies=_proxies(pip.get("proxy")),
        netrc=user_path(os.environ.get("NETRC") or "~/.netrc"),
        timeout=_number(pip, "timeout", default=30) or 30,
        retries=int(_number(pip, "retries", default=5)),
    )


@contextmanager
def overriding(pip: Mapping[str, str]) -> Iterator[None]:
    """Replace pip's settings of these names within the block."""
    token = _overrides.set({**_overrides.get({}), **pip})
    try:
        yield
    finally:
        _overrides.reset(token)


def environment(context: Context) -> dict[str, str]:
    """Return the variables for a program that may download: Conan, git, CMake or curl."""
    settings = read_settings()
    text = ca_bundle(settings.authorities)
    bundle = context.folder("downloads", "certificates") / f"{fingerprint(text)}.pem"
    write_if_changed(bundle, text)
    variables = dict.fromkeys(_CA_FILES, str(bundle))
    for scheme, address in settings.proxies.items():  # programs disagree on the letter case
        variables[f"{scheme}_proxy"] = variables[f"{scheme.upper()}_PROXY"] = address
    if os.access(settings.netrc, os.R_OK):
        variables["NETRC"] = str(settings.netrc)
    if settings.client_certificate:
        variables["GIT_SSL_CERT"] = os.environ.get("GIT_SSL_CERT", str(settings.client_certificate))
    seconds = str(max(1, round(settings.timeout)))
    return variables | {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": seconds}


def git_environment(context: Context) -> dict[str, str]:
    """Return a whole environment with the caller's git settings, which may name a mirror."""
    own = {key: value for key, value in os.environ.items() if re.match(_GIT_VARIABLES, key)}
    return process.clean_environment(**own | environment(context) | {"GIT_TERMINAL_PROMPT": "0"})


def conan_options() -> list[str]:
    """Return options for the settings that Conan reads from no variable, if pip has them."""
    settings = read_settings()
    values = {
        "timeout": f"timeout={settings.timeout}",
        "retries": f"max_retries={settings.retries}",
        "client-cert": f"client_cert={settings.client_certificate}",
    }
    return [f"--core-conf=core.net.http:{values[key]}" for key in values if key in settings.pip]


def pause_before(attempt: int) -> float:
    """Return how many seconds to wait before an attempt. The first is number 0."""
    return min(2.0**attempt / 8, 30) if attempt else 0


def user_path(text: str) -> Path:
    """Return an absolute path with `~` expanded. It does not fail for a user with no home."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def readable_files(names: list[str]) -> list[Path]:
    """Return the paths of those files that exist and can be read."""
    return [path for path in map(user_path, names) if os.access(path, os.R_OK) and path.is_file()]


def apt_mirrors(apt: Path = Path("/etc/apt")) -> list[str]:
    """Return this machine's Debian mirrors, which have source archives if upstream is blocked."""
    found: list[str] = []
    for path in (apt / "sources.list", *sorted(apt.glob("sources.list.d/*"))):
        text = read_text(path) if path.is_file() else ""
        found += re.findall(r"^(?:URIs:|deb(?: \[.*\])?)\s+(https?://\S+)", text, re.MULTILINE)
    # An address with a password would end up in the log.
    mirrors = (url.rstrip("/") for url in found if "@" not in url)
    return list(dict.fromkeys(url for url in mirrors if url.endswith(("debian", "ubuntu"))))


def conda_config(*, skip_broken: bool = False) -> dict[str, Any]:
    """Return the keys of every .condarc. A later file wins, and a variable over all."""
    config: dict[str, Any] = {}
    for path in readable_files(_conda_files()):
        import yaml

        try:
            config |= yaml.safe_load(os.path.expandvars(read_text(path))) or {}
        except (yaml.YAMLError, RecursionError, TypeError, ValueError, InputError):
            if not skip_broken:
                cause = f"conda's settings in {path} cannot be read."
                raise InputError(cause, "Write them as 'name: value' lines.") from None
    for key in ("ssl_verify", "channel_alias"):
        config[key] = os.environ.get(f"CONDA_{key.upper()}") or config.get(key)
    return config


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


def ca_bundle(named: Iterable[Path]) -> str:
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


def _pip_config() -> dict[str, str]:
    """Return pip's settings by long option. A later file wins, and a PIP_ variable over all."""
    parser = configparser.RawConfigParser(strict=False)
    for path in readable_files(_pip_files()):
        try:
            parser.read_string(read_text(path))
        except configparser.Error:  # its text would quote the line, and so perhaps a password
            raise InputError(
                f"pip's settings in {path} cannot be read.",
                "Write them as 'name = value' lines under '[global]'.",
            ) from None
    pairs = [pair for name in _PIP_SECTIONS if name in parser for pair in parser[name].items()]
    pairs += [(key[4:], value) for key, value in os.environ.items() if key.startswith("PIP_")]
    named = ((key.lower().replace("_", "-").removeprefix("--"), value) for key, value in pairs)
    return {_PIP_ALIASES.get(key, key): value.strip() for key, value in named if value.strip()}


def _pip_files() -> list[str]:
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    system = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    own = [] if readable_files([named]) else ["~/.pip/pip.conf", f"{_config_home()}/pip/pip.conf"]
    return [*system, *own, f"{sys.prefix}/pip.conf", named]


def _conda_files() -> list[str]:
    root, prefix = os.environ.get("CONDA_ROOT"), os.environ.get("CONDA_PREFIX")
    folders = ["/etc/conda", "/var/lib/conda", root, f"{_config_home()}/conda", "~/.conda"]
    files = [f"{each}/{name}" for each in folders if each for name in (".condarc", "condarc")]
    files += ["~/.condarc", "~/.mambarc", *([f"{prefix}/.condarc"] if prefix else [])]
    return [*files, os.environ.get("CONDARC", "")]


def _config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or "~/.config"


def _proxies(of_pip: str | None) -> dict[str, str]:
    """Return the proxy for each scheme. pip's own wins over the environment's."""
    found = {}
    for scheme in ("http", "https", "all", "no"):
        address = os.environ.get(f"{scheme}_proxy", os.environ.get(f"{scheme.upper()}_PROXY"))
        if scheme in ("http", "https"):
            address = of_pip or address
        if address:
            found[scheme] = address if "://" in address or scheme == "no" else f"http://{address}"
    return found


def _number(pip: Mapping[str, str], option: str, *, default: int) -> float:
    text = pip.get(option, str(default))
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(
            f"pip's setting '{option}' is '{text}', which is not a number of 0 or more.",
            f"Correct it in pip.conf or PIP_{option.upper()}.",
        )
    return float(text)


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
