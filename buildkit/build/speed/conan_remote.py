"""Sharing built Conan packages through a remote, which may fail without failing the build."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from buildkit.build.runner import Runner
from buildkit.core import process

CONAN = (sys.executable, "-P", "-m", "conans.conan")
_NAME = "buildkit-shared"
_IMPATIENT = tuple(
    f"--core-conf=core{setting}"
    for setting in (
        *(".net.http:timeout=10", ".net.http:max_retries=0", ":non_interactive=True"),
        *(".download:retry=0", ".upload:retry=0"),
    )
)
_BUILD_FAILED = re.compile(r"Error in \w+\(\) method|' not resolved: Unable to find")


def install_and_share(
    runner: Runner, address: str, install: Sequence[str], graph: Path
) -> process.Completed | None:
    """Run `install` with the remote and upload what it lacks. None if the remote is at fault."""
    context = runner.context
    scheme, _, rest = address.partition("://")
    credentials, _, place = rest.rpartition("@")
    if credentials:
        user, _, password = map(unquote, credentials.partition(":"))
        suffix = _NAME.upper().replace("-", "_")
        login = {f"CONAN_LOGIN_USERNAME_{suffix}": user, f"CONAN_PASSWORD_{suffix}": password}
        runner = runner.with_env(login)
    try:
        runner.attempt([*CONAN, "remote", "add", "--force", _NAME, f"{scheme}://{place}"])
        result = runner.attempt([*install, f"--remote={_NAME}", *_IMPATIENT], graph.parent)
        if not result.ok and not _BUILD_FAILED.search(result.output):
            context.warn(f"The Conan remote {address} failed or was too slow; building without it.")
            return None
        if result.ok and not _upload(runner, graph):
            context.warn(f"The Conan remote {address} did not take the packages; see the log.")
        return result
    finally:
        runner.attempt([*CONAN, "remote", "remove", _NAME])


def _upload(runner: Runner, graph: Path) -> bool:
    listing = graph.with_name("uploads.json")
    wanted = [f"--graph={graph}", "--graph-binaries=build", "--graph-binaries=cache"]
    upload = ["upload", f"--list={listing}", f"--remote={_NAME}", "--confirm", *_IMPATIENT]
    return (
        runner.attempt([*CONAN, "list", *wanted, "--format=json", f"--out-file={listing}"]).ok
        and runner.attempt([*CONAN, *upload]).ok
    )
