import os

from cpython import CPython
from runtime_sources import EXPORTS


class FreeThreadedCPython(CPython):
    """The same Python without the GIL. Its files have a "t" after the version."""

    exports = ("cpython.py", *EXPORTS)

    @property
    def _short(self) -> str:
        return f"{super()._short}t"

    def build(self) -> None:
        os.environ["enable_gil"] = "no"  # noqa: SIM112  configure's own name for --disable-gil
        super().build()
