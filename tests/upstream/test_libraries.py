"""`buildkit build` on real sources."""

import json
import os
from pathlib import Path

import pytest

from buildkit.binary.elf import read_elf

pytestmark = pytest.mark.upstream


def build_library(cli, output, *arguments):
    options = ("--profile", "manylinux_2_17", "-o", output, "--format", "json")
    result = cli("build", *arguments, *options, timeout=None)
    assert result.returncode == 0, result.stderr
    (library,) = json.loads(result.stdout)["libraries"]
    assert (library["test"]["passed"], library["test"]["glibc"]) == (True, "2.17")
    return Path(library["path"])


@pytest.mark.parametrize(
    ("name", "header", "function"),
    [
        ("libxgboost", "xgboost/c_api.h", "XGBoosterCreate"),
        ("libcatboostmodel", "c_api.h", "ModelCalcerCreate"),
    ],
)
def test_a_recipes_library_loads_on_glibc_2_17(cli, tmp_path, name, header, function):
    folder = build_library(cli, tmp_path, name)
    assert function in (folder / "include" / header).read_text()
    assert function in read_elf(folder / f"lib/{name}.so").exports


@pytest.mark.skipif("DEEPLEARNING4J" not in os.environ, reason="DEEPLEARNING4J names no checkout")
@pytest.mark.parametrize(("chip", "compute"), [("cpu", "none"), ("cuda", "8.6")])
def test_libnd4j_from_a_real_checkout(cli, tmp_path, chip, compute):
    source = ("--source", os.environ["DEEPLEARNING4J"])
    folder = build_library(cli, tmp_path, "libnd4j", *source, "--compute", compute)
    assert "buildInfo" in read_elf(folder / f"blasbuild/{chip}/blas/libnd4j{chip}.so").exports
    assert (folder / "include/legacy/NativeOps.h").is_file()
