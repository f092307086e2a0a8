"""Recognise errors in a traceback or a log, and give the cause and the fix of each."""

from buildkit.audit.findings import CAUSES
from buildkit.explain.match import explain_file, explain_text

__all__ = ["CAUSES", "explain_file", "explain_text"]
