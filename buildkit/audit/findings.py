"""Findings, and the data files behind them, which the audit, doctor and explain share.

data/rules.toml gives each rule its usual severity and fix. The text files in data/ are tables of
symbols, which tools/symbol_tables.py writes.
"""

import tomllib
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal, get_args

from buildkit.core.versions import Numbers, version_key

TOML_FORMAT = 1

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""The most severe comes first."""

_NAMES_SHOWN = 6


@dataclass(frozen=True)
class Finding:
    """One problem in one file, with its fix.

    The keyword fields repeat parts of the message and the fix for code that must act on them.
    They are empty where they do not apply, and are left out of the JSON.
    """

    rule: str
    severity: Severity
    file: str
    message: str
    fix: str
    _: KW_ONLY
    library: str = ""
    """The name of the needed library that is missing, out of reach or too old."""
    provider: str = ""
    """The path of the copy of `library` that the loader picks."""
    dependency: str = ""
    """The PyPI project or Maven artifact that would supply `library`."""
    built_for: str = ""
    """The NumPy that a module was compiled for, such as "NumPy 1", if an error's text shows it."""
    fallback: str = ""
    """What is left to do, where `fix` advises a backport first."""

    def __str__(self) -> str:
        return f"{self.file}: {self.message} [{self.rule}]\n  fix: {self.fix}"

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("rule", "severity", "file", "message", "fix")}


@dataclass(frozen=True)
class Rule:
    """An entry of data/rules.toml, which describes the fields."""

    name: str
    severity: Severity
    cause: str
    fix: str
    is_audited: bool
    """False for a cause that only doctor and explain report."""
    details: str = ""
    loads: bool = False

    @property
    def cure(self) -> str:
        """The fix, under the name that buildkit's errors have for theirs."""
        return self.fix


@cache
def all_rules() -> dict[str, Rule]:
    """Return every name that a finding can have, including those of doctor and explain.

    The file is read on first use, so an audit with no findings does without it.
    """
    return {
        name: Rule(name, is_audited=table == "audit", **entry)
        for table, entries in read_toml("buildkit.audit", "data/rules.toml").items()
        for name, entry in entries.items()
    }


def audit_rules() -> dict[str, Rule]:
    """Return the rules that the audit itself applies, by name."""
    return {name: rule for name, rule in all_rules().items() if rule.is_audited}


def finding(
    rule: str,
    file: str,
    message: str,
    fix: str | None = None,
    severity: Severity | None = None,
    **fields: str,
) -> Finding:
    """Return a finding, with the rule's usual fix and severity unless others are given."""
    usual = all_rules()[rule]
    return Finding(rule, severity or usual.severity, file, message, fix or usual.fix, **fields)


def listing(names: Iterable[str], most: int = _NAMES_SHOWN) -> str:
    """Return the names sorted and joined for a message, such as "a, b and 3 more"."""
    ordered = sorted(set(names))
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest


@cache
def read_toml(package: str, file: str) -> dict[str, Any]:
    """Return the contents of a TOML file in one of buildkit's packages. Do not change them."""
    document = tomllib.loads(files(package).joinpath(file).read_text("utf-8"))
    if document.pop("format", None) != TOML_FORMAT:
        raise ValueError(f"{file} in {package} is not in format {TOML_FORMAT}")
    return document


def library_table(name: str) -> Any:
    """Return one of the tables in data/libraries.toml, which describes them."""
    return read_toml("buildkit.audit", "data/libraries.toml")[name]


def rows(file: str) -> list[list[str]]:
    """Return the words on each line of a table of symbols, without its comments."""
    text = files("buildkit.audit").joinpath("data", file).read_text("ascii")
    return [line.split() for line in text.splitlines() if line[:1] != "#"]


@cache
def versions_in(file: str) -> dict[str, Numbers]:
    """Return the version of each name, from a table whose rows start with a version."""
    return {name: version_key(version) for version, *names in rows(file) for name in names}
