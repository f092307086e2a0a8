"""Running uv on the relay's index, with none of the user's settings for uv."""

from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from buildkit.core import network, process
from buildkit.core.context import Context
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    NoWheelsError,
    UnavailableError,
    full_disk,
    is_full_disk,
)
from buildkit.core.network_faults import diagnose
from buildkit.core.relay import Relay
from buildkit.packages.indexes import Indexes
from buildkit.packages.request import Request

_A_DAY = "86400"


@dataclass(frozen=True)
class Uv:
    context: Context
    request: Request
    indexes: Indexes
    relay: Relay
    scratch: Path

    def run(self, *arguments: str | Path) -> None:
        own = {
            "UV_DEFAULT_INDEX": self.relay.url,  # not an argument, which anyone could read
            "UV_CACHE_DIR": str(self.scratch / "uv"),
            "UV_CREDENTIALS_DIR": str(self.scratch / "uv"),
            "UV_HTTP_TIMEOUT": _A_DAY,  # the relay answers once it has the whole file
            "UV_LINK_MODE": "copy",
            "TMPDIR": str(self.scratch),
        }
        env = network.git_environment(self.context) | self.relay.exempt_from_proxy() | own
        options = ("--no-config", "--no-python-downloads", "--quiet", "--color=never")
        result = process.run([find_uv_bin(), *options, *arguments], env=env, cwd=self.scratch)
        if not result.ok:
            raise self.relay.failure or self._failure(result.tail(25).replace(self.relay.url, ""))

    def _failure(self, said: str) -> BuildkitError:
        request = self.request
        if is_full_disk(said):
            return full_disk(f" ({self.context.home})")
        if "No solution found" in said:
            if self.indexes.skipped:
                return next(iter(self.indexes.skipped.values()))
            said = said.partition("\n")[2].strip().removeprefix("cause: ") or said
            cure = "Check the requirements, and pip's index settings (pip config list)."
            if (ledger := self.context.ledger).pinned:
                cure += f" If a pin stands in the way, pin afresh with: {ledger.relock}"
            if not request.platforms:
                return UnavailableError(f"Cannot install {request}:\n{said}", cure)
            return NoWheelsError(
                f"pip finds no wheels of {request}:\n{said}",
                "If a package has no wheel for this target, build one and pass it with --with. "
                + cure,
            )
        if "Failed to build" in said and "The build backend returned an error" in said:
            return BuildFailedError(
                f"Cannot install {request}:\n{said}", "Offer a wheel of it through PIP_FIND_LINKS."
            )
        return diagnose(str(request), said) or UnavailableError(f"Cannot get {request}:\n{said}")
