"""Recognise errors in a traceback or a log, and give the cause and the fix of each."""

from buildkit.audit.findings import all_rules
from buildkit.explain.match import explain_file, explain_text

CAUSES = all_rules()
"""Every name that a finding can have, with its usual severity, its cause and its fix."""

__all__ = ["CAUSES", "explain_file", "explain_text"]
