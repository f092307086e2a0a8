"""Print results on standard output, and progress on standard error.

Progress is a bar on a terminal, and plain lines anywhere else.
"""

import json
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from buildkit.cli.options import Format
from buildkit.core.errors import BuildkitError
from buildkit.core.redaction import redact

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

    from buildkit.core.context import Context, Event

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_text(text: str) -> None:
    """Print a result, without logins or control characters."""
    typer.echo(printable(redact(text)))


def print_json(**fields: object) -> None:
    """Print a result as a JSON object that states its schema, without logins."""
    from buildkit.records.formats import to_json

    typer.echo(redact(json.dumps(to_json({"schema": 1, **fields}), indent=2, default=str)))


def print_result(output_format: Format, text: str, /, **fields: object) -> None:
    """Print `text`, or with --format json, the `fields`."""
    if output_format is Format.JSON:
        print_json(**fields)
    else:
        print_text(text)


def print_error(error: BuildkitError) -> None:
    typer.echo(f"error: {printable(str(error))}", err=True)


def format_settings(table: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Yield the lines that show a profile or a recipe as dotted keys."""
    for key, value in table.items():
        name = prefix + (key if key.isidentifier() else json.dumps(key))
        if isinstance(value, Mapping):
            yield from format_settings(value, f"{name}.")
        elif value is not None:
            yield f"{name} = {json.dumps(value, ensure_ascii=False)}"


@contextmanager
def reporting_context(
    *, offline: bool = False, require_sandbox: bool = False, verbose: bool = False, bar: bool = True
) -> Iterator["Context"]:
    """Yield a context whose events are shown until the block ends. `bar` allows a progress bar."""
    from buildkit.core.context import Context

    context = Context(offline=offline, require_sandbox=require_sandbox, verbose=verbose)
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    if verbose or not (bar and is_terminal) or os.environ.get("CI"):
        yield replace(context, listener=_PlainLines())
        return
    with (listener := _Bar()).display:
        yield replace(context, listener=listener)


def _line(event: "Event") -> str:
    prefix = {"step": "==> ", "output": ""}.get(event.kind, f"{event.kind}: ")
    return prefix + printable(event.message)


def _amount(event: "Event") -> str:
    return f"{event.done}%" if event.is_percent else f"{event.done}/{event.total}"


class _PlainLines:
    """A listener that prints each event as a line, and progress only now and then."""

    def __init__(self) -> None:
        self._last_line = time.monotonic()

    def __call__(self, event: "Event") -> None:
        now = time.monotonic()
        if event.kind != "progress":
            typer.echo(_line(event), err=True)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            typer.echo(f"    [{_amount(event)}] {printable(event.message)}", err=True)
        else:
            return
        self._last_line = now


class _Bar:
    """A listener that draws a progress bar for the current step."""

    def __init__(self) -> None:
        from rich import console, progress

        self.display: Progress = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[amount]}"),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            # Compile steps differ a hundredfold in cost, so a short window would swing wildly.
            speed_estimate_period=600,
        )
        self._task: TaskID | None = None

    def __call__(self, event: "Event") -> None:
        if event.kind == "progress":
            if self._task is not None:
                self.display.update(
                    self._task, completed=event.done, total=event.total, amount=_amount(event)
                )
            return
        self.display.console.print(_line(event), markup=False, highlight=False, soft_wrap=True)
        if event.kind == "step":
            if self._task is not None:
                self.display.remove_task(self._task)
            self._task = self.display.add_task(printable(event.message), total=None, amount="")
