"""Check whether wheels, jars, folders and ELF files will load on a target, running nothing."""

from buildkit.audit.findings import Finding
from buildkit.audit.report import ArtifactReport, Report
from buildkit.audit.run import audit_paths

__all__ = ["ArtifactReport", "Finding", "Report", "audit_paths"]
