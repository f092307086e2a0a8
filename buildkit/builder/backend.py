"""A project's PEP 517 backend, run through our runner and failing with our errors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import build

from buildkit.builder.runner import Runner
from buildkit.core.errors import BuildFailedError, BuildkitError, InputError


@contextmanager
def backend_of(
    project: Path, python: Path, runner: Runner, step: str
) -> Iterator[build.ProjectBuilder]:
    def run(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        runner.with_env(extra_environ or {}).run(step, cmd, project)

    try:
        yield build.ProjectBuilder(project, str(python), run)
    except build.BuildException as error:
        raise InputError(str(error), "Correct the project's pyproject.toml.") from error
    except build.BuildBackendException as error:
        if isinstance(error.exception, BuildkitError | OSError):
            raise error.exception from None
        raise BuildFailedError(
            f"{step} failed: {error}", f"The full log is {runner.log}"
        ) from error
