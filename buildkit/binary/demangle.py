"""C++ names as their authors wrote them."""

import ctypes
import re

_MANGLED = re.compile(r"\b_Z\w{1,1000}\b", re.ASCII)
# What has digits without being a name: substitutions, parameters, constructors, literals, thunks.
_TOKEN = re.compile(r"S[\dA-Z]*_|T\d*_|DF\d+|[CD]\d|L[a-z]n?\d+E|T[hv][n\d_]+|(\d{1,4})", re.ASCII)


def identifiers(symbol: str) -> list[str]:
    """The names that a mangled name spells out. They are the same on every processor."""
    found, place = [], 0
    while symbol.startswith("_Z") and (token := _TOKEN.search(symbol, place)):
        place = token.end() + int(token[1] or 0)
        if word := symbol[token.end() : place]:
            found.append(word)
    return found


def demangle(text: str, form: str = "{plain} ({mangled})") -> str:
    """Put `form` in place of each mangled name. On a machine with no libstdc++, they stay."""
    return _MANGLED.sub(lambda match: _rewrite(match[0], form), text)


def _rewrite(name: str, form: str) -> str:
    try:
        runtime = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return name
    runtime.__cxa_demangle.restype = ctypes.POINTER(ctypes.c_char)
    if not (result := runtime.__cxa_demangle(name.encode(), None, None, None)):
        return name
    plain = ctypes.string_at(result).decode()
    runtime.free(result)
    return form.format(plain=plain, mangled=name)
