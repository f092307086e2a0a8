"""Building and running an enclave from a bundle, with Occlum's own tools."""

import os
import shutil
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError, UnavailableError
from buildkit.enclave.bundling import Bundle
from buildkit.enclave.record import BOM_FILE, CONFIGURATION_FILE

_TOOLS = ("occlum", "copy_bom")


def occlum_is_installed() -> bool:
    return all(map(shutil.which, _TOOLS))


def require_occlum() -> None:
    if not occlum_is_installed():
        raise UnavailableError(
            "Building the enclave needs occlum and copy_bom on PATH.",
            "Install Occlum, or take the bundle to a machine that has it.",
        )


def run_instance(bundle: Bundle, *, context: Context | None = None) -> int:
    """Make the instance inside the bundle's folder, run it, and return its exit code."""
    require_occlum()
    context, instance = context or Context(), bundle.folder / "instance"
    env = dict(os.environ)  # such as SGX_MODE

    def run(cwd: Path, *command: str) -> None:
        context.step(f"Running {' '.join(command)}")
        if not (result := process.run(command, env=env, cwd=cwd)).ok:
            raise BuildFailedError(
                f"{' '.join(command)} failed:\n{result.tail()}", f"The instance is {instance}"
            )

    run(bundle.folder, "occlum", "new", instance.name)
    shutil.rmtree(instance / "image")  # it starts with the host's libraries
    shutil.copyfile(bundle.folder / CONFIGURATION_FILE, instance / CONFIGURATION_FILE)
    run(instance, "copy_bom", "-f", f"../{BOM_FILE}", "--root", str(instance / "image"))
    run(instance, "occlum", "build")
    return process.run_attached(["occlum", "run", *bundle.command], env=env, cwd=instance)
