"""How far a finished Ninja build could scale: its total work over its longest chain of steps.

python benchmarks/critical_path.py BUILDKIT_HOME/builds/NAME/build [TARGET]
"""

import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import ninja


def work_and_chain(build: Path, targets: list[str]) -> tuple[float, float, list[str]]:
    """The seconds of all steps, those of the longest chain, and that chain's longer steps."""
    rows = [line.split("\t") for line in (build / ".ninja_log").read_text().splitlines()[1:]]
    # A step with several outputs has a row for each, with the same hash of its command.
    steps = {name: ((int(end) - int(start)) / 1000, key) for start, end, _, name, key in rows}
    command = [Path(ninja.BIN_DIR, "ninja"), "-C", build, "-t", "graph", *targets]
    graph = subprocess.check_output(command, text=True)
    names = dict(re.findall(r'^"(\w+)" \[label="(.*)"\]$', graph, re.MULTILINE))
    inputs = defaultdict(set)
    for source, result in re.findall(r'^"(\w+)" -> "(\w+)"', graph, re.MULTILINE):
        inputs[result].add(source)

    chains: dict[str, tuple[float, list[str]]] = {}
    for node in TopologicalSorter(inputs).static_order():
        before, chain = max((chains[each] for each in inputs[node]), default=(0, []))
        own = steps.get(names.get(node, ""), (0, ""))[0]
        chains[node] = (before + own, [*chain, f"{own:.0f} s {names[node]}"] if own > 2 else chain)
    return sum(seconds for seconds, _ in set(steps.values())), *max(chains.values())


def main() -> None:
    work, longest, chain = work_and_chain(Path(sys.argv[1]), sys.argv[2:])
    print(f"work {work:.0f} s, longest chain {longest:.0f} s: {work / longest:.1f}x")
    print(*chain, sep="\n")


if __name__ == "__main__":
    main()
