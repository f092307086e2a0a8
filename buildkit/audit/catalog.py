"""The old home of the rules, until doctor imports them from `findings`."""

from buildkit.audit.findings import SEVERITIES, Severity

__all__ = ["SEVERITIES", "Severity"]
