"""Produce reference/rules.md from the table of rules. docs/generate.py writes it."""

from pathlib import Path

from buildkit.explain import CAUSES

PAGE = """\
<!-- Written by docs/generate.py. Change buildkit/audit/data/rules.toml, and run that script. -->

# Rules and causes

`audit`, `doctor` and `explain` share one set of names for their findings, so a name means the same
in all three. In Python, that set is `buildkit.explain.CAUSES`.

| Severity | Meaning | The command exits with 1 |
|---|---|---|
| error | The file will not load or run on the target | Always |
| warning | Something is risky or untidy | Only with `--strict` |
| note | For information | Never |

A finding can have another severity than the usual one, where the evidence is stronger or weaker.
`audit --ignore RULE` drops a rule's findings.

## The audit's rules

| Rule | Usual severity | What it finds | Details |
|---|---|---|---|
{rules}

## Further causes

These show only in a log or on a running machine, so only [doctor and explain](diagnosis.md) report
them.

| Cause | Usual severity | Meaning |
|---|---|---|
{further}
"""


def pages() -> dict[Path, str]:
    """Return the whole text of each generated page, by its path."""
    audited = [rule for rule in CAUSES.values() if rule.is_audited]
    further = [rule for rule in CAUSES.values() if not rule.is_audited]
    text = PAGE.format(
        rules="\n".join(_row(rule, rule.details) for rule in audited),
        further="\n".join(map(_row, further)),
    )
    return {Path(__file__).parent / "reference/rules.md": text}


def _row(rule, *more):
    cells = (f"`{rule.name}`", rule.severity, rule.cause, *more)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
