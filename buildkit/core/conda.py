"""Programs and libraries from conda-forge, with no conda and no root."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import UnavailableError

OLDEST_GLIBC = "2.17"


def environment(
    context: Context,
    name: str,
    specs: Sequence[str],
    *,
    glibc: str = OLDEST_GLIBC,
    adjust: Callable[[Path], None] | None = None,
) -> Path:
    """The prefix that holds `specs`, installed on first use.

    Everything in it runs on `glibc`. `adjust` edits a new prefix before it is trusted; its files
    are hard links into the package cache, so it must replace them and never write into them.
    """

    def install(prefix: Path) -> None:
        context.require_network(name)
        context.step(f"Fetching {name} from conda-forge")
        _install(context, name, prefix, specs, glibc)
        if adjust:
            adjust(prefix)

    return context.cached("toolchains", f"{name}-{fingerprint(sorted(specs), glibc)}", install)


def program(context: Context, name: str, package: str | None = None) -> Path:
    """One program, such as `bwrap` from the package `bubblewrap`."""
    package = package or name
    return environment(context, package, [package]) / "bin" / name


def _install(context: Context, name: str, prefix: Path, specs: Sequence[str], glibc: str) -> None:
    request = {
        "prefix": str(prefix),
        "cache": str(context.folder("downloads", "conda")),
        "specs": list(specs),
        "glibc": glibc,
    }

    def follow(line: str) -> None:
        match line.split():
            case ["progress", done, total]:
                context.progress(int(done), int(total))

    with context.scratch() as scratch:
        env = process.clean_environment(HOME=str(scratch), TMPDIR=str(scratch))
        worker = Path(__file__).with_name("conda_worker.py")
        result = process.run(
            [sys.executable, "-P", worker, json.dumps(request)],
            env=env | process.network_environment() | process.import_environment(),
            on_line=follow,
        )
    # py-rattler can crash while Python exits, so its last word counts and its exit code does not.
    lines = [line for line in result.output.splitlines() if not line.startswith("progress ")]
    if "installed" not in lines:
        reason = "\n".join(lines[-12:])
        raise UnavailableError(
            f"Cannot get {name} ({', '.join(specs)}) from conda-forge:\n{reason}",
            f"Check the network, the versions asked for and the free space in {context.home}.",
        )
