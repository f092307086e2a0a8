"""Run git: on a project's own repository, and on a remote with the user's logins."""

import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildkitError, UnavailableError
from buildkit.core.files import file_digest, text_if_readable
from buildkit.network import conda
from buildkit.network import settings as network
from buildkit.network.faults import diagnose, is_transient
from buildkit.network.settings import Logins, without_login

_CREDENTIAL_HELPER = r"""!printf 'username=%s\npassword=%s\n' "$LOGIN" "$PASSWORD"; :"""
_OLDEST_GIT = (2, 31)  # it reads settings from the environment
# The files that decide a version. A worktree has some of these itself, and shares the others.
_STATE = (
    *("HEAD", "index", "sharedindex.*", "packed-refs", "shallow"),
    *("refs/**/*", "reftable/*", "info/*"),
)
_SECTION = re.compile(r"(?ims)^\[(?:core|extensions|remote|submodule)\b.*?(?=^\s*\[|\Z)")
_PRIVATE_SETTING = re.compile(
    r"(?im)^\s*(?:worktree|bare|sshcommand|askpass|fsmonitor|\w*proxy|pushurl)\s*=.*"
    r"|(?:(?<=http://)|(?<=https://))[^/\s]+@"
)
_NAMES_AT_ONCE = 4000


def find_git(context: Context) -> Path:
    """Return the system's git if it is new enough, and otherwise fetch one."""
    if found := shutil.which("git", path=process.SYSTEM_PATH):
        version = re.findall(r"\d+", process.run([found, "--version"]).output)
        if tuple(map(int, version)) >= _OLDEST_GIT:
            return Path(found)
    return conda.program(context, "git")


def config_variables(settings: Mapping[str, str], already_set: int = 0) -> dict[str, str]:
    """Return the variables that give git these settings, numbered after those already set."""
    variables = {"GIT_CONFIG_COUNT": str(already_set + len(settings))}
    for number, (key, value) in enumerate(settings.items(), already_set):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def local_git(folder: Path, *arguments: str) -> list[str]:
    """Return the names that git prints with -z. Without git or a repository, there are none."""
    if not (git := shutil.which("git", path=process.SYSTEM_PATH) or shutil.which("git")):
        return []
    env = process.clean_environment(GIT_OPTIONAL_LOCKS="0", GIT_LITERAL_PATHSPECS="1")
    # In a container, the user's own checkout often belongs to another id.
    settings = ("-c", "core.fsmonitor=", "-c", "safe.directory=*")
    result = process.run([git, *settings, "-C", folder, *arguments], env=env)
    return result.output.split("\0")[:-1] if result.ok else []


def repository_state(dot_git: Path) -> str:
    """Return a digest that changes with the commit, the tags and the staged files."""
    return fingerprint([(name, file_digest(file)) for name, file in _state_files(dot_git).items()])


def copy_repository(dot_git: Path, copy: Path) -> None:
    """Make a `.git` folder that tells a build the same version and files as the original.

    It borrows the original's objects, has none of its logins, and takes whatever the build writes.
    """
    common = _git_folders(dot_git)[0]
    for folder in ("refs", "objects/info"):
        (copy / folder).mkdir(parents=True)
    for name, file in _state_files(dot_git).items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy / name)
    (copy / "objects/info/alternates").write_bytes(bytes(common / "objects") + b"\n")
    settings = "\n".join(_SECTION.findall(text_if_readable(common / "config")))
    (copy / "config").write_text(_PRIVATE_SETTING.sub("", settings) + "\n", "utf-8")


def hide_omissions(original: Path, copy: Path) -> None:
    """Keep git from taking the files that a copy leaves out for edits, which change a version."""
    # Deleted, or of another type, as is a link to the outside that the copy has followed.
    query = ("diff-files", "-z", "--name-only", "--diff-filter=DT")
    if (copy / ".git").exists() and (missing := local_git(copy, *query)):
        names = sorted({*missing} - {*local_git(original, "ls-files", "-z", "--modified")})
        for start in range(0, len(names), _NAMES_AT_ONCE):
            some = names[start : start + _NAMES_AT_ONCE]
            local_git(copy, "update-index", "--assume-unchanged", "--", *some)


def _git_folders(dot_git: Path) -> tuple[Path, Path]:
    """Return a repository's shared folder and its own. They differ for a worktree."""
    own = dot_git
    if dot_git.is_file():  # a submodule's or worktree's pointer
        own = dot_git.parent / text_if_readable(dot_git).removeprefix("gitdir:").strip()
    return (own / text_if_readable(own / "commondir")).resolve(), own.resolve()


def _state_files(dot_git: Path) -> dict[str, Path]:
    return {
        str(file.relative_to(folder)): file
        for folder in dict.fromkeys(_git_folders(dot_git))
        for pattern in _STATE
        for file in sorted(folder.glob(pattern))
        if file.is_file()
    }


class Remote:
    """Runs git for one remote repository, with the user's logins and network settings."""

    def __init__(self, context: Context, address: str) -> None:
        self._git, self._env = find_git(context), network.git_environment(context)
        self.address = address
        """The address without its password, which git would store."""
        if address.startswith(("http://", "https://")):
            self.address = without_login(address)
            self._set_up_http(address)

    def run(self, what: str, *arguments: str | Path) -> str:
        """Run git and return its output, retrying after a transient fault. Errors name `what`."""
        for attempt in range(network.read_settings().retries + 1):
            time.sleep(network.pause_before(attempt))
            result = process.run([self._git, *arguments], env=self._env)
            if result.ok or not is_transient(result.output):
                break
        if not result.ok:
            raise self._failure(f"{what} from {self.address}", result)
        return result.output

    def _set_up_http(self, address: str) -> None:
        """Give git the certificates and the login for this server, through its environment."""
        env, settings = self._env, network.read_settings()
        own_authority = ["config", "--get-urlmatch", "http.sslCAInfo", self.address]
        if process.run([self._git, *own_authority], env=env).ok:
            del env["GIT_SSL_CAINFO"]  # which would win over that
        if settings.trusts(address):
            env["GIT_SSL_NO_VERIFY"] = "1"
        if login := Logins(settings.netrc, [address]).find(address):  # git reads only ~/.netrc
            parts = urlsplit(self.address)
            env |= dict(zip(("LOGIN", "PASSWORD"), login, strict=True))
            # For the whole server, which has the submodules too.
            helper = {f"credential.{parts.scheme}://{parts.netloc}.helper": _CREDENTIAL_HELPER}
            env |= config_variables(helper, int(env.get("GIT_CONFIG_COUNT") or 0))

    def _failure(self, what: str, result: process.Completed) -> BuildkitError:
        fix = f"point git at a copy: git config --global url.COPY.insteadOf {self.address}"
        return diagnose(what, result.output, f"Or {fix}") or UnavailableError(
            f"Cannot get {what}:\n{result.tail(5)}", f"Check the address, or {fix}"
        )
