"""Changing an ELF file's dynamic linking, through patchelf."""

import mmap
import re
from dataclasses import dataclass, field
from pathlib import Path

from buildkit.binary.facts import ElfFacts
from buildkit.core import process
from buildkit.core.errors import CheckFailedError
from buildkit.core.process import find_patchelf

# What GCC writes onto the stack to call a nested function: the one real need to execute it.
_TRAMPOLINES = {
    "x86_64": re.compile(rb"\x49\xba.{0,96}?\x49\xff\xe3\x90", re.DOTALL),
    "aarch64": re.compile(rb"\x20\x02\x1f\xd6(\x9f\x3f\x03\xd5|\x00{4})"),
}


@dataclass
class Edit:
    """What is to change in one file. Whatever is unset stays."""

    soname: str | None = None
    interpreter: str | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    search_path: list[str] | None = None
    inheritable: bool = True
    """Write DT_RPATH, which dependencies inherit and LD_LIBRARY_PATH cannot override."""
    clear_stack: bool = False

    def describe(self) -> list[str]:
        """Return a phrase for each change that the user should know of."""
        changes = [f"needs {new} in place of {old}" for old, new in self.renamed.items()]
        changes += [f"no longer needs {name}" for name in sorted(self.removed)]
        if self.search_path is not None:
            changes.append(f"rpath is {':'.join(self.search_path) or 'removed'}")
        if self.interpreter:
            changes.append(f"interpreter is {self.interpreter}")
        if self.clear_stack:
            changes.append("stack is no longer executable")
        return changes


def apply(edit: Edit, file: Path, label: str) -> None:
    """Make the edit to `file`, which errors call `label`."""
    # One kind of change to a call: patchelf drops or garbles some combinations.
    steps: list[list[str]] = []
    if edit.removed:
        steps.append([part for name in sorted(edit.removed) for part in ("--remove-needed", name)])
    if edit.renamed:
        steps.append(
            [part for pair in edit.renamed.items() for part in ("--replace-needed", *pair)]
        )
    if edit.soname:
        steps.append(["--set-soname", edit.soname])
    if edit.interpreter:
        steps.append(["--set-interpreter", edit.interpreter])
    if edit.search_path is not None:
        steps.append(["--remove-rpath"])
    if edit.search_path:
        kind = ["--force-rpath"] if edit.inheritable else []
        steps.append([*kind, "--set-rpath", ":".join(edit.search_path)])
    if edit.clear_stack:
        steps.append(["--clear-execstack"])
    for step in steps:
        # patchelf reads an argument that starts with @ from the file of that name.
        if any(argument.startswith("@") for argument in step):
            raise CheckFailedError(f"{label} names a library that starts with '@'.", "Relink it.")
        result = process.run([find_patchelf(), *step, file])
        if not result.ok:
            raise CheckFailedError(
                f"patchelf cannot edit {label}: {result.tail(3)}",
                "Rebuild it with the right rpath and libraries, and keep its section headers.",
            )


def may_execute_its_stack(file: Path, elf: ElfFacts) -> bool:
    """Whether the file may need an executable stack: it has a trampoline, or we cannot tell."""
    if not (trampoline := _TRAMPOLINES.get(elf.machine)):
        return True
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as content:
        return trampoline.search(content) is not None
