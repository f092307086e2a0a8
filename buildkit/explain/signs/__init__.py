"""Every known error text, by the program that prints it."""

from buildkit.explain.signs import building, cuda, enclave, java, loader, python

SIGNS = (*loader.SIGNS, *python.SIGNS, *cuda.SIGNS, *building.SIGNS, *java.SIGNS, *enclave.SIGNS)
