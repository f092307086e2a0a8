"""Tell which NumPy a binary was built for, from the strings that its bindings compile in.

nanobind reaches arrays through DLPack and the buffer protocol, so it depends on no NumPy's ABI.
"""

import re
from dataclasses import dataclass
from typing import Literal

Binding = Literal["C API", "Cython", "pybind11", "rust-numpy"]

_NUMPY_2_PACKAGE = b"numpy._core"
_C_API_1, _C_API_2 = b"numpy.core._multiarray_umath\0", b"numpy._core._multiarray_umath\0"
_C_API = b"but this version of numpy is"
_CYTHON_1, _CYTHON_2 = b"numpy.core.umath failed", b"numpy._core.umath failed"
_PYBIND11 = b"pybind11 numpy support"
_RUST_NUMPY = b"src/npyffi/"
_MULTIARRAY_1 = b"numpy.core.multiarray"
_MARKERS = (
    *(_NUMPY_2_PACKAGE, _C_API, _C_API_1, _C_API_2),
    *(_CYTHON_1, _CYTHON_2, _PYBIND11, _RUST_NUMPY, _MULTIARRAY_1),
)
_OLDEST = re.compile(rb"\(NumPy (\d\.\d{1,3})\) but the running NumPy")
_OVERLAP = 4096  # keeps the strings of one function together across chunks


@dataclass(frozen=True)
class NumpyAbi:
    """How one binary uses NumPy's C interface."""

    binding: Binding
    major: Literal[1, 2]
    """The NumPy that it was built for. A build for NumPy 2 also runs on NumPy 1."""
    oldest: str | None = None
    """The oldest NumPy that it accepts, which only recent headers record as text."""


class NumpyFinder:
    """Collects the evidence from consecutive chunks of a binary."""

    def __init__(self) -> None:
        self._found: set[bytes] = set()
        self._oldest: str | None = None
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        for text in (self._tail + chunk[:_OVERLAP], chunk):
            if (last := text.rfind(b"numpy")) < 0:  # nearly twice as fast as find
                continue
            near = text[max(text.find(b"numpy") - _OVERLAP, 0) : last + _OVERLAP]
            self._found.update(marker for marker in _MARKERS if marker in near)
            if match := _OLDEST.search(near):
                self._oldest = match[1].decode()
        self._tail = chunk[-_OVERLAP:]

    def abi(self) -> NumpyAbi | None:
        """Return what the evidence shows, or None for a binary that does not use the ABI."""
        found = self._found
        major: Literal[1, 2] = 2 if _NUMPY_2_PACKAGE in found else 1
        if _C_API in found and found & {_C_API_1, _C_API_2, _MULTIARRAY_1}:
            return NumpyAbi("C API", 2 if _C_API_2 in found else 1, self._oldest)
        if found & {_CYTHON_1, _CYTHON_2}:  # it checks the size of numpy.dtype on import
            return NumpyAbi("Cython", major)
        if _PYBIND11 in found:
            return NumpyAbi("pybind11", 1 if major == 1 and _MULTIARRAY_1 in found else 2)
        if _RUST_NUMPY in found and found & {_MULTIARRAY_1, _NUMPY_2_PACKAGE}:
            return NumpyAbi("rust-numpy", major)
        return None
