"""Check whether wheels, jars, folders and ELF files will load on a target, running nothing."""

from buildkit.audit.findings import RULES, Finding, Rule
from buildkit.audit.report import ArtifactReport, Report
from buildkit.audit.run import audit_paths

__all__ = ["RULES", "ArtifactReport", "Finding", "Report", "Rule", "audit_paths"]
