"""Build through distcc workers on loopback, and tell how much of the CPU time left the client.

    python benchmarks/distcc_share.py xgboost==3.2.0 --profile manylinux_2_17 --work /tmp/speed

The client and each worker have one job. All share this machine's cores, so with too many workers a
file runs into distcc's limit of five minutes. The checksum should equal build_speed.py's.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from build_speed import CASES, measure  # which also puts the checkout on the path

from tests.support import servers

WORKER_JOBS = 1


def start_worker(stack: ExitStack, target: list[str], home: Path, folder: Path) -> servers.Server:
    port = servers.free_port()
    network = ["--listen", "127.0.0.1", "--allow", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "buildkit", "worker", *target, *network, f"-j{WORKER_JOBS}"]
    env = os.environ | {"BUILDKIT_HOME": str(home)}
    printed = subprocess.check_output([*command, "--format", "json"], env=env)
    return stack.enter_context(servers.distccd(folder, json.loads(printed)["command"], port))


def cpu_seconds_of_session(leader: int) -> float:
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15])) if int(fields[3]) == leader else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--profile", required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    work, target = arguments.work.resolve(), [arguments.recipe, "--profile", arguments.profile]
    case = CASES["cold"]
    with ExitStack() as stack:
        folders = [work / f"worker-{number}" for number in range(arguments.workers)]
        workers = [start_worker(stack, target, work / case.home, each) for each in folders]
        hosts = ",".join(f"{each.address}/{WORKER_JOBS}" for each in workers)
        options = ["-j1", "--distcc", hosts]
        client = measure(case, target, work / case.home, work / "wheels/distcc", options)
        remote = sum(cpu_seconds_of_session(each.process.pid) for each in workers)
    share = remote / (remote + client["cpu"])
    print(f"CPU time: client {client['cpu']:.0f} s, workers {remote:.0f} s, which is {share:.0%}")
    print(f"SHA-256: {client['sha256'][:12]}")


if __name__ == "__main__":
    main()
