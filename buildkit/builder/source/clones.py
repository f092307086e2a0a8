"""Repositories that a project clones while it configures, served from the cache instead."""

import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from buildkit.builder.runner import Runner
from buildkit.core import conda, network, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import UnavailableError
from buildkit.core.files import read_text
from buildkit.core.inputs import Input
from buildkit.core.logins import Logins, without_login
from buildkit.core.network_faults import diagnose, may_pass
from buildkit.core.redaction import redact
from buildkit.recipe.model import CMake

_CREDENTIAL_HELPER = r"""!printf 'username=%s\npassword=%s\n' "$LOGIN" "$PASSWORD"; :"""
_OLDEST_GIT = (2, 31)  # it reads settings from the environment


def redirect_clones(runner: Runner, cmake: CMake, folder: Path) -> Runner:
    """Filling the project's folders ahead would not do, since its clone step erases them."""
    files = {name: folder / file for name, file in cmake.clones.items()}
    texts = {name: read_text(file) for name, file in files.items() if file.is_file()}
    wanted = {name: text for name, text in texts.items() if _setting("GIT_REPOSITORY", text)}
    if not wanted:
        return runner
    git, settings = _find_git(runner.context), {"GIT_CONFIG_COUNT": str(len(wanted))}
    for number, (name, text) in enumerate(wanted.items()):
        address, tag = _setting("GIT_REPOSITORY", text), _setting("GIT_TAG", text) or "HEAD"
        commit = cmake.commits.get(f"{name}@{tag}")
        mirror = mirror_of(runner.context, git, name, address, tag, commit)
        settings[f"GIT_CONFIG_KEY_{number}"] = f"url.{mirror}.insteadOf"
        settings[f"GIT_CONFIG_VALUE_{number}"] = address
    runner = runner if str(git.parent) in process.SYSTEM_PATH else runner.with_path(git.parent)
    return runner.with_env(settings)


def _setting(name: str, cmake: str) -> str:
    found = re.search(rf'(?m)^[^#\n]*\b{name}\s+"?([^\s")]+)', cmake)
    return found[1] if found else ""


def mirror_of(
    context: Context, git: Path, name: str, address: str, tag: str, commit: str | None = None
) -> Path:
    group = f"clone: {name}"

    def fill(entry: Path, pins: Sequence[Input]) -> list[Input]:
        context.require_network(f"The repository of {name}")
        context.step(f"Cloning {name}")
        mirror, env = entry / "mirror.git", _environment(context, git, address)
        for attempt in range(network.read_settings().retries + 1):
            time.sleep(network.pause_before(attempt))
            clone = ["clone", "--bare", "--no-local", "--", address]
            result = process.run([git, *clone, mirror], env=env)
            if result.ok or not may_pass(result.output):
                break
        if result.ok:  # its settings hold the address, and so perhaps a password
            (mirror / "config").write_text(redact(read_text(mirror / "config")), "utf-8")
        wanted = pins[0].version if pins else commit
        if result.ok and wanted:  # a branch has perhaps moved on since
            result = process.run(
                [git, f"--git-dir={mirror}", "update-ref", f"refs/heads/{tag}", wanted],
                env=env,
            )
        if result.ok:
            find = ["rev-parse", "--verify", "--end-of-options", f"{tag}^{{commit}}"]
            result = process.run([git, f"--git-dir={mirror}", *find], env=env)
        if not result.ok:
            what = f"{tag} of {name} from {address}"
            cure = f"lead git to a copy: git config --global url.COPY.insteadOf {address}"
            raise diagnose(what, result.output, f"Or {cure}") or UnavailableError(
                f"Cannot get {what}:\n{result.tail(3)}", f"Check the address, or {cure}"
            )
        return [Input("source", group, name, result.tail(1), "")]

    entry = f"git-{name}-{fingerprint(address, tag, *filter(None, [commit]))}"
    return context.pinned("downloads", entry, ("source", group), fill) / "mirror.git"


def _environment(context: Context, git: Path, address: str) -> dict[str, str]:
    env, settings = network.git_environment(context), network.read_settings()
    if not address.startswith(("http://", "https://")):
        return env
    if process.run([git, "config", "--get-urlmatch", "http.sslCAInfo", address], env=env).ok:
        del env["GIT_SSL_CAINFO"]  # which would win over that
    if settings.trusts(address):
        env["GIT_SSL_NO_VERIFY"] = "1"
    if login := Logins(settings.netrc).find(address):  # git would read only ~/.netrc
        count = int(env.get("GIT_CONFIG_COUNT") or 0)
        env |= dict(zip(("LOGIN", "PASSWORD"), login, strict=True))
        env[f"GIT_CONFIG_KEY_{count}"] = f"credential.{without_login(address)}.helper"
        env[f"GIT_CONFIG_VALUE_{count}"] = _CREDENTIAL_HELPER
        env["GIT_CONFIG_COUNT"] = str(count + 1)
    return env


def _find_git(context: Context) -> Path:
    if found := shutil.which("git", path=process.SYSTEM_PATH):
        version = re.findall(r"\d+", process.run([found, "--version"]).output)
        if tuple(map(int, version)) >= _OLDEST_GIT:
            return Path(found)
    return conda.program(context, "git")
