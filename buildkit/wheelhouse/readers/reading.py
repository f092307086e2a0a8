"""What the readers of requirements files, project files and locks fill in, and what they share."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from buildkit.core.context import Context
from buildkit.core.errors import InputError, suggest
from buildkit.core.redaction import hide_tokens
from buildkit.core.versions import allowed_releases, allows_python
from buildkit.index.client import public_index
from buildkit.index.request import ResolveRequest
from buildkit.index.requirements import Line, Option, Requirements, display_url
from buildkit.network.settings import read_settings, without_login


@dataclass(kw_only=True)
class Reading(Requirements):
    """All that the user's files ask for one target."""

    context: Context
    target: ResolveRequest
    """Its patch releases narrow to those that the files allow."""
    overrides: list[Line] = field(default_factory=list)
    """Each takes the place of every requirement that names its project."""
    excluded: set[str] = field(default_factory=set)
    """The projects that are left out, whoever requires them."""
    sources: dict[str, Line] = field(default_factory=dict)
    """The folder, file or repository that a project's table gives a package, by its name."""
    virtual: set[str] = field(default_factory=set)
    """The sources that are no packages, so that only their dependencies are installed."""
    build_constraints: list[Requirement] = field(default_factory=list)
    projects: dict[Path, set[str]] = field(default_factory=dict)
    """Each pyproject.toml whose tables are followed, with its extras and groups in use."""
    unfollowed: set[Path] = field(default_factory=set)
    """Those of them with a source that leads nowhere."""

    def limit_python(self, where: str, *alternatives: str) -> None:
        """Keep the patch releases that one of the specifiers allows, and fail if none is left."""
        before = self.target.releases
        allowed = {each for it in alternatives for each in allowed_releases(it, before)}
        if not allowed:
            python = self.target.python if before[1:] else before[0]
            fix = "Choose such a version with --python."
            if any(allows_python(it, self.target.python, any_patch=True) for it in alternatives):
                fix += " But a bundle or a sandbox has buildkit's own patch release: allow that."
            cause = f"{where} needs Python {' or '.join(alternatives)}, not {python}."
            raise InputError(cause, fix)
        self.target = replace(self.target, releases=tuple(it for it in before if it in allowed))

    def check_environments(self, where: str, markers: Collection[Marker | str]) -> None:
        """Fail if a lock is only for some machines, and the target is not among them."""
        if markers and not any(map(self.target.holds, markers)):
            raise InputError(
                f"{where} is only for: {', or '.join(map(str, markers))}.",
                f"Lock again for Linux on {self.target.arch} with Python {self.target.python}.",
            )

    def set_option(self, name: str, *values: str) -> None:
        """Add to one of pip's settings, as an option in a requirements file does."""
        for option in (Option(name, each, "", "") for each in values):
            if option not in self.options:
                self.options.append(option)

    def add_source(self, name: str, url: str, where: str) -> None:
        """Have a package come from that address, unless an earlier table has placed it."""
        hide_tokens(url)
        line = Line(Requirement(f"{name} @ {url}"), where)
        self.sources.setdefault(canonicalize_name(name), line)


def display_path(path: Path) -> str:
    """Return a file's path for messages."""
    return display_url(path.as_uri())


def check_known(where: str, names: Iterable[str], known: Collection[str]) -> None:
    """Fail if one of the names in brackets is no extra or dependency group of the file."""
    for name in (each for each in names if each not in known):
        fix = suggest(name, known) if known else "Leave out the brackets."
        raise InputError(f"{where} has no extra or dependency group '{name}'.", fix)


def stale_lock(lock: Path, difference: str, command: str) -> InputError:
    """Return the error for a lock that does not match the files that it was made from."""
    return InputError(
        f"{display_path(lock)} is out of date: {difference}.", f"Update it with: {command}"
    )


def index_address(url: str | None, variables: str = "") -> str:
    """Return the address at which to ask an index that a project names.

    The public index, or None, stands for pip's own, which may be a mirror. The login comes from
    the environment variables whose names are `variables` with _USERNAME and _PASSWORD.
    """
    if not url or url.rstrip("/") == public_index().rstrip("/"):
        return read_settings().pip.get("index-url") or public_index()
    hide_tokens(url)
    prefix = re.sub(r"\W", "_", variables).upper()
    login = [os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD")]
    if not (variables and any(login) and url.startswith("http")):
        return url
    parts, user = urlsplit(without_login(url)), ":".join(quote(it, safe="") for it in login)
    return parts._replace(netloc=f"{user}@{parts.netloc}").geturl()


@contextmanager
def reporting_malformed(what: str, fix: str = "Correct it.") -> Iterator[None]:
    """Turn what goes wrong in reading another tool's table into one plain error."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{what} is malformed: {reason.splitlines()[0].rstrip('.')}.", fix
        ) from None
