"""Sharing built Conan packages through a remote, which may fail without failing the build."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from buildkit.builder.runner import Runner
from buildkit.core import process
from buildkit.core.programs import CONAN

_NAME = "buildkit-shared"
_IMPATIENT = tuple(
    f"--core-conf=core{setting}"
    for setting in (
        *(".net.http:timeout=10", ".net.http:max_retries=0", ":non_interactive=True"),
        *(".download:retry=0", ".upload:retry=0"),
    )
)
_BUILD_FAILED = re.compile(r"Error in \w+\(\) method|' not resolved: Unable to find")


@dataclass(frozen=True)
class SharedRemote:
    runner: Runner
    address: str

    def install(self, command: Sequence[str], folder: Path) -> process.Completed | None:
        """Run `conan install` with this remote. None, after a warning, if it is at fault."""
        with self._added():
            result = self.runner.attempt([*command, f"--remote={_NAME}", *_IMPATIENT], folder)
        if result.ok or _BUILD_FAILED.search(result.output):
            return result
        self.runner.context.warn(
            f"The Conan remote {self.address} failed or was too slow; building without it."
        )
        return None

    def upload(self, graph: Path) -> None:
        """Give it those of the graph's packages that it lacks."""
        listing = graph.with_name("uploads.json")
        wanted = [f"--graph={graph}", "--graph-binaries=build", "--graph-binaries=cache"]
        wanted += ["--format=json", f"--out-file={listing}"]
        upload = ["upload", f"--list={listing}", f"--remote={_NAME}", "--confirm", *_IMPATIENT]
        with self._added():
            if not all(self.runner.attempt([*CONAN, *a]).ok for a in (["list", *wanted], upload)):
                self.runner.context.warn(
                    f"The Conan remote {self.address} did not take the packages; see the log."
                )

    @contextmanager
    def _added(self) -> Iterator[None]:
        self.runner.attempt([*CONAN, "remote", "add", "--force", _NAME, self.address])
        try:
            yield
        finally:
            self.runner.attempt([*CONAN, "remote", "remove", _NAME])


def shared_remote(runner: Runner, address: str) -> SharedRemote:
    """The password goes into the environment, and so into none of Conan's files."""
    scheme, _, rest = address.partition("://")
    credentials, _, place = rest.rpartition("@")
    if credentials:
        user, _, password = map(unquote, credentials.partition(":"))
        suffix = _NAME.upper().replace("-", "_")
        login = {f"CONAN_LOGIN_USERNAME_{suffix}": user, f"CONAN_PASSWORD_{suffix}": password}
        runner = runner.with_env(login)
    return SharedRemote(runner, f"{scheme}://{place}")
