"""Running git with the user's network settings and logins."""

import re
import shutil
import time
from pathlib import Path
from urllib.parse import urlsplit

from buildkit.core import conda, network, process
from buildkit.core.context import Context
from buildkit.core.errors import BuildkitError, UnavailableError
from buildkit.core.logins import Logins, without_login
from buildkit.core.network_faults import diagnose, may_pass

_CREDENTIAL_HELPER = r"""!printf 'username=%s\npassword=%s\n' "$LOGIN" "$PASSWORD"; :"""
_OLDEST_GIT = (2, 31)  # it reads settings from the environment


def find_git(context: Context) -> Path:
    if found := shutil.which("git", path=process.SYSTEM_PATH):
        version = re.findall(r"\d+", process.run([found, "--version"]).output)
        if tuple(map(int, version)) >= _OLDEST_GIT:
            return Path(found)
    return conda.program(context, "git")


class Remote:
    """git, set up for one repository."""

    def __init__(self, context: Context, git: Path, address: str) -> None:
        self._git, self._env = git, network.git_environment(context)
        self.address = address
        """Has no password, since git would store it."""
        if address.startswith(("http://", "https://")):
            self.address = without_login(address)
            self._set_up_http(address)

    def run(self, what: str, *arguments: str | Path) -> str:
        """Its output. A passing fault is tried again, and a lasting one names `what`."""
        for attempt in range(network.read_settings().retries + 1):
            time.sleep(network.pause_before(attempt))
            result = process.run([self._git, *arguments], env=self._env)
            if result.ok or not may_pass(result.output):
                break
        if not result.ok:
            raise self._failure(f"{what} from {self.address}", result)
        return result.output

    def _set_up_http(self, address: str) -> None:
        env, settings = self._env, network.read_settings()
        own_authority = ["config", "--get-urlmatch", "http.sslCAInfo", self.address]
        if process.run([self._git, *own_authority], env=env).ok:
            del env["GIT_SSL_CAINFO"]  # which would win over that
        if settings.trusts(address):
            env["GIT_SSL_NO_VERIFY"] = "1"
        if login := Logins(settings.netrc, [address]).find(address):  # git reads only ~/.netrc
            count, parts = int(env.get("GIT_CONFIG_COUNT") or 0), urlsplit(self.address)
            env |= dict(zip(("LOGIN", "PASSWORD"), login, strict=True))
            # For the whole server, which has the submodules too.
            env[f"GIT_CONFIG_KEY_{count}"] = f"credential.{parts.scheme}://{parts.netloc}.helper"
            env[f"GIT_CONFIG_VALUE_{count}"] = _CREDENTIAL_HELPER
            env["GIT_CONFIG_COUNT"] = str(count + 1)

    def _failure(self, what: str, result: process.Completed) -> BuildkitError:
        cure = f"lead git to a copy: git config --global url.COPY.insteadOf {self.address}"
        return diagnose(what, result.output, f"Or {cure}") or UnavailableError(
            f"Cannot get {what}:\n{result.tail(5)}", f"Check the address, or {cure}"
        )
