"""A JVM in the target's sandbox, which lends none of its own libraries to what it loads."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from buildkit.binary.elf import facts_of
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import inside, link_file, link_tree
from buildkit.java.jdk import QUICK_START, Jdk, get_jdk
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.system import patch_program, site_packages
from buildkit.sandbox.wheels import Wheel
from buildkit.target.profile import Profile
from buildkit.toolchain.python import choose_python

_RUNTIMES = ("libstdc++.so.6", "libgcc_s.so.1")
_NOT_FOR_RUNNING = shutil.ignore_patterns("jmods", "legal", "man", "src.zip", "include", "docs")


@dataclass(frozen=True)
class Jvm:
    sandbox: Sandbox
    version: int
    workdir: Path

    def show(self, entries: Sequence[Path]) -> list[str]:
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
        temporary = sandbox.temporary if sandbox.weak_loader else "/tmp"
        argv = [str(sandbox.prefix_inside / "jvm/bin/java"), *QUICK_START, "-Dfile.encoding=UTF-8"]
        argv += [f"-Duser.home={temporary}", f"-Djava.io.tmpdir={temporary}"]
        argv += ["-cp", os.pathsep.join(class_path), *arguments]
        # NVIDIA's wheels stand for the toolkit that the target has installed.
        toolkit = site_packages(sandbox.prefix, sandbox.python).glob("nvidia/*/lib")
        folders = [sandbox.prefix_inside / each.relative_to(sandbox.prefix) for each in toolkit]
        variables = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))} if folders else {}
        variables |= {"LD_BIND_NOW": "1"} if bind_now else {}
        with sandbox.invocation(argv, self.workdir, "/test", variables) as (command, env, fds):
            return process.run(command, env=env, cwd=self.workdir, pass_fds=fds, timeout=timeout)


def get_target_jdk(context: Context, profile: Profile, java: str | Path | None) -> Jdk:
    if profile.libc.kind == "musl" and str(java or "0").isdigit():
        raise UnavailableError(
            "conda-forge has no JVM for musl.",
            "Copy the target's JDK or JRE to this machine, and name its folder with --java.",
        )
    jdk = get_jdk(context, java, profile.arch)
    launcher = facts_of(jdk.home / "bin/java")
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
) -> Iterator[Jvm]:
    """`wheels` and `requirements` may bring NVIDIA's libraries."""
    with (
        open_sandbox(context, profile, choose_python(profile, python), wheels, requirements) as box,
        context.scratch() as workdir,
    ):
        _install(jdk, box, box.prefix / "jvm")
        jvm = Jvm(box, jdk.version, workdir)
        if not (started := jvm.run(["."], ["-version"], timeout=120)).ok:
            raise UnavailableError(
                f"Java {jdk.version} does not start on {profile.name}:\n{started.tail(5)}",
                "Name another version with --java, or the folder of the target's own.",
            )
        yield jvm


def _install(jdk: Jdk, sandbox: Sandbox, home: Path) -> None:
    def link(source: str, destination: str) -> None:
        if Path(source).exists():  # a distribution's JDK has links to packages that may be absent
            link_file(Path(source), Path(destination))

    shutil.copytree(
        jdk.home, home, ignore=_NOT_FOR_RUNNING, copy_function=link, ignore_dangling_symlinks=True
    )
    loader = str(sandbox.weak_loader or sandbox.system.interpreter)
    _patch_copy(home / "bin/java", "--set-interpreter", loader)
    if jdk.prefix:
        _keep_runtimes_private(jdk.prefix / "lib", home, sandbox)


def _keep_runtimes_private(theirs: Path, home: Path, sandbox: Sandbox) -> None:
    """Parts of conda-forge's JDK need a newer C++ runtime than an old target has.

    Under its own name, that would hide from the test all that the target's runtime lacks.
    """
    targets = inside(sandbox.system.root, sandbox.system.libdir)
    has = {n: facts_of(targets / n).versions_defined for n in _RUNTIMES if (targets / n).is_file()}
    pending = list(home.rglob("lib*.so"))
    while pending:
        facts = facts_of(library := pending.pop())
        for name in set(_RUNTIMES).intersection(facts.needed):
            needs = {need.version for need in facts.needs_by_library.get(name, ())}
            if name in has and needs.issubset(has[name]):
                continue
            if not (copy := home / f"lib/jdk-{name}").exists():
                link_file(theirs / name, copy)
                _patch_copy(copy, "--set-soname", copy.name)
                pending.append(copy)
            _patch_copy(library, "--replace-needed", name, copy.name)


def _patch_copy(file: Path, *change: str) -> None:
    """The file is a hard link to the original."""
    shutil.copy(file, copy := file.with_name(f"{file.name}.copy"))
    patch_program(copy.replace(file), *change)
