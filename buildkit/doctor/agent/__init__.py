"""Gather facts inside the examined Python. This code judges nothing and writes nothing.

It is sent there as text, so it may use only the standard library of Python 3.7 and its siblings.
"""
