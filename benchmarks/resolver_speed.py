"""Compare the releases in `wheelhouse --dry-run` with uv's, and time both, on easy and hard sets.

python benchmarks/resolver_speed.py [--python-of OTHER/bin/python] [SET...]

Both take only wheels, for manylinux_2_28. buildkit runs with an empty cache and then again, and uv
with none. --python-of measures another installation of buildkit.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

SETS = {
    "usual": ("3.11.9", "scikit-learn numpy pandas tokenizers fastapi pyyaml"),
    "data": ("3.11.9", "scikit-learn pandas fastapi pyarrow matplotlib"),
    "boto3": ("3.11.9", "boto3 aiobotocore"),
    "s3fs": ("3.11.9", "s3fs boto3 awscli datasets"),
    "airflow": ("3.11.9", "apache-airflow[celery,amazon,postgres]"),
    "torch": ("3.12.9", "torch transformers sentence-transformers"),
    "numba": ("3.12.9", "numpy scipy numba librosa tensorflow"),
    "old-python": ("3.8.20", "jupyterlab pandas scikit-learn dask[complete] sphinx"),
    "extras": ("3.12.9", "fastapi[all] celery[redis] pydantic[email] sentry-sdk[flask]"),
    "pre-release": ("3.12.9", "opentelemetry-instrumentation-flask azure-monitor-opentelemetry"),
    "yanked": ("3.11.9", "requests==2.32.0 attrs<21.2"),
    "old-pin": ("3.11.9", "jupyterlab pandas>=2.2 tensorflow==2.12.0 fastapi>=0.115"),
}


def timed(argv: list[str], folder: str) -> tuple[str, str]:
    """Return the command's output, which is empty if it fails, and the time that it took."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    env, started, used = os.environ | {"BUILDKIT_HOME": f"{folder}/home"}, time.monotonic(), cpu()
    result = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, check=False)
    took = f"{time.monotonic() - started:.1f} s ({cpu() - used:.1f} s of CPU)"
    return "" if result.returncode else result.stdout, took


def compare(buildkit: str, python: str, requirements: list[str], folder: str) -> str:
    Path(folder, "in.txt").write_text("\n".join(["--only-binary :all:", *requirements]))
    ours = [buildkit, "-m", "buildkit", "wheelhouse", "-r", "in.txt", "--dry-run"]
    ours += ["--profile=manylinux_2_28", f"--python={python}", "--no-backport", "--format=json"]
    uvs = [find_uv_bin(), "pip", "compile", "in.txt", "--no-cache", "--no-header", "--no-annotate"]
    uvs += ["--python-platform=x86_64-manylinux_2_28", f"--python-version={python}"]
    uvs += ["--system-certs", "--no-python-downloads"]
    (_, cold), (plan, warm), (listed, uv) = (timed(each, folder) for each in (ours, ours, uvs))
    packages = json.loads(plan)["packages"] if plan else []
    chosen = {each["name"]: Version(each["version"]) for each in packages}
    pins = (line.split("==") for line in listed.split())
    theirs = {canonicalize_name(name): Version(version) for name, version in pins}
    lines = [f"{len(chosen)} packages; first {cold}, again {warm}; uv {len(theirs)} in {uv}"]
    lines += (
        f"    {name} {chosen.get(name, 'absent')}, but uv has {theirs.get(name, 'none')}"
        for name in sorted({name for name, _ in chosen.items() ^ theirs.items()})
        if chosen and theirs
    )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--python-of", default=sys.executable)
    arguments = parser.parse_args()
    for name in arguments.sets:
        python, requirements = SETS[name]
        with tempfile.TemporaryDirectory() as folder:
            outcome = compare(arguments.python_of, python, requirements.split(), folder)
        print(f"{name}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
