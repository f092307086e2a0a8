"""Keep instructions that the target's CPU lacks out of a build.

A flag such as -mavx2 is right for a file that runs only after a check of the CPU, and wrong for a
whole project. Which it is shows only when every file has been compiled.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from zipfile import ZipFile

from buildkit.builder.drivers import Compiled, Driver, Job
from buildkit.core import process
from buildkit.core.files import remove_tree
from buildkit.target.host import is_cpu_variant
from buildkit.target.policy import target_policy
from buildkit.target.profile import CpuLevel
from buildkit.toolchain import wrappers
from buildkit.toolchain.toolchain import Toolchain

_EXTENSION_MACRO = re.compile(
    r"#define (__(?:S+E\d\w*|AVX\w*|AMX\w*|APX\w*|FMA\d?|F16C|BMI2?|ADX|XOP|TBM|POPCNT|LZCNT|MOVBE"
    r"|V?AES|V?PCLMUL\w*|SHA\d*|GFNI|CRC32|RDRND|RDSEED|RTM)__|__ARM_FEATURE_\w+) "
)
_PROBE = re.compile(r"/(CMakeScratch|CMakeTmp|CompilerId\w+|meson-private|conftest|flag_check)\b")
_CPU_CHECK = re.compile(
    rb"cpuid|CPUID|cpu_supports|cpu_features|cpuinfo|getauxval|_feature_detected"
)
_INCLUDED = (".h", ".hh", ".hpp", ".inc", ".asm", ".rs")
_RAISE_LEVEL = "If every target has these instructions, raise 'cpu' in the profile."


def compile_for_target(driver: Driver, job: Job, output: Path) -> Compiled:
    """Run the driver. If the project has used unsafe CPU flags, run it again without them."""
    context, workspace = job.runner.context, job.workspace
    workspace.build.mkdir(exist_ok=True)
    job = replace(
        job,
        runner=job.runner.with_env(
            {wrappers.CALLS_VARIABLE: str(workspace.build / wrappers.CALLS_FILE)}
        ),
    )
    try:
        compiled = driver.build(job, output)
    finally:  # a folder that was left out may be why it failed
        calls = [
            each
            for each in wrappers.read_calls(workspace.build / wrappers.CALLS_FILE)
            if not _is_probe(each, job)
        ]
        _report_dropped_flags(job, calls)
    if not (unsafe := _unsafe_flags(job, [each for each in calls if each.source], output)):
        return compiled
    context.warn(
        f"The project compiles with {unsafe}, which the target's CPU may lack, and does not "
        f"check the CPU first. Compiling it again without. {_RAISE_LEVEL}"
    )
    for made in (each.output for each in calls if each.output):
        if made.is_relative_to(workspace.folder):
            remove_tree(made)
    workspace.empty(workspace.build.name)
    if rust := job.environment.rust:  # Cargo does not look for the objects of a crate's C
        remove_tree(rust.objects)
    remove_tree(output)
    output.mkdir()
    # nvcc's cache sits outside the wrappers, and would answer with the first attempt.
    namespace = f"{job.runner.env['CCACHE_NAMESPACE']}{unsafe}"
    runner = job.runner.with_env({wrappers.DROP_VARIABLE: unsafe, "CCACHE_NAMESPACE": namespace})
    return driver.build(replace(job, runner=runner), output)


def _is_probe(call: wrappers.CompilerCall, job: Job) -> bool:
    """Return whether the call only tried the compiler out. nvcc's temporary files are real."""
    scratch = job.workspace.folder / "tmp"
    source = call.source or call.output
    if source and source.is_relative_to(scratch) and not source.name.startswith("tmpxft"):
        return True
    return not source or bool(_PROBE.search(f"{call.source} {call.output}"))


def _report_dropped_flags(job: Job, calls: Iterable[wrappers.CompilerCall]) -> None:
    """Tell the user of the flags and folders that the compiler wrappers have left out."""
    context, dropped = job.runner.context, sorted({word for call in calls for word in call.dropped})
    if flags := [each for each in dropped if each.startswith("-")]:
        context.warn(
            f"Leaving out the project's {' '.join(flags)}, which means this machine's CPU and not "
            "the target's. To compile for a newer CPU, set 'cpu' in the profile."
        )
    if folders := [each for each in dropped if each.startswith("/")]:
        context.note(
            f"The project searches {', '.join(folders)}. Those are this machine's and not the "
            "target's, so they are left out."
        )


def _unsafe_flags(job: Job, calls: Sequence[wrappers.CompilerCall], output: Path) -> str:
    """Return the flags above the target's CPU level that no run-time dispatch guards."""
    context, plan, toolchain = job.runner.context, job.plan, job.environment.toolchain
    stated = plan.profile.cpu or plan.recipe.needs.cpu
    level = target_policy(plan.profile.model_copy(update={"cpu": stated})).build_cpu
    flags = sorted({flag for call in calls for flag in call.machine_flags})
    above = _flags_above(toolchain, level, flags)
    everywhere = [flag for flag in flags if all(flag in call.machine_flags for call in calls)]
    if level and not stated:
        tolerated = [flag for flag in everywhere if flag not in above]
        if raised := _flags_above(toolchain, "x86-64", tolerated):
            context.note(f"With {' '.join(raised)}, the wheel needs a CPU of level {level}.")

    unnamed = [call for call in calls if not _is_named_variant(call, job.workspace.folder, level)]
    doubtful = [
        it for it in above if it in everywhere or any(it in c.machine_flags for c in unnamed)
    ]
    if set(doubtful) - set(everywhere) and _checks_cpu(job.workspace.tree, calls, output):
        doubtful = [flag for flag in doubtful if flag in everywhere]
    if kept := [flag for flag in above if flag not in doubtful]:
        count = sum(not call.machine_flags.isdisjoint(kept) for call in calls)
        context.note(
            f"Keeping {' '.join(kept)} on {count} of {len(calls)} files, which the project seems "
            "to choose by the CPU at run time."
        )
    return " ".join(doubtful)


def _is_named_variant(call: wrappers.CompilerCall, top: Path, above: CpuLevel | None) -> bool:
    """Return whether a file's path, such as kernels/avx2.c, shows it to be for certain CPUs."""
    files = filter(None, (call.source, call.output))
    return any(is_cpu_variant(os.path.relpath(each, top), above) for each in files)


def _flags_above(toolchain: Toolchain, level: CpuLevel | None, flags: Sequence[str]) -> list[str]:
    """Return the flags that allow more instructions than the level has, as the compiler tells."""
    compilers = toolchain.real_compilers or toolchain.compilers
    baseline = [f"-march={level}"] if level else []

    def extensions(*more: str) -> set[str]:
        options = [*compilers.flags, *baseline, *more, "-dM", "-E", "-xc", os.devnull]
        return set(_EXTENSION_MACRO.findall(process.run([compilers.cc, *options]).output))

    candidates = [flag for flag in flags if flag not in baseline and not flag.startswith("-mno-")]
    allowed = extensions() if candidates else set()
    return [flag for flag in candidates if extensions(flag) - allowed]


def _checks_cpu(tree: Path, calls: Iterable[wrappers.CompilerCall], output: Path) -> bool:
    """Return whether a compiled file, a header or a packed module asks what the CPU has."""
    included = (each for each in tree.rglob("*") if each.suffix in _INCLUDED)
    files = chain(filter(None, (call.source for call in calls)), included)
    if any(each.is_file() and _CPU_CHECK.search(each.read_bytes()) for each in files):
        return True
    for wheel in output.glob("*.whl"):
        with ZipFile(wheel) as archive:
            modules = (name for name in archive.namelist() if name.endswith(".py"))
            if any(map(_CPU_CHECK.search, map(archive.read, modules))):
                return True
    return False
