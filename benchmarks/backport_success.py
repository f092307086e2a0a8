"""Backport popular wheels that are too new for glibc 2.17, and run each of them there.

python benchmarks/backport_success.py FOLDER [--match PATTERN]

backport_success.txt lists the packages, each with a small job. FOLDER keeps the published wheels.
A wheel works if all its modules load, buildkit's check of it computes, and its job succeeds.
It exits with 1 unless 90% of them work, and all the others were refused.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from buildkit import CheckFailedError, Context, load_profile, repair_wheel
from buildkit.binary.wheel import WheelName, read_wheel
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.system import site_packages
from buildkit.sandbox.test import ImportTest
from buildkit.target.platforms import backport_tags, platform_tags
from buildkit.wheelhouse.pipeline import wheels_for

PROFILE, PYTHON = "manylinux_2_17", "3.11"
NEEDED = {"jaxlib": "jax"}  # by its job
ONLY_JOB = {"jaxlib"}  # whose module _sdy_mpmd cannot be imported from the published wheel either
_LINES = Path(__file__).with_suffix(".txt").read_text().splitlines()
JOBS = dict(line.split(": ", 1) for line in _LINES if not line.startswith("#"))


def too_new_wheels(folder: Path, names: list[str]) -> dict[str, Path]:
    """Download each project's newest wheel, and return those that pip on the target refuses."""

    def downloaded() -> dict[str, Path]:
        return {canonicalize_name(WheelName.of(it).project): it for it in folder.glob("*.whl")}

    if lacking := set(names) - downloaded().keys():
        options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={PYTHON}"]
        options += (f"--platform={each}" for each in backport_tags("2.17", "x86_64"))
        pip = [sys.executable, "-m", "pip", "download", f"--dest={folder}"]
        subprocess.run([*pip, *options, *lacking], check=True)
    wheels, fitting = downloaded(), set(platform_tags("2.17", "x86_64"))
    return {
        it: wheels[it] for it in names if fitting.isdisjoint(WheelName.of(wheels[it]).platforms)
    }


def try_on_target(context: Context, sandbox: Sandbox, name: str) -> tuple[str, str]:
    """Return whether the installed package "works", "fails" or "crashes", with any output."""
    site = site_packages(Path(), PYTHON)
    with context.scratch() as folder:
        job = sandbox.run([sandbox.python_inside, "-c", JOBS[name]], folder, timeout=600)
    if not job.ok:
        return "fails" if job.returncode == 1 else "crashes", job.tail()
    if name in ONLY_JOB:
        return "works", ""
    (installed,) = distributions(name=name, path=[str(sandbox.prefix / site)])
    imports = ImportTest([site / each for each in installed.files or ()]).run(context, sandbox)
    return ("works", "") if imports.passed else ("fails", imports.output)


def outcomes(context: Context, published: Mapping[str, Path]) -> Iterator[tuple[str, str, str]]:
    """Yield each package's name, its outcome and any message."""
    with context.scratch() as folder:
        backported = {}
        for name, wheel in published.items():
            try:
                backported[name] = repair_wheel(wheel, folder, profile=PROFILE).wheel
            except CheckFailedError as error:
                yield name, "refused", error.cause
        given = [*backported.values(), *(NEEDED[it] for it in backported if it in NEEDED)]
        wheels, _ = wheels_for([], PROFILE, given, python=PYTHON, context=context)
        installed = list(map(read_wheel, wheels))
        with open_sandbox(context, load_profile(PROFILE), PYTHON, installed) as sandbox:
            for name in backported:
                yield name, *try_on_target(context, sandbox, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--match", default="", metavar="PATTERN")
    arguments = parser.parse_args()
    names = [name for name in JOBS if re.search(arguments.match, name)]
    published, counts = too_new_wheels(arguments.folder, names), Counter[str]()
    for name, outcome, message in outcomes(Context(), published):
        counts[outcome] += 1
        print(f"{outcome:8}{published[name].name}\n{message}".strip(), flush=True)
    print(f"Of {len(published)} wheels:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    sys.exit(bool(counts["fails"] or counts["crashes"]) or counts["works"] < 0.9 * len(published))


if __name__ == "__main__":
    main()
