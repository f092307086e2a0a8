"""Every known error text, by the program that prints it."""

from buildkit.explain.patterns import building, cuda, enclave, java, loader, python, symbols

_SOURCES = (loader, symbols, python, cuda, building, java, enclave)
PATTERNS = tuple(pattern for source in _SOURCES for pattern in source.PATTERNS)
