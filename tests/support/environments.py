"""Small Python environments with a stand-in for xgboost, as pip or conda would leave them."""

import base64
import hashlib
import json
import subprocess
import sys
import venv
from pathlib import Path

from buildkit.doctor import examine_environment
from tests.support.projects import THIS_PYTHON, write_tree

FUNCTIONS = ("XGBoosterCreate", "XGDMatrixSetDenseInfo")
# Like the real package, it takes the first library that loads: its own, or else its prefix's.
PACKAGE = {
    "xgboost/__init__.py": "from .core import train\n",
    "xgboost/libpath.py": """
        import os, sys

        def find_lib_path():
            folders = [os.path.dirname(__file__), sys.prefix]
            return [os.path.join(folder, "lib", "libxgboost.so") for folder in folders]
    """,
    "xgboost/core.py": """
        import ctypes
        from .libpath import find_lib_path

        def _load():
            for path in find_lib_path():
                try:
                    return ctypes.cdll.LoadLibrary(path)
                except OSError:
                    pass

        _LIB = _load()
        _LIB.callback = int

        def train():
            return _LIB.callback() + _LIB.XGBoosterCreate() + _LIB.XGDMatrixSetDenseInfo()
    """,
}


def compile_library(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none"]
    subprocess.run([*command, "-Wl,--no-as-needed", *options], input=source.encode(), check=True)
    return path


def xgboost_library(path, version, functions=FUNCTIONS, *, source="", options=()):
    numbers = "*a = {}; *b = {}; *c = {};".format(*version.split("."))
    source += f"\nvoid XGBoostVersion(int *a, int *b, int *c) {{ {numbers} }}\n"
    source += "".join(f"int {name}(void) {{ return 1; }}\n" for name in functions)
    return compile_library(path, source, *options)


class Environment:
    def __init__(self, prefix: Path):
        venv.create(prefix, symlinks=True)
        self.prefix = prefix
        self.python = prefix / "bin/python"
        self.site = prefix / f"lib/python{THIS_PYTHON}/site-packages"
        self.own_library = self.site / "xgboost/lib/libxgboost.so"
        self.prefix_library = prefix / "lib/libxgboost.so"

    def install_xgboost(self, version="3.2.0", name="xgboost", **library):
        write_tree(self.site, PACKAGE | {"xgboost/VERSION": version})
        xgboost_library(self.own_library, version, **library)
        return self.record_for_pip(name, version, files_in(self.site / "xgboost"))

    def record_for_pip(self, name, version, files=(), installer="pip"):
        record = self.site / f"{name.replace('-', '_')}-{version}.dist-info"
        rows = (
            f"{file.relative_to(self.site)},sha256={_base64(_sha256(file))},{file.stat().st_size}\n"
            for file in files
        )
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        contents = {"METADATA": metadata, "INSTALLER": installer, "RECORD": "".join(rows)}
        return write_tree(record, contents)

    def record_for_conda(self, name, version, files):
        paths = [
            {"_path": str(file.relative_to(self.prefix)), "sha256": _sha256(file).hex()}
            for file in files
        ]
        record = {
            "name": name,
            "version": version,
            "files": [entry["_path"] for entry in paths],
            "paths_data": {"paths": paths},
        }
        write_tree(self.prefix, {f"conda-meta/{name}-{version}-0.json": json.dumps(record)})

    def borrow_test_packages(self):
        """Make Dask importable here, but not buildkit."""
        site = Path(sys.prefix) / self.site.relative_to(self.prefix)
        (self.site / "borrowed.pth").write_text(
            f"{site}\nimport sys; sys.modules['buildkit'] = None\n"
        )

    def problems(self, **options):
        """What doctor finds here, beyond notes."""
        findings = examine_environment(self.python, **options).findings
        return [each for each in findings if each.severity != "note"]

    def trains(self):
        """The truth that doctor's verdict must match."""
        command = [self.python, "-B", "-c", "import xgboost; xgboost.train()"]
        return subprocess.run(command, capture_output=True).returncode == 0

    def wrapped(self, command):
        """An executable that starts this Python through a shell command, such as `env A=1`."""
        return write_program(self.prefix / "wrapped", f'exec {command} "{self.python}" "$@"')


def verdicts(findings):
    return [(each.severity, each.rule) for each in findings]


def write_program(path, shell):
    path.write_text(f"#!/bin/sh\n{shell}\n")
    path.chmod(0o755)
    return path


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def _sha256(file):
    return hashlib.sha256(file.read_bytes()).digest()


def _base64(digest):
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")
