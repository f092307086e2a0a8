"""Running uv on the relay's index, with none of the user's settings for uv."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    NoWheelsError,
    UnavailableError,
    full_disk,
    is_full_disk,
)
from buildkit.core.files import read_text
from buildkit.core.versions import late_release
from buildkit.index.client import Indexes
from buildkit.index.request import Request
from buildkit.index.view import View
from buildkit.network import settings
from buildkit.network.download import diagnose
from buildkit.network.relay import Relay

CONSTRAINTS = "constraints.txt"  # in the scratch folder, since uv would split a path at its spaces
_WHEELHOUSE_CURE = (
    "If a package has no wheel for this target, 'buildkit wheelhouse NAME -o DIR' builds it, given "
    "the same --profile and --python. Then add --with DIR here."
)


def run_uv(
    context: Context, relay: Relay, scratch: Path, *arguments: str | Path
) -> process.Completed:
    own = {
        "UV_DEFAULT_INDEX": relay.url,  # not an argument, which anyone could read
        "UV_CACHE_DIR": str(scratch / "uv"),
        "UV_CREDENTIALS_DIR": str(scratch / "uv"),
        "UV_HTTP_TIMEOUT": "86400",  # a day: the relay answers once it has the whole file
        "UV_LINK_MODE": "copy",
        "TMPDIR": str(scratch),
    }
    env = settings.git_environment(context) | relay.exempt_from_proxy() | own
    options = ("--no-config", "--no-python-downloads", "--quiet", "--color=never")
    return process.run([find_uv_bin(), *options, *arguments], env=env, cwd=scratch)


def target_options(request: Request) -> list[str]:
    """For the markers. The files are chosen by the exact tags, of which uv knows only some."""
    system = "unknown-linux-musl" if "musl" in request.platforms[0] else "manylinux_2_40"
    version = late_release(request.python)
    return [f"--python-platform={request.arch}-{system}", f"--python-version={version}"]


def explanation(said: str) -> str:
    """Why uv found no solution, without its heading."""
    return said.partition("\n")[2].strip().removeprefix("cause: ") or said


def words_of_conflict(said: str) -> set[str]:
    """Among them are the projects that it is about."""
    return set(re.findall(r"[\w-]+", said.partition("No solution found")[2]))


@dataclass(frozen=True)
class Uv:
    context: Context
    request: Request
    indexes: Indexes
    view: View
    relay: Relay
    scratch: Path

    def run(self, *arguments: str | Path) -> None:
        while not (result := run_uv(self.context, self.relay, self.scratch, *arguments)).ok:
            if self.relay.failure or not self._allow_more(result.output):
                raise self.relay.failure or self._failure(result.tail(25))

    def _allow_more(self, said: str) -> bool:
        """Let in what pip would have taken. Returns whether there was any such thing."""
        if address := re.search(r"(?s)URL dependenc.*`(\S+ @ \S+)`", said):
            known = read_text(path := self.scratch / CONSTRAINTS)
            path.write_text(f"{known}{address[1]}\n", "utf-8")
            return address[1] not in known.splitlines()
        may_build = self.view.candidates.may_build
        needed = {name: True for name in self._blamed(said) if may_build.get(name) is False}
        may_build |= needed
        return bool(needed)

    def _blamed(self, said: str) -> list[str]:
        return sorted(self.view.offered.copy().keys() & words_of_conflict(said))

    def _unknown(self, said: str) -> list[str]:
        """The projects that no index has, unless another target might do without them."""
        files = {name: self.indexes.files(name, bool) for name in self._blamed(said)}
        wanted = {canonicalize_name(Requirement(each).name) for each in self.request.requirements}
        has_others = any(it.version not in self.view.offered[n] for n in files for it in files[n])
        return [name for name in files if not files[name] and (name in wanted or not has_others)]

    def _failure(self, said: str) -> BuildkitError:
        request, said = self.request, said.replace(self.relay.url, "")
        if is_full_disk(said):
            return full_disk(f" ({self.context.home})")
        if "No solution found" in said:
            unknown = ", ".join(self._unknown(said))
            said = explanation(said)
            cure = "Check the requirements, and pip's index settings (pip config list)."
            if (ledger := self.context.ledger).pinned:
                cure += f" If a pin stands in the way, pin afresh with: {ledger.relock}"
            if unknown:
                cause = f"No index knows {unknown}, so there are no wheels of {request}."
                return UnavailableError(cause, cure)
            if not request.platforms:
                return UnavailableError(f"Cannot install {request}:\n{said}", cure)
            return NoWheelsError(
                f"There are no wheels of {request}:\n{said}",
                f"{_WHEELHOUSE_CURE}\n{cure}",
            )
        if "Failed to build" in said and "The build backend returned an error" in said:
            return BuildFailedError(
                f"Cannot install {request}:\n{said}", "Offer a wheel of it through PIP_FIND_LINKS."
            )
        return diagnose(str(request), said) or UnavailableError(f"Cannot get {request}:\n{said}")
