"""What library code reports while it works, in place of printing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Event:
    """A new step, progress within it (`done` of `total`), or something the user should know."""

    kind: Literal["step", "progress", "note", "warning"]
    message: str
    done: int = 0
    total: int = 0


Listener = Callable[[Event], None]
