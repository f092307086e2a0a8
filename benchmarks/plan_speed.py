"""Time a repeated `wheelhouse --dry-run` against uv with no cache, or count what a plan downloads.

python benchmarks/plan_speed.py [--runs 5] [--profile P] [REQUIREMENT...]
python benchmarks/plan_speed.py --bytes --profile rhel8 torch transformers sentence-transformers

The timing first makes the set once, so that the plan has every wheel to audit. --bytes starts with
an empty cache, and counts all that arrives over HTTPS.
"""

import argparse
import resource
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from buildkit import Context, make_wheelhouse
from buildkit.wheelhouse.summary import describe

USUAL = ["scikit-learn", "pandas", "fastapi", "pyarrow", "matplotlib"]


def count_bytes(requirements: list[str], profile: str, folder: Path) -> None:
    received, real_read = [], ssl.SSLSocket.read

    def read(*arguments):
        result = real_read(*arguments)
        received.append(result if isinstance(result, int) else len(result))
        return result

    with patch.object(ssl.SSLSocket, "read", read):
        where = {"output": folder / "wheels", "context": Context(home=folder / "home")}
        plan = make_wheelhouse(requirements, profile, python="3.11", dry_run=True, **where)
    print(f"{describe(plan, folder)}\nThe plan downloaded {sum(received) / 1e6:.1f} MB.")


def seconds(folder: Path, command: list[str]) -> tuple[float, float]:
    """Return the command's time by the clock, and its CPU time."""
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return time.perf_counter() - started, cpu


def compare(requirements: list[str], profile: str, folder: Path, runs: int) -> None:
    from uv import find_uv_bin

    (folder / "wanted.in").write_text("\n".join(requirements))
    ours = [sys.executable, "-m", "buildkit", "wheelhouse", "-rwanted.in", "--python=3.11"]
    ours.append(f"--profile={profile}")
    uvs = [find_uv_bin(), "pip", "compile", "wanted.in", "--no-cache", "--python-version=3.11"]
    uvs += ["--python-platform=x86_64-manylinux_2_28"]
    seconds(folder, [*ours, "--no-test", "--output=made"])
    commands = {"buildkit": [*ours, "--dry-run"], "uv": uvs}
    turns = [{name: seconds(folder, it) for name, it in commands.items()} for _ in range(runs)]
    for column, kind in enumerate(("clock", "CPU")):
        one, other = (statistics.median(it[name][column] for it in turns) for name in commands)
        print(f"{kind}: buildkit {one:.2f} s, uv {other:.2f} s, ratio {one / other:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", nargs="*", default=USUAL)
    parser.add_argument("--profile", default="manylinux_2_28")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--bytes", action="store_true")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if asked.bytes:
            count_bytes(asked.requirements, asked.profile, Path(folder))
        else:
            compare(asked.requirements, asked.profile, Path(folder), asked.runs)


if __name__ == "__main__":
    main()
