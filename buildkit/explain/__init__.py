"""The cause and the cure of errors in a traceback or a log."""

from buildkit.audit.findings import CAUSES
from buildkit.explain.match import explain_file, explain_text

__all__ = ["CAUSES", "explain_file", "explain_text"]
