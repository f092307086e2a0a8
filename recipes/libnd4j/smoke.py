"""Load libnd4j, and ask it how it was built."""

import ctypes

import libnd4j

library = libnd4j.load()
library.buildInfo.restype = ctypes.c_char_p  # the one function that is plain C in every revision
info = library.buildInfo().decode(errors="replace")
print(info)
if "GCC: " not in info and "Clang: " not in info:
    raise SystemExit("FAILED: buildInfo() names no compiler")

if hasattr(library, "isMinimalRequirementsMet"):
    library.isMinimalRequirementsMet.restype = ctypes.c_bool
    print("binary level:", library.binaryLevel())
    if not library.isMinimalRequirementsMet():
        raise SystemExit("FAILED: this CPU lacks instructions that the library uses")
