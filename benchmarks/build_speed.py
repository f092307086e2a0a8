"""Time builds of one recipe against upstream's own build, with the toolchains already fetched.

    python benchmarks/build_speed.py xgboost --profile manylinux_2_17 --work /tmp/speed

The figures of each case are kept in the work folder, so that a long run can be taken up again
with --cases. With --runs, the cases take turns, and the table has their medians and ranges.
"""

import argparse
import hashlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from cpu_time import cpu_seconds
from critical_path import work_and_chain

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


@dataclass(frozen=True)
class Case:
    home: str
    against: str
    options: tuple[str, ...] = ()
    empty: bool = False
    shares: bool = False
    profile: str | None = None


CASES = {
    "baseline": Case("baseline", "baseline", ("--no-tuning", "--env=GLIBC_TUNABLES="), empty=True),
    "cold": Case("cold", "baseline", empty=True, shares=True),
    "unchanged": Case("cold", "cold"),
    "second-python": Case("cold", "cold", ("--python", "3.12")),
    "shared-cache": Case("home-with-a-shared-cache", "cold", empty=True, shares=True),
    "musl": Case("musl", "cold", empty=True, profile="musllinux_1_2"),
}


def measure(case: Case, target: list[str], home: Path, output: Path, servers: list[str]) -> dict:
    buildkit = [sys.executable, "-m", "buildkit"]
    env = os.environ | {"BUILDKIT_HOME": str(home)}
    python = case.options if "--python" in case.options else ()
    subprocess.run([*buildkit, "fetch", *target, *python, "--no-test"], env=env, check=True)
    for part in ("builds", "ccache", "conan", "tools") if case.empty else ():
        shutil.rmtree(home / part, ignore_errors=True)
    command = [*buildkit, "wheel", *target, *case.options, *servers]
    started, cpu_before = time.monotonic(), cpu_seconds()
    printed = subprocess.check_output(
        [*command, "--no-test", "--output", output, "--format", "json"], env=env
    )
    wall, cpu = time.monotonic() - started, cpu_seconds() - cpu_before
    (wheel,) = json.loads(printed)["wheels"]
    digest = hashlib.sha256(Path(wheel["path"]).read_bytes()).hexdigest()
    figures = {"wall": wall, "cpu": cpu, "sha256": digest, "timing": wheel["timing"]}
    if case.empty:  # otherwise the log also holds steps of an earlier build
        logs = home.glob("builds/*/build/.ninja_log")
        figures["chain"] = sum(work_and_chain(log.parent, [])[1] for log in logs)
    return figures


def start_servers(stack: ExitStack, folder: Path, *, empty: bool) -> list[str]:
    from tests.support import servers

    if empty:
        shutil.rmtree(folder, ignore_errors=True)
    return [
        *("--compiler-cache", stack.enter_context(servers.redis(folder / "redis")).address),
        *("--conan-remote", stack.enter_context(servers.conan(folder / "conan")).address),
    ]


def spread(figures: list[float], digits: int) -> str:
    extent = f" ({min(figures):.{digits}f} to {max(figures):.{digits}f})" if figures[1:] else ""
    return f"{statistics.median(figures):.{digits}f}{extent}" if figures else ""


def print_table(results: dict[str, list[dict]]) -> None:
    """A ratio is of the two cases' first runs, second runs and so on."""
    keys = ("wall", "cpu", "chain")
    headings = [*(f"{key}, s" for key in keys), *(f"ratio, {key}" for key in keys)]
    print(f"| case | {' | '.join(headings)} | not compiling, s | SHA-256 |\n{'|---' * 9}|")
    for name, runs in results.items():
        pairs = list(zip(runs, results.get(CASES[name].against, ()), strict=False))
        cells = [spread([run[key] for run in runs if key in run], 1) for key in keys]
        cells += [spread([a[key] / b[key] for a, b in pairs if key in a], 3) for key in keys]
        steps = [(run["wall"], run["timing"]["steps"]) for run in runs]
        own = [wall - each.get("compiling", 0) - each.get("building", 0) for wall, each in steps]
        digests = " ".join({run["sha256"][:12] for run in runs})
        print(f"| {name} | {' | '.join(cells)} | {spread(own, 1)} | {digests} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--profile", required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    kept, shared = work / "results.json", work / "servers"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    for turn, name in itertools.product(range(arguments.runs), arguments.cases):
        case = CASES[name]
        target = [arguments.recipe, "--profile", case.profile or arguments.profile]
        with ExitStack() as stack:
            servers = start_servers(stack, shared, empty=name == "cold") if case.shares else []
            figures = measure(case, target, work / case.home, work / "wheels" / name, servers)
        results[name] = [*results.get(name, [])[:turn], figures]
        kept.write_text(json.dumps(results, indent=1))
    print_table(results)


if __name__ == "__main__":
    main()
