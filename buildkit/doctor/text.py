"""The examination for people: the verdict, the findings, then what is installed where."""

from collections import Counter
from collections.abc import Iterator

from buildkit.audit.formats.text import as_text
from buildkit.audit.report import listing
from buildkit.doctor.report import Environment, Examination
from buildkit.explain.text import finding_lines

_NODES_SHOWN = 8


def format_examination(examination: Examination, *, strict: bool = False) -> str:
    counts = Counter(each.severity for each in examination.findings)
    verdict = "PASS" if examination.passes(strict=strict) else "FAIL"
    tally = (f"{counts[s]} {s}{'' if counts[s] == 1 else 's'}" for s in ("error", "warning"))
    blocks = [[f"{verdict}: {', '.join(tally)}"]]
    for finding in examination.findings:
        where = [f"  on: {listing(finding.nodes, _NODES_SHOWN)}"] if finding.nodes else []
        heading, *rest = finding_lines(finding)
        blocks.append([heading, *where, *rest])
    blocks += (list(_inventory(environment)) for environment in examination.environments)
    return "\n\n".join("\n".join(map(as_text, block)) for block in blocks)


def _inventory(environment: Environment) -> Iterator[str]:
    survey = environment.survey
    facts = [f"Python {survey.python_version}", f"glibc {survey.glibc}" if survey.glibc else "musl"]
    facts += [f"driver {survey.driver}"] if survey.driver else []
    facts += (f"{name} {version}" for name, version in sorted(survey.versions.items()))
    yield f"{survey.python}: {', '.join(facts)}"
    if environment.nodes:
        yield f"  on: {listing(environment.nodes, _NODES_SHOWN)}"
    for package in environment.packages:
        state = package.version or ("of unknown version" if package.folder else "is not installed")
        yield f"  {package.name} {state}{', does not import' if package.import_failure else ''}"
        for copy in package.copies:
            role = "unused" if not copy.chosen else "fails" if copy.failure else "loads"
            details = [copy.version or "version unknown", copy.ownership, f"in {copy.place}"]
            yield f"    {role:<6} {copy.path}"
            yield f"           {', '.join(details)}, sha256 {(copy.sha256 or 'unknown')[:12]}"
    if not environment.packages:
        names = ", ".join(package.name for package in survey.packages)
        yield f"  None of {names} is installed. Name other packages with --package."
