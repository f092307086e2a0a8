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
        "A native library does not load, or a package does not import.",
        "run buildkit doctor there, or buildkit audit on the wheel or jar",
    ),
    Rule(
        "missing-extension",
        "error",
        "A package lacks its compiled module, or has it only for another Python.",
        "leave the project's source folder, which hides the installed package; or install the "
        "package again with this very Python, as in python -m pip install --force-reinstall",
    ),
    Rule(
        "python-abi",
        "error",
        "A module was compiled for another version or build of Python.",
        "install it with the Python that runs it, or rebuild it with that --python",
    ),
    Rule(
        "init-function",
        "error",
        "An extension module's init function does not match its file's name.",
        "give the module the same name in its source as in the build files",
    ),
    Rule(
        "library-too-old",
        "error",
        "The copy of a library that loads is not the one that a binary was linked against.",
        "take the other copy off LD_LIBRARY_PATH, or upgrade it",
    ),
    Rule(
        "shadowed-library",
        "error",
        "Another copy of a library loads in place of the one that a package brings.",
        "take that copy off the loader's path",
    ),
    Rule(
        "noexec-mount",
        "error",
        "A library lies on a file system that forbids running code.",
        "move it to a file system that is not mounted noexec",
    ),
    Rule(
        "forked-runtime",
        "error",
        "A process forked after it had started a runtime that does not survive a fork.",
        "start processes with multiprocessing's spawn or forkserver method",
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
        "compiler-version",
        "error",
        "The compiler is too old, or too strict, for the source or its flags.",
        "choose another with a profile's compiler.version",
    ),
    Rule(
        "outdated-source",
        "error",
        "The source uses what this Python, NumPy, Cython or setuptools no longer has.",
        "build a newer release of the project, or build for an older --python",
    ),
    Rule(
        "incomplete-source",
        "error",
        "The source tree lacks files, submodules or its version.",
        "build from a git clone with its tags, after git submodule update --init --recursive",
    ),
    Rule(
        "not-pic",
        "error",
        "Code that is not position-independent is linked into a shared library.",
        "rebuild it with -fPIC (in CMake, -D CMAKE_POSITION_INDEPENDENT_CODE=ON), "
        "or link its shared version",
    ),
    Rule(
        "link-failed",
        "error",
        "The linker finds no definition of a symbol, finds two, or cannot use an input.",
        "link the library that defines it, after the objects that use it",
    ),
    Rule(
        "conan-setup",
        "error",
        "Conan's settings, profile or packages do not fit the build.",
        "see the profile with conan profile show",
    ),
    Rule(
        "no-release",
        "error",
        "No release of a package fits the Python, the platform and the other requirements.",
        "loosen the pins, use another Python, or build the package with buildkit wheel",
    ),
    Rule(
        "download-failed",
        "error",
        "A build cannot reach, or does not trust, a server that it downloads from.",
        "check the network, the proxy variables and the mirror",
    ),
    Rule(
        "java-version",
        "error",
        "A class was compiled for a newer Java than the one that runs it.",
        "run a newer Java, or use a release that is built for this one",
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
        "A process has run out of threads, memory, files or disk.",
        "raise the limit; in Occlum, resource_limits in Occlum.json",
    ),
    Rule(
        "no-sgx-device",
        "error",
        "The machine or container has no SGX device.",
        "pass the SGX devices into the container, or build with SGX_MODE=SIM occlum build",
    ),
)

CAUSES = {rule.name: rule for rule in _BEYOND_THE_AUDIT} | RULES


def finding(
    cause: str, file: str, message: str, fix: str | None = None, severity: Severity | None = None
) -> Finding:
    """A finding for any cause in the table, by default with its usual cure and severity."""
    rule = CAUSES[cause]
    return Finding(cause, severity or rule.severity, file, message, fix or rule.cure)
