"""Tiny wheels and binaries, made on demand."""

import json
import subprocess
import zipfile

import pytest

from buildkit.sandbox.test import run_smoke_test


@pytest.fixture(scope="session")
def make_wheel(tmp_path_factory):
    def make(files=None, *, name="demo", version="1.0", tag="py3-none-any", metadata=()):
        info = f"{name}-{version}.dist-info"
        headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
        members = {
            f"{info}/METADATA": "\n".join(headers) + "\n",
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
            **({f"{name}/__init__.py": ""} if files is None else files),
        }
        members[f"{info}/RECORD"] = "".join(f"{member},,\n" for member in members)
        path = tmp_path_factory.mktemp("wheel") / f"{name}-{version}-{tag}.whl"
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in members.items():
                archive.writestr(member, content)
        return path

    return make


@pytest.fixture(scope="session")
def gcc(tmp_path_factory):
    """Compile C with the host's compiler; by default into a library that needs no libc."""

    def compile_c(name, source, *options, kind=("-shared", "-nostdlib")):
        output = tmp_path_factory.mktemp("gcc") / name
        command = ["gcc", "-fPIC", *kind, "-o", output, "-x", "c", "-", "-x", "none"]
        subprocess.run(
            [*command, "-Wl,--no-as-needed", *options], input=source.encode(), check=True
        )
        return output

    return compile_c


@pytest.fixture(scope="session")
def needs_libgomp(gcc):
    source = "int omp_get_num_procs(void); int cpus(void) { return omp_get_num_procs(); }"
    stub = gcc("libgomp.so.1", "int omp_get_num_procs(void) { return 1; }", "-Wl,-h,libgomp.so.1")
    return gcc("libparallel.so", source, stub)


@pytest.fixture(scope="session")
def observe(make_wheel, tmp_path_factory):
    """Evaluate named expressions in one sandbox. An OSError becomes its errno's name or text."""

    def run(profile, expressions, files=None):
        script = tmp_path_factory.mktemp("observe") / "observe.py"
        script.write_text(_OBSERVER.format(expressions=expressions))
        wheel = make_wheel(files)
        result = run_smoke_test(wheel, profile, script=script)
        assert result.passed, result.output
        return json.loads(result.output) | {"result": result}

    return run


_OBSERVER = """
import concurrent.futures, ctypes, errno, importlib, json, os, resource, socket, subprocess, sys
from pathlib import Path

def syscall(*arguments):
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments)) < 0:
        raise OSError(ctypes.get_errno(), "")
    return "ok"

def load(member):
    return bool(ctypes.CDLL(str(Path(os.__file__).with_name("site-packages") / member)))

seen = {{}}
for name, expression in {expressions!r}.items():
    try:
        seen[name] = eval(expression)
    except OSError as error:
        seen[name] = errno.errorcode.get(error.errno, str(error))
print(json.dumps(seen))
"""
