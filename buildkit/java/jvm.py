"""Install a JVM in the target's sandbox, such that JNI libraries cannot use the JVM's own."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement

from buildkit.binary.elf import read_elf_tables
from buildkit.binary.loader import closure, find_library
from buildkit.binary.wheel import Wheel
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import inside, link_file, link_tree
from buildkit.java.jdk import QUICK_START, Jdk, get_jdk
from buildkit.sandbox.sandbox import Sandbox, add_packages, open_empty_sandbox
from buildkit.sandbox.system import patch_program
from buildkit.target.profile import Profile
from buildkit.toolchain.python import choose_python

_CXX_RUNTIME = ("libstdc++.so.6", "libgcc_s.so.1")
_LIBRARY_PATH = "library-path"
_NOT_FOR_RUNNING = shutil.ignore_patterns("jmods", "legal", "man", "src.zip", "include", "docs")


@dataclass(frozen=True)
class Jvm:
    """A sandbox with Java in it."""

    sandbox: Sandbox
    version: int
    workdir: Path

    def add_to_sandbox(self, entries: Sequence[Path]) -> list[str]:
        """Make jars and folders of classes readable inside, and return their paths there."""
        shown = []
        for entry in entries:
            (folder := self.sandbox.prefix / "class-path").mkdir(exist_ok=True)
            # JavaCPP names its cache after the jar, so each keeps its name where it can. The
            # sandbox has no locale, without which Java opens only names in ASCII.
            name = re.sub(r"[^\w.+-]", "_", entry.name, flags=re.ASCII)
            (place := folder / str(len(list(folder.iterdir()))) / name).parent.mkdir()
            (link_tree if entry.is_dir() else link_file)(entry, place)
            shown.append(str(self.sandbox.prefix_inside / place.relative_to(self.sandbox.prefix)))
        return shown

    def run(
        self,
        class_path: Sequence[str],
        arguments: Sequence[str],
        timeout: float,
        *,
        bind_now: bool = False,
    ) -> process.Completed:
        """Run Java. With `bind_now`, a library that lacks a function fails when it is loaded."""
        sandbox = self.sandbox
        temporary = sandbox.temporary_inside
        argv = [str(sandbox.prefix_inside / "jvm/bin/java"), *QUICK_START, "-Dfile.encoding=UTF-8"]
        argv += [f"-Duser.home={temporary}", f"-Djava.io.tmpdir={temporary}"]
        argv += ["-cp", os.pathsep.join(class_path), *arguments]
        # NVIDIA's wheels stand for the toolkit that the target has installed.
        toolkit = sandbox.prefix.glob("lib/python*/site-packages/nvidia/*/lib")
        outside = (*sandbox.prefix.glob(_LIBRARY_PATH), *toolkit)
        folders = [sandbox.prefix_inside / each.relative_to(sandbox.prefix) for each in outside]
        variables = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))} if folders else {}
        variables |= {"LD_BIND_NOW": "1"} if bind_now else {}
        return sandbox.run(argv, self.workdir, variables=variables, timeout=timeout)


def get_target_jdk(context: Context, profile: Profile, java: str | Path | None) -> Jdk:
    """Return a JDK that runs on the target: that version, or the one in that folder."""
    if profile.libc.kind == "musl" and str(java or "0").isdigit():
        raise UnavailableError(
            "conda-forge has no JVM for musl.",
            "Copy the target's JDK or JRE to this machine, and name its folder with --java.",
        )
    jdk = get_jdk(context, java, profile.arch)
    launcher = read_elf_tables(jdk.home / "bin/java")
    if (launcher.machine, launcher.libc) != (profile.arch, profile.libc.kind):
        raise InputError(
            f"The Java in {jdk.home} is for {launcher.machine} with {launcher.libc}, and profile "
            f"'{profile.name}' has {profile.arch} with {profile.libc.kind}.",
            "Name the target's own with --java.",
        )
    return jdk


@contextmanager
def open_jvm(
    context: Context,
    profile: Profile,
    jdk: Jdk,
    python: str | None = None,
    wheels: Sequence[Wheel] = (),
    requirements: Sequence[Requirement] = (),
    library_path: Path | None = None,
) -> Iterator[Jvm]:
    """Assemble a sandbox with `jdk`, and with the files in `library_path` on LD_LIBRARY_PATH.

    `wheels` and `requirements` may bring NVIDIA's libraries.
    """
    python = choose_python(profile, python)
    with open_empty_sandbox(context, profile) as sandbox, context.scratch() as workdir:
        if wheels or requirements:
            add_packages(context, sandbox, python, wheels, requirements)
        if library_path and any(library_path.iterdir()):
            link_tree(library_path, sandbox.prefix / _LIBRARY_PATH)
        _install_jdk(jdk, sandbox, sandbox.prefix / "jvm")
        jvm = Jvm(replace(sandbox, runtime=f"Java {jdk.version}"), jdk.version, workdir)
        if not (started := jvm.run(["."], ["-version"], timeout=120)).ok:
            raise UnavailableError(
                f"Java {jdk.version} does not start on {profile.name}:\n{started.tail(5)}",
                "Name another version with --java, or the folder of the target's own.",
            )
        yield jvm


def _install_jdk(jdk: Jdk, sandbox: Sandbox, home: Path) -> None:
    def link(source: str, destination: str) -> None:
        if Path(source).exists():  # a distribution's JDK has links to packages that may be absent
            link_file(Path(source), Path(destination))

    shutil.copytree(
        jdk.home, home, ignore=_NOT_FOR_RUNNING, copy_function=link, ignore_dangling_symlinks=True
    )
    _patch_copy(home / "bin/java", "--set-interpreter", sandbox.loader)
    if jdk.prefix:
        _rename_cxx_runtime(jdk.prefix / "lib", home, sandbox)


def _rename_cxx_runtime(jdk_libdir: Path, home: Path, sandbox: Sandbox) -> None:
    """Give the JDK its own C++ runtime under another name, where the target's is too old for it.

    Under its usual name, that runtime would hide from the test all that the target's lacks.
    """
    folders = sandbox.prefix / _LIBRARY_PATH, inside(sandbox.system.root, sandbox.system.libdir)
    target_versions = {
        name: read_elf_tables(file).versions_defined
        for name in _CXX_RUNTIME
        if (file := find_library(name, folders))
    }

    def private_copy(name: str, library: Path) -> Path | None:
        needs = {need.version for need in read_elf_tables(library).needs_by_library.get(name, ())}
        if name in target_versions and needs.issubset(target_versions[name]):
            return None
        if not (copy := home / f"lib/jdk-{name}").exists():
            link_file(jdk_libdir / name, copy)
            _patch_copy(copy, "--set-soname", copy.name)
        _patch_copy(library, "--replace-needed", name, copy.name)
        return copy

    closure(list(home.rglob("lib*.so")), private_copy, skip=lambda name: name not in _CXX_RUNTIME)


def _patch_copy(file: Path, *change: str) -> None:
    """Replace a hard link by a copy, so that the original stays as it is, and patch that."""
    shutil.copy(file, copy := file.with_name(f"{file.name}.copy"))
    patch_program(copy.replace(file), *change)
