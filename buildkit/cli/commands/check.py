"""The commands that examine what exists: binaries, logs, environments and machines."""

import gc
import json
import shlex
import shutil
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from buildkit.cli import options
from buildkit.cli.options import ComputeOption, Format, FormatOption, joined, option
from buildkit.cli.output import print_json, print_result, print_text, reporting_context
from buildkit.core.errors import CheckFailedError, InputError

EXAMPLES = """
    buildkit audit dist/*.whl --profile manylinux_2_17
    buildkit repair lightgbm-*.whl --profile manylinux_2_28 -o dist
    buildkit explain traceback.txt
    buildkit doctor --python .venv/bin/python
    buildkit probe > target.toml
    buildkit probe --image image.tar > target.toml
"""


class ReportFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    SARIF = "sarif"


TargetOption = Annotated[
    str | None,
    option(
        "--profile NAME|FILE", "Default: the wheel's tags.", autocompletion=options.complete_profile
    ),
]
ProvidedOption = Annotated[
    list[str] | None, option("--provided SONAME", "A library that the target has. Repeatable.")
]
StrictOption = Annotated[bool, option("--strict", "Fail on warnings too.")]


def audit_command(
    paths: Annotated[list[Path], option("PATH...", "Wheels, jars, folders or ELF files.")],
    profile: TargetOption = None,
    compute: ComputeOption = None,
    python: Annotated[
        str | None, option("--python VERSION", "With --profile, in place of its Python.")
    ] = None,
    provided: ProvidedOption = None,
    ignore: Annotated[
        list[str] | None, option("--ignore RULE", "Drop a rule's findings. Repeatable.")
    ] = None,
    strict: StrictOption = False,
    tree: Annotated[bool, option("--tree", "Show the dependency graph.")] = False,
    output_format: Annotated[
        ReportFormat, option("--format", "How to print the report.", case_sensitive=False)
    ] = ReportFormat.TEXT,
) -> None:
    """Say if binaries will load on the target, running nothing."""
    from buildkit.audit import audit_paths
    from buildkit.audit.report import format_sarif, format_text

    gc.freeze()  # so the collector skips all that was imported, during the audit and at exit
    report = audit_paths(
        paths,
        profile=profile,
        provided=provided or (),
        ignore=ignore or (),
        compute=joined(compute),
        python=python,
    )
    if output_format is ReportFormat.JSON:
        print_json(**report.to_json())
    elif output_format is ReportFormat.SARIF:
        typer.echo(json.dumps(format_sarif(report), indent=2))
    else:
        print_text(format_text(report, strict=strict, tree=tree))
    if not all(artifact.passes(strict=strict) for artifact in report.artifacts):
        raise typer.Exit(CheckFailedError.exit_code)


def repair_command(
    file: Annotated[Path, option("FILE", "A wheel or jar. It is left as it is.")],
    profile: TargetOption = None,
    compute: ComputeOption = None,
    library_dirs: Annotated[
        list[Path] | None,
        option(
            "-L --library-dir DIR",
            "Where to find libraries to bundle, in place of this machine's. Repeatable.",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    provided: ProvidedOption = None,
    class_path: options.ClassPathOption = None,
    no_backport: Annotated[
        bool, option("--no-backport", "Refuse binaries for a newer glibc than the profile's.")
    ] = False,
    output: options.OutputOption = options.DEFAULT_OUTPUT,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Backport a wheel or jar, bundle its libraries, fix rpaths."""
    from buildkit.audit.report import escape_unprintable, format_text
    from buildkit.java.repair import is_jar, repair_jar
    from buildkit.repair.plan import host_library_dirs
    from buildkit.repair.wheel import repair_wheel

    how: dict[str, Any] = {
        "profile": profile,
        "library_dirs": library_dirs or host_library_dirs(),
        "provided": provided or (),
        "compute": joined(compute),
        "backport": not no_backport,
    }
    notes: list[str] = []
    if is_jar(file):
        jar = repair_jar(file, output, class_path=class_path or (), **how)
        written, report, changes = {"jar": jar.jar}, jar.report, jar.changes
        if jar.library_path:
            written["library_path"] = jar.library_path
    elif class_path:
        raise InputError(f"{file} is no jar.", "Leave out --class-path.")
    else:
        wheel = repair_wheel(file, output, **how)
        written, report, changes = {"wheel": wheel.wheel}, wheel.report, wheel.changes
        if wheel.runtime:
            written["runtime"] = wheel.runtime
            folder = shlex.quote(str(wheel.runtime.parent))
            notes = [
                f"  Wrote {wheel.runtime}, which it requires: install with --find-links {folder}"
            ]
    lines = [format_text(report), *(f"  Changed {escape_unprintable(it)}" for it in changes)]
    lines += notes
    print_result(output_format, "\n".join(lines), **report.to_json(), **written, changes=changes)


def explain_command(
    log: Annotated[str, option("FILE", "A traceback or log; - is standard input.")],
    strict: StrictOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Give the cause and the fix of the errors in a log."""
    from buildkit.explain import explain_file
    from buildkit.explain.match import format_findings

    if log == "-" and not sys.stdin:
        raise InputError("Standard input is closed.", "Name a file that holds the error.")
    findings = explain_file(sys.stdin.buffer if log == "-" else log)
    text = format_findings(findings) or "No error that buildkit knows is in this text."
    print_result(output_format, text, findings=[each.to_json() for each in findings])
    failing = ("error", "warning") if strict else ("error",)
    if any(each.severity in failing for each in findings):
        raise typer.Exit(CheckFailedError.exit_code)


def _not_empty(python: str | None) -> str | None:
    """Refuse an empty --python, so that an unset shell variable does not mean the default."""
    if python == "":
        raise InputError("--python is empty.", "Name a Python executable, or leave it out.")
    return python


DaskOption = Annotated[
    str | None, option("--dask ADDRESS|FILE", "A Dask scheduler, or its scheduler file.")
]
PythonOption = Annotated[
    str | None, option("--python EXE", "Default: python3 on PATH.", callback=_not_empty)
]
TimeoutOption = Annotated[
    int, option("--timeout SECONDS", "Limit for each machine.", min=1, max=86400)
]


def doctor_command(
    python: PythonOption = None,
    dask: DaskOption = None,
    packages: Annotated[
        list[str] | None,
        option(
            "--package NAME|FILE",
            "Also examine this distribution, or use this doctor.toml. Repeatable.",
        ),
    ] = None,
    timeout: TimeoutOption = 60,
    strict: StrictOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Check an environment or a Dask cluster, changing nothing."""
    from buildkit.doctor import examine_cluster, examine_environment
    from buildkit.doctor.report import format_examination

    python = python or shutil.which("python3")
    if dask is None:
        result = examine_environment(python, packages=packages or (), timeout=timeout)
    else:
        result = examine_cluster(dask, python=python, packages=packages or (), timeout=timeout)
    print_result(output_format, format_examination(result, strict=strict), **result.to_json())
    if not result.passes(strict=strict):
        raise typer.Exit(CheckFailedError.exit_code)


def probe_command(
    files: Annotated[
        list[str] | None, option("[FILE]...", "Merge these earlier probes instead.")
    ] = None,
    script: Annotated[bool, option("--script", "Print the probe as a POSIX shell script.")] = False,
    root: Annotated[Path | None, option("--root DIR", "Read this root file system.")] = None,
    image: Annotated[
        Path | None, option("--image FILE", "Read what Docker, podman or buildah saved.")
    ] = None,
    dask: DaskOption = None,
    python: PythonOption = None,
    timeout: TimeoutOption = 60,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Describe this machine, a cluster or an image as a profile."""
    from buildkit.probe.machine import format_profile, merge_profiles, probe_machine, probe_script

    given: dict[str, object] = {"FILE": files, "--script": script, "--dask": dask is not None}
    given |= {"--root": root, "--image": image} if root or image else {"--python": python}
    if len(modes := [name for name, value in given.items() if value]) > 1:
        raise InputError(f"{' and '.join(modes)} do not go together.", "Use one of them.")
    if script:
        typer.echo(probe_script(), nl=False)
        return
    failed = {}
    with reporting_context(bar=False) as context:
        if dask is not None:
            from buildkit.doctor import probe_cluster

            cluster = probe_cluster(dask, timeout=timeout, context=context)
            profile, failed = cluster.profile, cluster.failed
        elif place := root or image:
            from buildkit.probe.from_files import probe_image, probe_root

            profile = (probe_root if root else probe_image)(place, python, context=context)
        elif files:
            profile = merge_profiles(files, context=context)
        else:
            profile = probe_machine(python, timeout=timeout, context=context)
    text = format_profile(profile).rstrip()
    print_result(output_format, text, profile=profile.model_dump(mode="json"), failed=failed)
    if failed:
        raise typer.Exit(CheckFailedError.exit_code)
