"""Gather a whole application's wheels for a target. `pipeline.py` has the steps in order."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("wheels_for", "make_wheelhouse"):
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.pipeline"), name)
