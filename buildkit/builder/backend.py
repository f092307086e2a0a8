"""A project's PEP 517 backend, run through our runner and failing with our errors."""

import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import build

from buildkit.builder.runner import Runner, mask
from buildkit.builder.settings import ConfigSettings
from buildkit.core.errors import BuildFailedError, BuildkitError, InputError
from buildkit.core.redaction import redact

_CATCHING = threading.Lock()  # Python catches the warnings of all threads in one place


def with_settings(ours: ConfigSettings, users: ConfigSettings) -> ConfigSettings:
    """The user's values come after ours where we have a list, and otherwise take their place."""
    merged = {**ours, **users}
    for key, values in users.items():
        if not isinstance(own := ours.get(key, ""), str):
            merged[key] = [*own, *([values] if isinstance(values, str) else values)]
    return {key: each if isinstance(each, str) else list(each) for key, each in merged.items()}


@contextmanager
def backend_of(
    project: Path, python: Path, runner: Runner, step: str
) -> Iterator[build.ProjectBuilder]:
    def run(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        after_hook.close()
        runner.with_env(extra_environ or {}).run(step, cmd, project)
        after_hook.enter_context(_warnings_into_log(runner))

    try:
        with ExitStack() as after_hook:
            yield build.ProjectBuilder(project, str(python), run)
    except build.BuildException as error:
        raise InputError(str(error), "Correct the project's pyproject.toml.") from error
    except build.BuildBackendException as error:
        if isinstance(error.exception, BuildkitError | OSError):
            raise error.exception from None
        raise BuildFailedError(
            f"{step} failed: {error}", f"The full log is {runner.log}"
        ) from error


@contextmanager
def _warnings_into_log(runner: Runner) -> Iterator[None]:
    """A backend's warnings are raised again in our process, which would print them."""
    with _CATCHING, warnings.catch_warnings(record=True, action="always") as caught:
        yield
    text = "".join(f"Warning: {each.message}\n" for each in caught)
    with runner.log.open("a", encoding="utf-8") as file:
        file.write(redact(mask(text, runner.secrets)))
