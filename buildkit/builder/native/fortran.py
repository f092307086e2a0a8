"""Telling whether a project has Fortran to compile."""

import re

from buildkit.builder.source.project import Project
from buildkit.core.context import Context
from buildkit.core.files import read_text
from buildkit.toolchain.fortran import can_have_fortran, is_locked_out
from buildkit.toolchain.toolchain import Toolchain

_SOURCES = (".f", ".for", ".ftn", ".f77", ".f90", ".f95", ".f03", ".f08")
_BUILD_FILES = ("CMakeLists.txt", "meson.build", "setup.py", "Makefile")
# At the start of a line, so that no `if` is around it.
_REQUIRED = re.compile(
    r"""(?imx) ^(project|enable_language|add_languages) \s* \(
        (?![^)]*(OPTIONAL|required\s*:\s*false)) ([^)]*[\s,\[])? '?fortran['\s)]"""
)
_MENTIONED = re.compile(r"(?i)fortran|f2py|\bFC\b")


def with_fortran(context: Context, toolchain: Toolchain, project: Project) -> Toolchain:
    """One that has gfortran if the project needs it, or could use it and the target has one."""
    profile = toolchain.profile
    if not (requires_fortran(project) or profile.compiler.fortran):
        is_at_hand = can_have_fortran(profile) and not is_locked_out(context, profile)
        if not (is_at_hand and may_use_fortran(project)):
            return toolchain
    return toolchain.with_fortran(context)


def requires_fortran(project: Project) -> bool:
    return any(map(_REQUIRED.search, _build_files(project, "")))


def may_use_fortran(project: Project) -> bool:
    """Whether it has such sources, and its build speaks of them. Vendored code lies deeper."""
    texts = (text for depth in ("", "*/") for text in _build_files(project, depth))
    files = project.cmake_folder.rglob("*.[fF]*")
    return any(map(_MENTIONED.search, texts)) and any(it.suffix.lower() in _SOURCES for it in files)


def _build_files(project: Project, depth: str) -> list[str]:
    files = (each for name in _BUILD_FILES for each in project.cmake_folder.glob(depth + name))
    return [re.sub("#.*", "", read_text(each)) for each in files if each.is_file()]
