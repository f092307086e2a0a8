"""The verdicts of `buildkit audit` and `auditwheel show`, held against importing each wheel.

python benchmarks/audit_accuracy.py FOLDER [--minutes 5] [--only import] [--match PATTERN]

The wheels are those in audit_accuracy.txt. FOLDER keeps them, with each result of an import and
of auditwheel, so a run can be stopped and taken up again. Only the audit is always run anew.
It exits with 1 if a result is lacking, or if the audit disagrees for no known reason.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from buildkit.audit import audit_paths
from buildkit.binary.wheel import WheelName
from buildkit.core.errors import BuildkitError
from buildkit.sandbox.test import run_smoke_test
from buildkit.target.platforms import parse_tag

LIST = Path(__file__).with_suffix(".txt")
OUTCOMES = {
    (True, True): "passed, and imports",
    (False, False): "failed, and does not import",
    (True, False): "passed, but does not import",
    (False, True): "failed, but imports",
}


@dataclass(frozen=True)
class Verdict:
    passed: bool
    detail: str


def listed_wheels() -> dict[str, str]:
    """Each file name, with the known reason why the audit and the import disagree on it."""
    rows = (line.partition("#") for line in LIST.read_text().splitlines())
    return {name.strip(): reason.strip() for name, _, reason in rows if name.strip()}


def download(wheel: Path) -> None:
    name = WheelName.of(wheel)
    python = name.python[2:] if name.python.startswith("cp") else "311"
    options = ["--no-deps", "--only-binary=:all:", "--quiet", f"--dest={wheel.parent}"]
    options += [f"--python-version={python}", f"--abi={name.abi}"]
    options += [f"--platform={platform}" for platform in name.platforms]
    requirement = f"{name.project}=={name.version.partition('-')[0]}"
    subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)


def oldest_claim(wheel: Path) -> tuple:
    return min(map(parse_tag, WheelName.of(wheel).platforms))


def by_import(wheel: Path) -> Verdict:
    """Import its packages and extension modules, and load its libraries, on the target's libc."""
    libc, arch, version = oldest_claim(wheel)
    if libc == "musl":
        profiles = ["musllinux_1_2"]
    elif arch == "aarch64":
        profiles = ["manylinux_2_28-aarch64"]
    else:  # a wheel for glibc 2.17 may depend on packages that no longer serve it
        profiles = ["manylinux_2_17"] * (version <= (2, 17)) + ["manylinux_2_28"]
    python = None if WheelName.of(wheel).abi.startswith("cp") else "3.11"
    for profile in profiles:
        try:
            result = run_smoke_test(wheel, profile, python=python)
        except BuildkitError:
            if profile == profiles[-1]:
                raise
        else:
            break
    errors = dict.fromkeys(re.findall(r"^[\w.]*(?:Error|Exception)\b.*", result.output, re.M))
    return Verdict(result.passed, "\n".join([result.summary, *errors]))


def by_auditwheel(wheel: Path) -> Verdict:
    """It passes a wheel by finding a tag at least as old as the oldest in the wheel's name."""
    argv = [sys.executable, "-m", "auditwheel", "show", "--json", wheel]
    shown = subprocess.run(argv, capture_output=True, text=True)
    if shown.returncode:
        return Verdict(False, (shown.stdout or shown.stderr).strip().splitlines()[-1])
    report = json.loads(shown.stdout)
    libc, _, version = parse_tag(report["overall_tag"])
    detail = " ".join([report["overall_tag"], *report["external_libs"]])
    return Verdict(libc is not None and version <= oldest_claim(wheel)[2], detail)


def by_audit(wheel: Path) -> Verdict:
    [report] = audit_paths([wheel]).artifacts
    return Verdict(report.ok, "\n".join(f"{each.file}: {each.message}" for each in report.errors))


def kept(wheel: Path, judge: Callable[[Path], Verdict], may_run: bool) -> Verdict | None:
    file = wheel.parent.parent / judge.__name__ / f"{wheel.stem}.json"
    if may_run and not file.exists():
        print(judge.__name__, wheel.name, file=sys.stderr, flush=True)
        try:
            verdict = judge(wheel)
        except BuildkitError as error:  # no verdict on the wheel: the next run tries again
            print(error, file=sys.stderr)
            return None
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(asdict(verdict)))
    return Verdict(**json.loads(file.read_text())) if file.exists() else None


def compare(results: dict[Path, dict[str, Verdict]], reasons: dict[str, str]) -> int:
    """Print each disagreement and the counts. Returns how many of the audit's are unexplained."""
    counts, unexplained = Counter(), 0
    for wheel, verdicts in results.items():
        imports = verdicts["import"].passed
        counts.update((tool, each.passed, imports) for tool, each in verdicts.items())
        if all(each.passed == imports for each in verdicts.values()):
            continue
        print(wheel.name)
        for tool, each in verdicts.items():
            detail = each.detail.replace("\n", "\n      ")
            print(f"  {tool}: {'passed' if each.passed else 'failed'}. {detail}")
        if verdicts["audit"].passed != imports:
            print(f"  why: {reasons[wheel.name] or 'UNEXPLAINED'}")
            unexplained += not reasons[wheel.name]
    print(f"\n| Of {len(results)} wheels | buildkit audit | auditwheel show |\n|---|---|---|")
    for outcome, label in OUTCOMES.items():
        print(f"| {label} | {counts['audit', *outcome]} | {counts['auditwheel', *outcome]} |")
    return unexplained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, help="start no import or auditwheel after this")
    parser.add_argument("--only", choices=["import", "auditwheel"], help="and compare nothing")
    parser.add_argument("--match", default="", help="only the wheels with this in their name")
    options = parser.parse_args()
    end = time.monotonic() + 60 * (float("inf") if options.minutes is None else options.minutes)

    reasons = {name: why for name, why in listed_wheels().items() if re.search(options.match, name)}
    judges = {"import": by_import, "auditwheel": by_auditwheel}
    results = {}
    for wheel in (options.folder / "wheels" / name for name in reasons):
        if not wheel.exists():
            download(wheel)
        verdicts = {
            tool: kept(wheel, judge, options.only in (None, tool) and time.monotonic() < end)
            for tool, judge in judges.items()
        }
        if all(verdicts.values()) and not options.only:
            results[wheel] = {"audit": by_audit(wheel), **verdicts}
    if options.only:
        return
    unexplained = compare(results, reasons)
    if (lacking := len(reasons) - len(results)) or unexplained:
        sys.exit(f"{lacking} wheels lack a result; {unexplained} disagreements are unexplained.")


if __name__ == "__main__":
    main()
