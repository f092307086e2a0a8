"""Test jars on the target: a JVM loads each native library, and then runs a program."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit import class_path as nd4j
from buildkit.audit.class_path import ClassPath, binaries_for, is_from_backport
from buildkit.audit.target import Target, profile_target
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.jar import jni_classes
from buildkit.binary.loader import closure
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import read_text
from buildkit.cuda.releases import GPU_DRIVER
from buildkit.java.jdk import Coordinates, compile_java, fetch_jars, own_program
from buildkit.java.jvm import Jvm, get_target_jdk, open_jvm
from buildkit.java.repair import (
    expand_class_path,
    read_class_path,
    unnested,
    unpack_backport_libraries,
    with_manifests_class_paths,
)
from buildkit.recipe.catalog import known_recipes
from buildkit.sandbox.install import split_requests
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.test import DEFAULT_TIMEOUT, SmokeResult, Test, until_failure
from buildkit.target.load import load_profile
from buildkit.target.profile import ProfileRef

RECIPES_TEST = "SmokeTest.java"
"""A test beside a recipe. It runs for every class path that has the classes which it imports."""
LOADER = "LoadLibraries"
_WITHOUT_ITS_LOADER = "  with System.load"
_JAVACPP = "org.bytedeco.javacpp."


def smoke_test_jar(
    jar: Path | str,
    profile: ProfileRef = "host",
    *,
    class_path: Sequence[Path | str] = (),
    script: Path | None = None,
    java: str | Path | None = None,
    requirements: Sequence[str] = (),
    python: str | None = None,
    context: Context | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> SmokeResult:
    """Load the native libraries of `jar` and `class_path` on the target, and run `script`.

    `script` is a Java source file with a main method. `requirements` are further jars, Maven's
    coordinates, or NVIDIA's wheels. A test that fails is a result; bad input raises.
    """
    context, loaded = context or Context(), load_profile(profile)
    target = profile_target(loaded, loaded.name)
    if script and not (script.is_file() and script.suffix.lower() == ".java"):
        raise InputError(f"{script} is not a Java source file.", "A jar's test is NAME.java.")
    named, packages = _split_requirements(context, requirements, target)
    given = [Path(jar), *expand_class_path(class_path), *named]
    with context.scratch() as scratch:
        entries = unnested(with_manifests_class_paths(given), scratch)
        jars = read_class_path(entries)
        libraries = _native_libraries(jars, target)
        if not (libraries or script):
            raise InputError(
                f"{jar} and its class path have no native library for Linux.",
                "Add the jars that have them with --class-path, or give a test with --script.",
            )
        jdk, loader = get_target_jdk(context, loaded, java), own_program(context, LOADER)
        (added := scratch / "library-path").mkdir()
        unpack_backport_libraries(jars, target, added)
        wheels, named_packages = split_requests(packages)
        with open_jvm(context, loaded, jdk, python, wheels, named_packages, added) as jvm:
            context.step(f"Testing {Path(jar).name}", phase="testing")
            lines, remarks = _loading_plan(libraries, ClassPath(jars))
            (jvm.workdir / "libraries").write_text("".join(lines), "utf-8")
            programs = []
            for source in [script] if script else _recipe_tests(context, ClassPath(jars)):
                if not script and any(each.elf.cuda for each in libraries):
                    remarks.append(f"{source.name} did not run, since the sandbox has no GPU.")
                else:
                    programs.append(_compile(context, jvm, source, entries))
            *shown, loader_inside = jvm.add_to_sandbox([*entries, loader])
            test = JarTest(jvm, shown, loader_inside, programs, remarks)
            result = test.run(context, jvm.sandbox, timeout)
    if result.passed and not programs and _WITHOUT_ITS_LOADER in result.output:
        advice = (
            "The test itself unpacked some libraries; 'buildkit test --script' would try the "
            "jar's own code."
        )
        return replace(result, summary=f"{result.summary} {advice}")
    return result


@dataclass(frozen=True)
class JarTest(Test):
    """Loads the native libraries of a class path in one JVM, and runs each program in another."""

    jvm: Jvm
    class_path: Sequence[str]
    loader: str
    """The folder of the class LoadLibraries. Like the other paths, it is inside the sandbox."""
    programs: Sequence[tuple[str, str]]
    """The folder of classes and the main class of each."""
    remarks: Sequence[str]
    """Sentences to add to the output."""

    def attempt(self, context: Context, sandbox: Sandbox, timeout: float) -> SmokeResult:
        finished = until_failure(self._runs(replace(self.jvm, sandbox=sandbox), timeout))
        output = finished.output + "".join(f"{each}\n" for each in self.remarks)
        return self.judge(replace(finished, output=output), sandbox, timeout)

    def _runs(self, jvm: Jvm, timeout: float) -> Iterator[process.Completed]:
        class_path = self.class_path
        yield jvm.run([*class_path, self.loader], [LOADER, "libraries"], timeout, bind_now=True)
        for classes, main in self.programs:
            yield jvm.run([classes, *class_path], [main], timeout)


def _split_requirements(
    context: Context, requirements: Sequence[str], target: Target
) -> tuple[list[Path], list[str]]:
    """Return the jars that `requirements` name or that Maven brings, and the Python packages."""
    files = [each for each in requirements if each.lower().endswith(".jar")]
    named = [each for each in requirements if re.fullmatch(r"[^/]+:[^/]+", each)]
    platform, wanted = nd4j.platform_name(target.arch), list(map(Coordinates.parse, named))
    fetched = fetch_jars(context, wanted, platform) if wanted else []
    return [*map(Path, files), *fetched], [e for e in requirements if e not in (*files, *named)]


def _native_libraries(jars: Sequence[Artifact], target: Target) -> list[Binary]:
    """Return the jars' libraries for the target. Of two with one path, Java finds the first."""
    found: dict[str, Binary] = {}
    for jar in jars:
        for each in binaries_for(jar, target, jars):
            if each.elf.kind == "library" and "!/" not in each.path and not is_from_backport(each):
                found.setdefault(each.path, each)
    return list(found.values())


def _loading_plan(libraries: Sequence[Binary], jars: ClassPath) -> tuple[list[str], list[str]]:
    """Return the lines that tell LoadLibraries what to load, and remarks for the user."""
    needed = {name for each in libraries for name in each.elf.needed}
    lines, remarks = [], []
    for library in libraries:
        classes = Counter(jni_classes(library.elf.exports))
        if not (classes or needed.isdisjoint({library.name, library.elf.soname})):
            continue  # it comes with the library that needs it
        order = _dependencies_first(library, libraries)
        if any(GPU_DRIVER.fullmatch(name) for each in order for name in each.elf.needed):
            remarks.append(f"{library.path} was not loaded, since it needs NVIDIA's driver.")
        elif jars.is_optional(library):
            remarks.append(f"{library.path} was not loaded, since ND4J starts without it.")
        else:
            # Each library that JavaCPP makes has the methods of JavaCPP's own classes too.
            ranked = sorted(classes, key=lambda it: (it.startswith(_JAVACPP), -classes[it]))
            owner = ranked[0] if ranked else ""
            if owner and library in jars.jars[0].binaries and not jars.find_class(owner):
                remarks.append(f"{owner} is not on the class path. Add its jar with --class-path.")
            lines.append("\t".join([owner, *(each.path for each in order)]) + "\n")
    return lines, remarks


def _dependencies_first(library: Binary, libraries: Sequence[Binary]) -> list[Binary]:
    """Return `library` and those of `libraries` that it needs, in an order in which they load."""

    def nearest(name: str, requester: Binary) -> Binary | None:
        copies = [each for each in libraries if name in (each.name, each.elf.soname)]
        return max(copies, key=lambda each: each.folder == requester.folder, default=None)

    # A library needs more in all than any of its dependencies does.
    needed = reversed(closure([library], nearest))
    return sorted(needed, key=lambda each: len(closure([each], nearest)))


def _recipe_tests(context: Context, jars: ClassPath) -> Iterator[Path]:
    """Yield the Java test of each recipe whose imports are all on the class path."""
    for recipe in known_recipes(context.recipes).values():
        if (source := recipe.with_name(RECIPES_TEST)).is_file():
            imported = re.findall(r"(?m)^import (?!java\.)([\w.]+);", read_text(source))
            if all(map(jars.find_class, imported)):
                yield source


def _compile(context: Context, jvm: Jvm, source: Path, entries: Sequence[Path]) -> tuple[str, str]:
    """Compile a test, and return its folder of classes in the sandbox and its main class.

    It is compiled outside, since the target's Java may be a JRE, or run under qemu.
    """
    text = read_text(source)
    code = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", text)
    package = re.search(r"(?m)^\s*package\s+([\w.]+)", code)
    main = re.search(r"(?m)^public\s[\w\s]*?class\s+(\w+)", code) or re.search(
        r"class\s+(\w+)", code
    )
    name = main[1] if main else source.stem
    with context.scratch() as scratch:
        (copy := scratch / f"{name}.java").write_text(text, "utf-8")
        (classes := scratch / "classes").mkdir()
        absolute = [each.absolute() for each in entries]
        if not (compiled := compile_java(context, copy, absolute, jvm.version, classes)).ok:
            raise InputError(
                f"{source} does not compile:\n{compiled.tail().replace(f'{scratch}{os.sep}', '')}",
                "Correct it, or add the jars that it needs with --class-path.",
            )
        return jvm.add_to_sandbox([classes])[0], f"{package[1]}.{name}" if package else name
