"""The report as SARIF 2.1.0."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from buildkit.audit.catalog import RULES, Rule
from buildkit.audit.formats.text import as_text
from buildkit.audit.report import Finding, Report

# In a message, brackets make a link and braces a placeholder.
_LITERAL = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


def format_sarif(report: Report) -> dict[str, Any]:
    driver = {
        "name": "buildkit",
        "version": version("buildkit-ml"),
        "rules": [_rule(rule) for rule in RULES.values()],
    }
    results = [_result(each.path, found) for each in report.artifacts for found in each.findings]
    return {"version": "2.1.0", "runs": [{"tool": {"driver": driver}, "results": results}]}


def _rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.cause},
        "help": {"text": rule.cure},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(artifact: Path, finding: Finding) -> dict[str, Any]:
    uri = artifact.as_uri() if artifact.is_absolute() else quote(os.fsencode(artifact))
    text = as_text(f"{finding.file} {finding.message}. Fix: {finding.fix}")
    location = {
        "physicalLocation": {"artifactLocation": {"uri": uri}},
        "logicalLocations": [{"fullyQualifiedName": as_text(finding.file), "kind": "module"}],
    }
    return {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": {"text": text.translate(_LITERAL)},
        "locations": [location],
    }
