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


def main() -> None:
    build, target = Path(sys.argv[1]), sys.argv[2:]
    rows = [line.split("\t") for line in (build / ".ninja_log").read_text().splitlines()[1:]]
    steps = {output: (int(end) - int(start), command) for start, end, _, output, command in rows}
    command = [Path(ninja.BIN_DIR, "ninja"), "-C", build, "-t", "graph", *target]
    graph = subprocess.check_output(command, text=True)
    names = dict(re.findall(r'^"(\w+)" \[label="(.*)"\]$', graph, re.MULTILINE))
    inputs = defaultdict(set)
    for source, result in re.findall(r'^"(\w+)" -> "(\w+)"', graph, re.MULTILINE):
        inputs[result].add(source)

    chains: dict[str, tuple[int, list[str]]] = {}
    for node in TopologicalSorter(inputs).static_order():
        before, chain = max((chains[each] for each in inputs[node]), default=(0, []))
        own = steps.get(names.get(node, ""), (0, ""))[0]
        chains[node] = (before + own, [*chain, names[node]] if own > 2000 else chain)
    longest, chain = max(chains.values())
    total = sum(milliseconds for milliseconds, _ in set(steps.values()))
    print(
        f"work {total / 1000:.0f} s, critical path {longest / 1000:.0f} s: {total / longest:.1f}x"
    )
    print(*chain, sep="\n")


if __name__ == "__main__":
    main()
