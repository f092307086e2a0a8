"""Time a Rust wheel after a one-line edit against its cold build, and compare it with a clean one.

python benchmarks/rust_edit_speed.py rpds-py 0.27.1 src/lib.rs
"""

import argparse
import tarfile
import tempfile
from pathlib import Path

from extension_speed import timed

from buildkit import Context
from buildkit.index.sdists import fetch_sdist

EDIT = '\n#[used] static EDITED: [u8; 6] = *b"edited";\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("name", "version", "file"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        with tarfile.open(fetch_sdist(Context(), arguments.name, arguments.version, None)) as sdist:
            sdist.extractall(name, filter="data")
        (project,) = Path(name).iterdir()
        target = ("--profile=manylinux_2_28", "--no-test")
        timed("buildkit", "fetch", project, *target)

        def build(source: Path, output: str) -> tuple[float, float]:
            return timed("buildkit", "wheel", source, *target, "-o", Path(name, output))

        cold = build(project, "cold")
        with (project / arguments.file).open("a") as file:
            file.write(EDIT)
        edited = build(project, "edited")
        for kind, before, after in zip(("CPU", "wall"), cold, edited, strict=True):
            print(f"{kind}: cold {before:.1f} s, edited {after:.1f} s, ratio {after / before:.2f}")
        build(project.rename(Path(name, "moved")), "clean")
        wheels = {each.parent.name: each.read_bytes() for each in Path(name).glob("*/*.whl")}
        assert wheels["cold"] != wheels["edited"] == wheels["clean"]
        print("The edited wheel equals a clean build's.")


if __name__ == "__main__":
    main()
