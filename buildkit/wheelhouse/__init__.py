"""A whole application's wheels for a target, shown to work together."""

from buildkit.wheelhouse.pipeline import make_wheelhouse, wheels_for
from buildkit.wheelhouse.record import Package, Wheelhouse

__all__ = ["Package", "Wheelhouse", "make_wheelhouse", "wheels_for"]
