"""Noticing that a project downloads as it configures, where no lock or cache can see it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from buildkit.builder.plan import Plan, Workspace
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError, UnavailableError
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


def unpinned_downloads(plan: Plan, workspace: Workspace) -> list[str]:
    """What to tell the user after a build that has succeeded."""
    if plan.recipe.cmake.clones:  # the recipe has seen to them
        return []
    folders = (workspace.build, workspace.tree, workspace.folder / "tmp")
    notes = (each for folder in folders for each in folder.rglob("*-???info.txt"))
    urls = {url for each in notes for url in _CMAKE_NOTE.findall(text_if_readable(each))}
    if not (urls := urls | set(_BY_MESON.findall(text_if_readable(workspace.log)))):
        return []
    return [
        f"{plan.recipe.name} downloads {', '.join(sorted(urls))} as it configures. No lock file "
        f"pins that, the SBOM does not list it, and --offline cannot supply it.\n{_CURE}"
    ]
