"""Repositories that a project clones while it configures, served from the cache instead."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from buildkit.builder.runner import Runner
from buildkit.builder.source.git import Remote, find_git
from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import read_text
from buildkit.core.inputs import Input
from buildkit.core.redaction import redact
from buildkit.recipe.model import CMake


def redirect_clones(runner: Runner, cmake: CMake, folder: Path) -> Runner:
    """Filling the project's folders ahead would not do, since its clone step erases them."""
    files = {name: folder / file for name, file in cmake.clones.items()}
    texts = {name: read_text(file) for name, file in files.items() if file.is_file()}
    wanted = {name: text for name, text in texts.items() if _setting("GIT_REPOSITORY", text)}
    if not wanted:
        return runner
    git, settings = find_git(runner.context), {"GIT_CONFIG_COUNT": str(len(wanted))}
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
        remote, mirror = Remote(context, git, address), entry / "mirror.git"
        run, inside = partial(remote.run, f"{tag} of {name}"), f"--git-dir={mirror}"
        run("clone", "--bare", "--no-local", "--", remote.address, mirror)
        # Its settings hold the address, and so perhaps a token.
        (mirror / "config").write_text(redact(read_text(mirror / "config")), "utf-8")
        if wanted := pins[0].version if pins else commit:  # a branch has perhaps moved on since
            run(inside, "update-ref", f"refs/heads/{tag}", wanted)
        found = run(inside, "rev-parse", "--verify", "--end-of-options", f"{tag}^{{commit}}")
        return [Input("source", group, name, found.split()[-1], "")]

    entry = f"git-{name}-{fingerprint(address, tag, *filter(None, [commit]))}"
    return context.pinned("downloads", entry, ("source", group), fill) / "mirror.git"
