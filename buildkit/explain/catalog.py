"""The old home of the causes, until doctor imports them from `buildkit.audit.findings`."""

from buildkit.audit.findings import finding

__all__ = ["finding"]
