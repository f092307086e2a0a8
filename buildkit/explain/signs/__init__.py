"""Every known error text, by the program that prints it."""

from buildkit.explain.signs import building, cuda, enclave, java, loader, python, symbols

_SOURCES = (loader, symbols, python, cuda, building, java, enclave)
SIGNS = tuple(sign for source in _SOURCES for sign in source.SIGNS)
