"""The table of causes: the audit's rules, and what shows only in a log or on a machine."""

from buildkit.audit.catalog import RULES, Rule, Severity
from buildkit.audit.report import Finding

_REINSTALL = "uninstall it with both pip and conda, delete what is left, and install it once"

_BEYOND_THE_AUDIT = (
    Rule(
        "stale-library",
        "error",
        "A native library is not from the same release as the Python package that loads it.",
        "run buildkit doctor there; it names each copy, and the one to delete",
    ),
    Rule(
        "load-failed",
        "error",
        "A native library does not load.",
        "run buildkit doctor there, or buildkit audit on the wheel or jar",
    ),
    Rule("mixed-installers", "warning", "Both pip and conda installed a package.", _REINSTALL),
    Rule("rival-packages", "warning", "Several distributions supply one module.", _REINSTALL),
    Rule("changed-files", "warning", "Files differ from their installer's record.", _REINSTALL),
    Rule(
        "version-conflict",
        "warning",
        "Two packages have versions that are known not to work together.",
        "upgrade the older of the two",
    ),
    Rule(
        "cluster-mismatch",
        "error",
        "The nodes of a cluster have different versions or builds of a package.",
        "install the same wheel on every node, and restart the workers",
    ),
    Rule(
        "node-failed",
        "error",
        "A node of a cluster died or does not answer.",
        "read that node's log with buildkit explain, and restart it",
    ),
    Rule(
        "gpu-architecture",
        "error",
        "The build names a GPU architecture that its tools do not know.",
        "build with buildkit's --compute, or name only architectures from nvcc --list-gpu-arch",
    ),
    Rule(
        "cuda-host-compiler",
        "error",
        "nvcc rejects the host compiler.",
        "name an older one in CMAKE_CUDA_HOST_COMPILER; nvcc ignores CC and CXX. "
        "With --compute, buildkit picks one",
    ),
    Rule(
        "glibc-only-source",
        "error",
        "The source uses a part of glibc that musl lacks.",
        "for dmlc-core, compile with -DDMLC_LOG_STACK_TRACE=0 -DDMLC_USE_FOPEN64=0",
    ),
    Rule(
        "build-setup",
        "error",
        "The build lacks a dependency, or a tool has a version that it does not accept.",
        "install it, or name the one to use",
    ),
    Rule(
        "broken-jar",
        "error",
        "A jar lacks service files, properties, classes or native libraries that it needs.",
        "merge META-INF/services when shading, and neither minimise nor relocate org.nd4j",
    ),
    Rule(
        "resource-limit",
        "error",
        "A process has run out of threads or memory.",
        "raise the limit; in Occlum, resource_limits in Occlum.json",
    ),
    Rule(
        "no-sgx-device",
        "error",
        "The machine or container has no SGX device.",
        "pass the SGX devices into the container, or build with SGX_MODE=SIM occlum build",
    ),
)

CAUSES = RULES | {rule.name: rule for rule in _BEYOND_THE_AUDIT}


def finding(
    cause: str, file: str, message: str, fix: str | None = None, severity: Severity | None = None
) -> Finding:
    """A finding for any cause in the table, by default with its usual cure and severity."""
    rule = CAUSES[cause]
    return Finding(cause, severity or rule.severity, file, message, fix or rule.cure)
