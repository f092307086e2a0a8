"""Call the hooks in a recipe's Python file, and define what they are given and return."""

import runpy
import shlex
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from buildkit.builder.plan import Plan
from buildkit.core.errors import BuildkitError, InputError
from buildkit.core.files import data_folder, read_text, write_script
from buildkit.toolchain.toolchain import Toolchain

_LOADING = threading.Lock()  # runpy borrows sys.modules and sys.argv


@dataclass(frozen=True)
class Build:
    """What a hook is given."""

    plan: Plan
    toolchain: Toolchain
    source: Path
    """The CMake project, in the build's own copy of the tree."""
    folder: Path
    """CMake's build folder."""

    def write_jni_compiler(self, script: Path) -> Path:
        """Write a script that runs the target's C++ compiler, and return its path.

        JavaCPP ignores CMake's toolchain, and the machine's g++ would bring its glibc back.
        """
        toolchain = self.toolchain
        command = [str(toolchain.compilers.cxx), *toolchain.cuda_host_flags, *toolchain.link_flags]
        if toolchain.cuda:
            command.append(f"-I{toolchain.cuda.target / 'include'}")
        start = read_text(data_folder("toolchains") / "jni-compiler.sh")
        write_script(script, f'{start}exec {shlex.join(command)} "$@"\n')
        return script


@dataclass(frozen=True)
class NextStep:
    """The command that carries on from a built library, at the top of its source tree."""

    command: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    products: tuple[str, ...] = ()
    """Patterns of the files that it makes."""
    provided: tuple[str, ...] = ()
    """Patterns of the libraries that those get from elsewhere."""
    preparation: tuple[str, ...] = ()
    """A command to run first."""


def call_hook(plan: Plan, name: str, *arguments: object) -> Any:
    """Call the recipe's hook of that name, and return its result. None if it has no such hook."""
    if not (file := plan.recipe.hooks):
        return None
    try:
        with _LOADING:
            hook = runpy.run_path(str(file)).get(name)
        return hook(*arguments) if hook else None
    except (BuildkitError, OSError):
        raise
    except Exception as error:
        raise InputError(f"The hook {name} in {file} failed: {error!r}", "Correct it.") from error
