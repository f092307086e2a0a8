"""What library code reports while it works, in place of printing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Event:
    """A new step, progress within it (`done` of `total`), a remark, or a line of the log."""

    kind: Literal["step", "progress", "note", "warning", "output"]
    message: str
    done: int = 0
    total: int = 0


Listener = Callable[[Event], None]


def without_repeats(listener: Listener | None) -> Listener:
    """Passes each note and warning on only once."""
    seen: set[Event] = set()

    def listen(event: Event) -> None:
        if listener and event not in seen:
            listener(event)
        if event.kind in ("note", "warning"):
            seen.add(event)

    return listen
