"""Whether wheels, jars, folders and ELF files will load on a target, and why not."""

from buildkit.audit.auditing import audit_paths
from buildkit.audit.catalog import RULES, Rule
from buildkit.audit.report import ArtifactReport, Finding, Report

__all__ = ["RULES", "ArtifactReport", "Finding", "Report", "Rule", "audit_paths"]
