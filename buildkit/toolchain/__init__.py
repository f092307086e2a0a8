"""Compilers, sysroots and Pythons, and the files that point build tools at them."""
