"""Time the everyday commands against other tools, and every command at two sizes of input.

    python benchmarks/command_speed.py --work DIR [--runs 3] [--baseline BUILDKIT] [PART...]

| Part | What it times |
|---|---|
| audit | `audit` against `auditwheel show`, on catboost, scipy and each --wheel |
| run | `run --with SET` against a venv with that set |
| test | The default test of that set, against the program that --baseline names |
| bundle | A bundle's folder against a venv that pip makes and tar packs, and how fast each starts |
| commands | Each command and its function, on a usual input and on ten times that |
| musl | A first build for musl, with an empty cache. It runs only if it is named |

DIR holds the inputs and a cache of its own, and may be used again. Each figure is the median for a
whole process and all that it starts. The runs of a comparison take turns. On a busy machine, go by
the CPU time. `worker` is left out, since it only prepares a server.
"""

import argparse
import csv
import io
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import time
import zipfile
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from cpu_time import adopt_orphans

import buildkit

PYTHON = shlex.quote(sys.executable)
BUILDKIT = f"{PYTHON} -m buildkit"
PROFILE = "manylinux_2_28"
TARGET = f"--profile={PROFILE} --python=3.11"
SET = "scikit-learn pandas fastapi pyarrow matplotlib"
BUNDLED = "numpy tokenizers fastapi pyyaml"
ERROR = "ImportError: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by /a.so)\n"
PROGRESS = "[1234/4297] Building CXX object util/CMakeFiles/util.dir/file.cpp.o\n"


@dataclass
class Cost:
    wall: float
    cpu: float
    megabytes: float
    """The peak of its largest process."""

    def __str__(self) -> str:
        return f"{self.wall:.3g} s (CPU {self.cpu:.3g} s, {self.megabytes:.0f} MB)"


def measure(command: str, worst_code: int = 0) -> Cost:
    """Run a shell command, and count the processes that a sandbox leaves to end by themselves."""
    started = time.perf_counter()
    with Path("output.log").open("w+") as log:
        child = subprocess.Popen(command, shell=True, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        wall, usages = time.perf_counter() - started, [usage]
        child.returncode = os.waitstatus_to_exitcode(status)
        with suppress(ChildProcessError):
            while True:
                usages.append(os.wait4(-1, 0)[2])
    if not 0 <= child.returncode <= worst_code:
        sys.exit(f"{command} failed:\n{Path('output.log').read_text()[-2000:]}")
    cpu = sum(each.ru_utime + each.ru_stime for each in usages)
    return Cost(wall, cpu, max(each.ru_maxrss for each in usages) / 1024)


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*map(astuple, costs), strict=True)))


def compare(title: str, runs: int, rows: Mapping[str, Callable[[], Cost]]) -> None:
    """Print the cost of each row, and its ratio to the first."""
    rounds = [{name: row() for name, row in rows.items()} for _ in range(runs)]
    costs = {name: median([each[name] for each in rounds]) for name in rows}
    first = next(iter(costs.values()))
    print(title)
    for name, cost in costs.items():
        ratio = f"ratio {cost.wall / first.wall:.2f} (CPU {cost.cpu / first.cpu:.2f})"
        print(f"  {name}: {cost}, {ratio}", flush=True)


def timed(command: str, before: str = "", worst_code: int = 0) -> Callable[[], Cost]:
    """Return a row that runs `before`, and then times `command`."""

    def row() -> Cost:
        measure(before)
        return measure(command, worst_code)

    return row


def gather(requirements: str, folder: str) -> None:
    measure(f"{BUILDKIT} wheelhouse {requirements} {TARGET} --no-test -o {folder}")


def venv_with(wheels: str) -> str:
    """Return the command that makes ./venv with these wheels, of the sandbox's build of Python."""
    measure(f"{BUILDKIT} run {TARGET} -- python -V")
    python = min(Path("home/toolchains").glob("python-3.11-[0-9a-f]*/bin/python3.11"))
    return f"{python} -m venv venv && venv/bin/pip install --no-index {wheels}"


def time_audit(options: argparse.Namespace) -> None:
    if not Path("audited").exists():
        measure(f"{PYTHON} -m pip download --no-deps --only-binary=:all: -d audited catboost scipy")
    for wheel in [*sorted(Path("audited").glob("*.whl")), *options.wheel]:
        name = shlex.quote(str(wheel))
        theirs = timed(f"{PYTHON} -m auditwheel show {name}")
        ours = timed(f"{BUILDKIT} audit {name}", worst_code=1)
        compare(f"The audit of {wheel.name}", options.runs, {"auditwheel": theirs, "audit": ours})


def time_run(options: argparse.Namespace) -> None:
    gather(SET, "set")
    measure(f"rm -rf venv && {venv_with('set/*.whl')}")
    run, code = f"{BUILDKIT} run {TARGET}", "python -c 'import sklearn, pandas'"
    by_name = f"{run} {' '.join(f'--with {each}' for each in SET.split())} -- {code}"
    measure(by_name)
    rows = {
        "venv": timed(f"venv/bin/{code}"),
        "run, the first time": timed(f"{run} --with set -- {code}", "rm -rf home/installed"),
        "run --with WHEELHOUSE": timed(f"{run} --with set -- {code}"),
        "run --with NAME...": timed(by_name, by_name),
    }
    compare("Importing scikit-learn and pandas", options.runs, rows)


def time_test(options: argparse.Namespace) -> None:
    def test_of(program: str, before: str = ":") -> Callable[[], Cost]:
        command = f"{program} wheelhouse {SET} {TARGET} -o out"
        measure(f"rm -rf out && {program} run {TARGET} -- python -V && {command} --no-test")

        def row() -> Cost:
            without = timed(f"{command} --no-test", "rm -rf out")()
            whole = timed(command, f"rm -rf out && {before}")()
            return Cost(whole.wall - without.wall, whole.cpu - without.cpu, whole.megabytes)

        return row

    baseline = f"BUILDKIT_HOME=baseline-home {shlex.quote(str(options.baseline))}"
    rows = {"baseline": test_of(baseline)} if options.baseline else {}
    rows["the first time"] = test_of(BUILDKIT, "rm -rf home/installed")
    rows["once installed"] = test_of(BUILDKIT)
    compare("What the default test adds to a wheelhouse", options.runs, rows)


def time_bundle(options: argparse.Namespace) -> None:
    gather(BUNDLED, "bundled")
    Path("bundled.txt").write_text("\n".join(BUNDLED.split()))
    bundle = f"{BUILDKIT} bundle -r bundled.txt {TARGET} --no-test --script=app.py"
    measure(f"touch app.py && rm -rf dist && {bundle}")
    edit = f"{bundle} --as=oci && echo pass >>app.py"
    rows = {
        "venv and tar": timed(f"{venv_with('bundled/*.whl')} && tar czf v.tgz venv", "rm -rf venv"),
        "first folder": timed(bundle, "rm -rf dist home/installed"),
        "later folder": timed(bundle, "rm -rf dist"),
        "image after an edit": timed(f"{bundle} --as=oci", edit),
    }
    compare("Making a bundle", options.runs, rows)
    starts = {"venv": timed("venv/bin/python app.py"), "launcher": timed("dist/bundle/run")}
    compare("Starting its Python", 100, starts)


def time_musl(options: argparse.Namespace) -> None:
    new_inputs(1)
    build = f"BUILDKIT_HOME=empty {BUILDKIT} wheel in/project --profile=musllinux_1_2 -o out"
    print(f"A first build for musl: {timed(build, 'rm -rf out empty')()}")


def write_wheel(file: Path, members: Mapping[str, bytes]) -> None:
    """Write a wheel with these members, and with the metadata that its name states."""
    name, version, *tag = file.stem.split("-")
    info = f"{name}-{version}.dist-info"
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {'-'.join(tag)}\n",
    }
    record = io.StringIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path, content in {**members, **{k: v.encode() for k, v in metadata.items()}}.items():
            digest = urlsafe_b64encode(sha256(content).digest()).decode().rstrip("=")
            csv.writer(record).writerow([path, f"sha256={digest}", len(content)])
            archive.writestr(path, content)
        archive.writestr(f"{info}/RECORD", f"{record.getvalue()}{info}/RECORD,,\n")


def write_inputs(size: int) -> None:
    """Fill the folder `in` with inputs that no cache has seen. `size` 1 gives the usual ones."""
    shutil.rmtree(top := Path("in"), ignore_errors=True)
    for folder in ("set", "project/src"):
        (top / folder).mkdir(parents=True)
    mark = uuid4().hex
    module = "".join(f"def f{n}(x):\n    return x + {n}, '{mark}'\n" for n in range(100)).encode()
    for number in range(20 * size):
        files = {f"p{number}/{name}.py": module for name in ("__init__", *"abcdefghijklmnopqrs")}
        write_wheel(top / f"set/p{number}-1.0-py3-none-any.whl", files)
        source = f'const char *f{number}(void) {{ return "{mark}"; }}\n'
        (top / f"project/src/f{number}.c").write_text(source)
    (top / "requirements.txt").write_text("".join(f"./{it}\n" for it in top.glob("set/*.whl")))
    measure("cc -shared -fPIC in/project/src/f0.c -o in/library.so")
    files = {f"big/m{number}.py": module for number in range(200 * size)}
    library = (top / "library.so").read_bytes()
    files |= {f"big/lib{number}.so": library for number in range(20 * size)}
    write_wheel(top / f"big-1.0-py3-none-{PROFILE}_x86_64.whl", files | {"big/__init__.py": b""})
    (top / "project/pyproject.toml").write_text(
        '[build-system]\nrequires = ["scikit-build-core"]\n'
        'build-backend = "scikit_build_core.build"\n[project]\nname = "made"\nversion = "1.0"\n'
    )
    (top / "project/CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(made C)\nfile(GLOB sources src/*.c)\n"
        "add_library(made SHARED ${sources})\ninstall(TARGETS made DESTINATION made)\n"
    )
    (top / "build.log").write_text(PROGRESS * (150_000 * size) + ERROR)
    (top / "errors.log").write_text(ERROR * (12_000 * size))
    (top / "app.py").write_text("import p0")
    measure(f"{PYTHON} -m venv --without-pip in/venv")
    for wheel in top.glob("**/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(next(top.glob("venv/lib/python*/site-packages")))


def new_inputs(size: int) -> None:
    """Write the inputs in another process, since each child starts with our own peak of memory."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_inputs, size).result()


WHEEL = f"in/big-1.0-py3-none-{PROFILE}_x86_64.whl"
PLAN = f"plan_wheel('in/project', {PROFILE!r})"
# Each command, with the call that does the same. Those that name nothing in `in` have one size.
COMMANDS = {
    f"audit {WHEEL}": f"audit_paths([{WHEEL!r}])",
    f"repair {WHEEL} -o out": f"repair_wheel(Path({WHEEL!r}), Path('out'))",
    f"test {WHEEL} {TARGET}": f"assert smoke_test({WHEEL!r}, {PROFILE!r}).passed",
    f"run {TARGET} --with {WHEEL} -- python -V": (
        f"run_in_sandbox(['python', '-V'], {PROFILE!r}, requirements=[{WHEEL!r}])"
    ),
    f"wheelhouse -r in/requirements.txt {TARGET} -o out": (
        f"make_wheelhouse([], {PROFILE!r}, requirement_files=['in/requirements.txt'], output='out')"
    ),
    f"bundle in/set/*.whl --script in/app.py {TARGET} --as tar -o out": (
        f"bundle_wheels(sorted(Path('in/set').iterdir()), {PROFILE!r}, script=Path('in/app.py'), "
        "archive='tar', output='out')"
    ),
    f"wheel in/project {TARGET} -o out": f"build_wheel('in/project', {PROFILE!r}, output='out')",
    f"build in/project {TARGET} -o out": f"build_library('in/project', {PROFILE!r}, output='out')",
    f"lock in/project {TARGET}": f"lock_inputs([{PLAN}], Path('in/buildkit.lock'))",
    f"fetch in/project {TARGET}": f"fetch_inputs({PLAN})",
    "doctor --python in/venv/bin/python": "examine_environment('in/venv/bin/python')",
    "explain in/build.log": "explain_file(Path('in/build.log'))",
    "explain in/errors.log": "explain_file(Path('in/errors.log'))",
    f"render --profile={PROFILE} -o out": f"render_toolchain({PROFILE!r}, Path('out'))",
    "probe": "probe_machine()",
    "profiles": "list_profiles()",
    "recipes": "list_recipes()",
    "cache": "cache_usage()",
    "--help": "import buildkit",
}


def time_commands(options: argparse.Namespace) -> None:
    def on_new_input(size: int, command: str, worst_code: int) -> Cost:
        new_inputs(size)
        return timed(command, "rm -rf out buildkit.lock", worst_code)()

    for words, call in COMMANDS.items():
        name = words.split()[0]
        if options.command and name not in options.command:
            continue
        command, code = f"{BUILDKIT} {words}", int(name in ("doctor", "explain"))
        used = [each for each in re.findall(r"(\w+)\(", call) if each in buildkit.__all__]
        imports = [f"from buildkit import {each}" for each in used]
        script = "; ".join(["from pathlib import Path", *imports, call])
        function = f"{PYTHON} -c {shlex.quote(script)}"
        on_new_input(1, command, code)  # which fetches what it needs
        print(words)
        for size in (1, 10) if "in/" in words else (1,):
            rounds = [
                {
                    "command": on_new_input(size, command, code),
                    "again": measure(command, code),
                    "function": on_new_input(size, function, 0),
                }
                for _ in range(options.runs)
            ]
            costs = (f"{key} {median([each[key] for each in rounds])}" for key in rounds[0])
            print(f"  size {size}: {'; '.join(costs)}", flush=True)


PARTS = {
    "audit": time_audit,
    "run": time_run,
    "test": time_test,
    "bundle": time_bundle,
    "commands": time_commands,
    "musl": time_musl,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS)[:-1])
    parser.add_argument("--work", type=Path, required=True, metavar="DIR")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--baseline", type=os.path.abspath, help="an earlier release's buildkit")
    parser.add_argument("--wheel", type=lambda it: Path(it).resolve(), action="append", default=[])
    parser.add_argument("--command", action="append", help="time only this one of the commands")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    options.work.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work)
    os.environ["BUILDKIT_HOME"] = str(Path.cwd() / "home")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    adopt_orphans()
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
