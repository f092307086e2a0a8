"""Coverage-guided fuzzing of the readers and the rules. Needs `pip install atheris`.

    python benchmarks/fuzz.py elf|wheel CORPUS_FOLDER -max_total_time=60 -timeout=5

Any exception but InputError is a bug, and so is a report that is not plain text.
"""

import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' generators of seeds

with atheris.instrument_imports(include=["buildkit"]):
    from buildkit.audit.report import format_text
    from buildkit.audit.run import judge, load_target
    from buildkit.audit.target import Gpus
    from buildkit.binary.artifact import Artifact, Binary
    from buildkit.binary.read import read_artifact
    from buildkit.binary.scan import FileToScan, scan_all
    from buildkit.core.errors import InputError
    from tests.support import elf, fatbins, wheels

TARGETS = (None, load_target("occlum"))
GPUS = Gpus((75, 90), "535", present=True)
COMPACT = ("-s", "-nostartfiles", "-Wl,-z,noseparate-code,-z,norelro,-z,max-page-size=16")
THREAD_LOCAL = "__thread int x; int f(void) { return x; }"


def write_seeds(mode: str, corpus: Path, scratch: Path) -> None:
    tree = elf.Tree(scratch / "tree")
    tree.library("p/liba.so", elf.NEEDS_GLIBC_2_34, *COMPACT, "-mneeded", f"{elf.RPATH}$ORIGIN:/x")
    tree.write("p/__init__.py", "import ctypes\nlib = ctypes.CDLL('liba.so')\nlib.open_it()\n")
    if mode == "wheel":
        seeds = [wheels.wheel(tree, requires=["torch"]).read_bytes()]
    else:
        tree.library(
            "i686.so", THREAD_LOCAL, *COMPACT, "-m32", "-nostdlib", "-ftls-model=initial-exec"
        )
        tree.library("musl.so", elf.PLAIN, *COMPACT, "-Wl,--hash-style=sysv", cc=elf.MUSL)
        tree.library("versioned.so", elf.PLAIN, *COMPACT, "-Wl,--default-symver")
        codes = (fatbins.entry(code, payload=bytes(32)) for code in ("sm_86", "compute_80"))
        fatbins.gpu_library(tree, "gpu.so", fatbins.fatbin(*codes), *COMPACT)
        tree.program("tool", "void _start(void) {}", *COMPACT)
        seeds = [raw for name, raw in wheels.files_of(tree).items() if not name.endswith(".py")]
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)


def read(mode: str, data: bytes, scratch: Path) -> Artifact:
    if mode == "wheel":
        path = scratch / f"p-1.0-py3-none-{wheels.MANYLINUX}.whl"
        path.write_bytes(data)
        return read_artifact(path, kernel_paths=True)
    source = FileToScan("p/liba.so", len(data), lambda: iter([data] if data else []))
    facts = scan_all([source], kernel_paths=False)[0].elf
    binaries = (Binary(source.name, source.name, facts),) if facts and facts.kind != "data" else ()
    return Artifact(Path("p"), "folder", binaries)


def main() -> None:
    mode = sys.argv.pop(1)
    with tempfile.TemporaryDirectory() as scratch:

        def test_one_input(data: bytes) -> None:
            try:
                artifact = read(mode, data, Path(scratch))
            except InputError:
                return
            for target in TARGETS:
                text = format_text(judge([artifact], target, gpus=GPUS), tree=True)
                assert text.replace("\n", "").isprintable()

        write_seeds(mode, Path(sys.argv[1]), Path(scratch))
        atheris.Setup(sys.argv, test_one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
