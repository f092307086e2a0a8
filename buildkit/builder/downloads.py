"""Detect what a project downloads by itself as it builds, and refuse that in a locked build."""

import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

from buildkit.builder.plan import Workspace
from buildkit.builder.runner import mask
from buildkit.builder.settings import Settings
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    InputError,
    UnavailableError,
)
from buildkit.core.files import text_if_readable
from buildkit.network.faults import diagnose
from buildkit.recipe.model import Recipe

_URL = r"(?:https?|ftp|git|ssh)://[^\s'\";]+"
# In the words of CMake, git, Meson and pip or urllib.
_FAILED = re.compile(
    rf"(?:downloading|unable to access|clone repository:|ould not get) '?({_URL})"
    r"|Each download failed|is the internet available|urlopen error|Max retries exceeded with url"
)
_COMPILER_ERROR = re.compile(r":\d+: (fatal )?error: |undefined reference to")
_BY_MESON = re.compile(rf"(?m)^Downloading \S+ (?:source|patch) from ({_URL})")
# In the files where FetchContent and ExternalProject keep what they have fetched.
_CMAKE_NOTE = re.compile(rf"(?m)^(?:url\(s\)|repository)=({_URL})")
_FIX = (
    "If the project can use an installed library in its place, name that with --native-library, "
    "and turn the download off with the project's own option (-D or -C). For CMake's FetchContent, "
    "-D FETCHCONTENT_SOURCE_DIR_<NAME>=FOLDER gives it a copy."
)


@contextmanager
def explain_failed_downloads(name: str, log: Path, *, offline: bool) -> Iterator[None]:
    """Name the download if one has failed the block. CMake's own error is long, and hides it."""
    try:
        yield
    except BuildFailedError as error:
        output = text_if_readable(log)
        if not (failures := list(_FAILED.finditer(output))):
            raise
        what = next((each[1] for each in failures if each[1]), "something")
        lines = [f"{name} downloads {what} as it configures, and that failed."]
        if _COMPILER_ERROR.search(output, failures[0].end()):  # so it went on without
            raise BuildFailedError(error.cause, f"Before that, {lines[0]}\n{error.cure}") from error
        fixes = [_FIX, f"The full log is {log}"]
        if offline:
            lines.append("'buildkit fetch' cannot get it ahead of time, so --offline cannot work.")
        elif fault := diagnose("it", output[failures[0].start() :]):
            lines.append(fault.cause)
            fixes.insert(0, fault.cure)
        raise UnavailableError("\n".join(lines), "\n".join(fixes)) from error


@contextmanager
def refuse_downloads(name: str, settings: Settings) -> Iterator[dict[str, str]]:
    """Yield variables that send a locked build's downloads to a proxy which refuses them all.

    The block then fails if anything asked, even where the project went on without it.
    """
    if not settings.forbids_downloads:
        yield {}
        return
    asked: set[str] = set()

    class Refusal(StreamRequestHandler):
        def handle(self) -> None:
            with suppress(ConnectionError):
                asked.update(self.rfile.readline().decode(errors="replace").split()[1:2])
                while self.rfile.readline().strip():  # the headers
                    pass
                self.wfile.write(b"HTTP/1.0 403 Not in the lock file\r\n\r\n")

    with ThreadingTCPServer(("127.0.0.1", 0), Refusal) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_address[1]}"
        variables = {f"{scheme}_proxy": address for scheme in ("http", "https", "ftp", "all")}
        variables["no_proxy"] = ""
        try:
            yield variables | {key.upper(): value for key, value in variables.items()}
        except BuildkitError:
            if not asked:
                raise
        finally:
            server.shutdown()
    if asked:
        raise _not_pinned(name, settings, asked)


def unpinned_downloads(recipe: Recipe, settings: Settings, workspace: Workspace) -> list[str]:
    """Describe what CMake or Meson has downloaded, or fail on that if the build is locked.

    This also sees a clone over ssh, which goes through no proxy.
    """
    if recipe.cmake.clones:  # the recipe pins them
        return []
    folders = (workspace.build, workspace.tree, workspace.folder / "tmp")
    notes = (each for folder in folders for each in folder.rglob("*-???info.txt"))
    urls = {url for each in notes for url in _CMAKE_NOTE.findall(text_if_readable(each))}
    if not (urls := urls | set(_BY_MESON.findall(text_if_readable(workspace.log)))):
        return []
    if settings.forbids_downloads:
        raise _not_pinned(recipe.name, settings, urls)
    return [
        f"{recipe.name} downloads {_listed(settings, urls)} as it configures. No lock file "
        f"pins that, the SBOM does not list it, and --offline cannot supply it.\n{_FIX}"
    ]


def _not_pinned(name: str, settings: Settings, places: Collection[str]) -> InputError:
    return InputError(
        f"{name} downloads from {_listed(settings, places)} as it builds, and the lock "
        "file does not pin that.",
        f"{_FIX}\nTo accept the download, pass --allow-unpinned-downloads.",
    )


def _listed(settings: Settings, places: Collection[str]) -> str:
    return mask(", ".join(sorted(places)), settings.secrets)
