"""Detecting what a project downloads by itself, and refusing that in a locked build."""

import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import mask
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError, BuildkitError, InputError, UnavailableError
from buildkit.core.files import text_if_readable
from buildkit.core.network_faults import diagnose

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
_CURE = (
    "If the project can use an installed library in its place, name that with --native-library, "
    "and turn the download off with the project's own option (-D or -C). For CMake's FetchContent, "
    "-D FETCHCONTENT_SOURCE_DIR_<NAME>=FOLDER gives it a copy."
)


@contextmanager
def blaming_downloads(context: Context, name: str, log: Path) -> Iterator[None]:
    """A failed download shows as a long error of CMake's, far from its cause."""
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
        cures = [_CURE, f"The full log is {log}"]
        if context.offline:
            lines.append("'buildkit fetch' cannot get it ahead of time, so --offline cannot work.")
        elif fault := diagnose("it", output[failures[0].start() :]):
            lines.append(fault.cause)
            cures.insert(0, fault.cure)
        raise UnavailableError("\n".join(lines), "\n".join(cures)) from error


@contextmanager
def refusing_downloads(plan: Plan) -> Iterator[dict[str, str]]:
    """Yield variables that send a locked build's downloads to a proxy which refuses them all.

    The block then fails if anything asked, even where the project went on without it.
    """
    if not plan.settings.forbids_downloads:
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
            yield variables | {name.upper(): value for name, value in variables.items()}
        except BuildkitError:
            if not asked:
                raise
        finally:
            server.shutdown()
    if asked:
        raise _not_pinned(plan, asked)


def unpinned_downloads(plan: Plan, workspace: Workspace) -> list[str]:
    """Describe what CMake or Meson has downloaded, or fail on that if the build is locked.

    This also sees a clone over ssh, which goes through no proxy.
    """
    if plan.recipe.cmake.clones:  # the recipe has seen to them
        return []
    folders = (workspace.build, workspace.tree, workspace.folder / "tmp")
    notes = (each for folder in folders for each in folder.rglob("*-???info.txt"))
    urls = {url for each in notes for url in _CMAKE_NOTE.findall(text_if_readable(each))}
    if not (urls := urls | set(_BY_MESON.findall(text_if_readable(workspace.log)))):
        return []
    if plan.settings.forbids_downloads:
        raise _not_pinned(plan, urls)
    return [
        f"{plan.recipe.name} downloads {_listed(plan, urls)} as it configures. No lock file "
        f"pins that, the SBOM does not list it, and --offline cannot supply it.\n{_CURE}"
    ]


def _not_pinned(plan: Plan, places: Collection[str]) -> InputError:
    return InputError(
        f"{plan.recipe.name} downloads from {_listed(plan, places)} as it builds, and the lock "
        "file does not pin that.",
        f"{_CURE}\nTo accept the download, pass --allow-unpinned-downloads.",
    )


def _listed(plan: Plan, places: Collection[str]) -> str:
    return mask(", ".join(sorted(places)), plan.settings.secrets)
