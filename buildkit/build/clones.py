"""Repositories that a project clones while it configures, served from the cache instead."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from buildkit.build.plan import Plan
from buildkit.build.project import Project
from buildkit.build.runner import Runner
from buildkit.core import conda, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import UnavailableError
from buildkit.core.files import read_text
from buildkit.core.inputs import Input

_GIT_VARIABLES = "GIT_|HOME$|XDG_|SSH_AUTH_SOCK$"
_OLDEST_GIT = (2, 31)  # it reads settings from the environment


def redirect_clones(runner: Runner, plan: Plan, project: Project) -> Runner:
    """Filling the project's folders ahead would not do, since its clone step erases them."""
    files = {name: project.cmake_folder / file for name, file in plan.recipe.cmake.clones.items()}
    texts = {name: read_text(file) for name, file in files.items() if file.is_file()}
    wanted = {name: text for name, text in texts.items() if _setting("GIT_REPOSITORY", text)}
    if not wanted:
        return runner
    git, settings = _find_git(runner.context), {"GIT_CONFIG_COUNT": str(len(wanted))}
    for number, (name, text) in enumerate(wanted.items()):
        address, tag = _setting("GIT_REPOSITORY", text), _setting("GIT_TAG", text) or "HEAD"
        mirror = _mirror(runner.context, git, name, address, tag)
        settings[f"GIT_CONFIG_KEY_{number}"] = f"url.{mirror}.insteadOf"
        settings[f"GIT_CONFIG_VALUE_{number}"] = address
    runner = runner if str(git.parent) in process.SYSTEM_PATH else runner.with_path(git.parent)
    return runner.with_env(settings)


def _setting(name: str, cmake: str) -> str:
    found = re.search(rf'(?m)^[^#\n]*\b{name}\s+"?([^\s")]+)', cmake)
    return found[1] if found else ""


def _mirror(context: Context, git: Path, name: str, address: str, tag: str) -> Path:
    group = f"clone: {name}"

    def fill(entry: Path, pins: Sequence[Input]) -> list[Input]:
        context.require_network(f"The repository of {name}")
        context.step(f"Cloning {name}")
        # With the caller's git settings, which may lead to a mirror of their own.
        own = {key: value for key, value in os.environ.items() if re.match(_GIT_VARIABLES, key)}
        env = process.clean_environment(**own, **process.network_environment())
        env["GIT_TERMINAL_PROMPT"] = "0"
        mirror = str(entry / "mirror.git")
        result = process.run([git, "clone", "--bare", "--no-local", "--", address, mirror], env=env)
        if result.ok and pins:  # a branch has perhaps moved on since
            result = process.run(
                [git, f"--git-dir={mirror}", "update-ref", f"refs/heads/{tag}", pins[0].version],
                env=env,
            )
        if result.ok:
            find = ["rev-parse", "--verify", "--end-of-options", f"{tag}^{{commit}}"]
            result = process.run([git, f"--git-dir={mirror}", *find], env=env)
        if not result.ok:
            raise UnavailableError(
                f"Cannot get {tag} of {name} from {address}:\n{result.tail(3)}",
                "Check the network, or lead git to a copy: git config --global url.COPY.insteadOf "
                f"{address}",
            )
        return [Input("source", group, name, result.tail(1), "")]

    entry = f"git-{name}-{fingerprint(address, tag)}"
    return context.pinned("downloads", entry, ("source", group), fill) / "mirror.git"


def _find_git(context: Context) -> Path:
    if found := shutil.which("git", path=process.SYSTEM_PATH):
        version = re.findall(r"\d+", process.run([found, "--version"]).output)
        if tuple(map(int, version)) >= _OLDEST_GIT:
            return Path(found)
    return conda.program(context, "git")
