"""What pip, uv, setuptools, Cython and auditwheel complain of."""

from buildkit.explain.pattern import PATH, ErrorPattern

_REQUIREMENT = r"(?P<requirement>[\w.\[\],<>=!~*+-]*[\w*\]])"
_CANNOT_REPAIR = r"cannot repair '(?P<file>[^']+)' to '(?P<tag>\w+)' ABI because"
_FOR_THE_TAG = "build it with buildkit wheel SOURCE and the --profile of that tag"
_BUILD_TOOLS = (
    r"(?P<name>Cython|numpy|setuptools\w*|wheel|pybind11|skbuild|scikit_build_core|mesonpy|maturin"
    r"|torch|cffi|versioneer|packaging)"
)

PATTERNS = (
    ErrorPattern(
        "wrong-tag",
        rf"(?P<file>{PATH}) is not a supported wheel on this platform",
        "its tags name another Python, processor or libc than this machine's",
        "run buildkit probe > target.toml there, then buildkit audit {file} --profile target.toml",
    ),
    ErrorPattern(
        "wrong-tag",
        r"has an unsupported platform tag 'linux_",
        "the index takes no wheel whose tag is plain linux",
        "run buildkit repair WHEEL, which bundles its libraries and gives it its true tag",
    ),
    ErrorPattern(
        "no-release",
        f"No matching distribution found for {_REQUIREMENT}",
        "the index has no release of {requirement} that suits this Python and platform",
        "check the name and the index; if it has wheels only for other platforms, build it with "
        "buildkit wheel {requirement}",
        follows=("download-failed",),
    ),
    ErrorPattern(
        "no-release",
        r"no wheels with a matching (?:platform|Python \w+) tag"
        r"|doesn't have a source distribution or wheel for the current platform",
        "a package has wheels only for other platforms or Pythons",
        "pin a release that has one, or build it with buildkit wheel NAME",
    ),
    ErrorPattern(
        "no-release",
        r"Package '(?P<name>[\w.-]+)' requires a different Python",
        "that release of {name} does not support this Python",
        "use another Python, or another release",
    ),
    ErrorPattern(
        "no-release",
        "ResolutionImpossible|No solution found when resolving",
        "the requirements contradict each other, or the platform",
        "loosen the pins that the message names",
        follows=("no-release",),
    ),
    ErrorPattern(
        "build-setup",
        "error: externally-managed-environment",
        "this Python belongs to the system's package manager",
        "make a virtual environment with python3 -m venv, and install there",
    ),
    *(
        ErrorPattern(
            "build-setup",
            rf"No module named '?{_BUILD_TOOLS}(?![\w.])",
            "the build imports {name}, and its environment does not have it",
            "list it in build-system.requires; or install it, and pass pip --no-build-isolation",
            alongside=sign,
        )
        for sign in ("setup.py", "_in_process.py", "build_meta.py")
    ),
    ErrorPattern(
        "build-setup",
        r"BackendUnavailable: Cannot import|invalid command 'bdist_wheel'"
        r"|Backend '[\w.:]+' is not available",
        "the project's build backend is missing from the build's environment, or too old",
        "list it in build-system.requires; without build isolation, install or upgrade it first",
    ),
    ErrorPattern(
        "outdated-source",
        r"No module named '?(?:(?:numpy\.)?distutils|imp\b|pkg_resources)"
        r"|'pkgutil' has no attribute 'ImpImporter'|has no attribute 'SafeConfigParser'",
        "the project uses a module that Python 3.12, or a current setuptools, no longer has",
        "use a newer release of it, or Python 3.11; for distutils and pkg_resources, installing "
        "'setuptools<81' may do",
    ),
    ErrorPattern(
        "outdated-source",
        r"use_2to3 is invalid|Invalid dash-separated key|setuptools\.command\.test'"
        r"|cannot import name '\w+' from 'setuptools|'extras_require' must be a dictionary",
        "the project's setup is written for an older setuptools",
        "build a newer release, or pin the setuptools of its time in build-system.requires",
    ),
    ErrorPattern(
        "build-setup",
        r"invalid pyproject\.toml config|configuration error: 'project\.license'",
        "setuptools refuses pyproject.toml; before 77, it does not know a licence as a string",
        "correct the key that it names, or require a newer setuptools",
    ),
    ErrorPattern(
        "build-setup",
        "Multiple top-level (?:packages|modules) discovered",
        "setuptools will not guess which folders make up the package",
        "list them under [tool.setuptools] packages, or move them into src/",
    ),
    ErrorPattern(
        "incomplete-source",
        r"scm was unable to detect version|Error getting the version from source 'vcs'",
        "the version comes from git's tags, and this tree has none",
        "build from a clone or an sdist, not from an archive of the repository; or set "
        "SETUPTOOLS_SCM_PRETEND_VERSION",
    ),
    ErrorPattern(
        "outdated-source",
        r"Exception values are incompatible|Suggest adding 'noexcept'"
        r"|(?:Error: |attribute ')cython_sources|undeclared name not builtin: (?:long|unicode)"
        r"|'(?:int|long|float)_t' is not a type identifier",
        "the source is written for an older Cython, or for an older NumPy's declarations",
        "build a newer release, or pin the Cython of its time (such as 'Cython<3') in "
        "build-system.requires",
    ),
    ErrorPattern(
        "build-setup",
        r"'(?P<file>[^']+\.pxd)' not found",
        "is not on Cython's include path",
        "list the package that has it in build-system.requires; or add its folder to include_path",
    ),
    ErrorPattern(
        "glibc-too-new",
        f"{_CANNOT_REPAIR} of the presence of too-recent",
        "needs a newer glibc or libstdc++ than {tag} allows",
        f"buildkit audit {{file}} names the symbols; {_FOR_THE_TAG}",
    ),
    ErrorPattern(
        "cpu-level",
        f"{_CANNOT_REPAIR} it depends on unsupported ISA",
        "needs instructions beyond the x86-64 that {tag} stands for",
        f"drop -march from its flags, or {_FOR_THE_TAG}",
    ),
    ErrorPattern(
        "private-version",
        f"{_CANNOT_REPAIR} it depends on black-listed",
        "uses symbols that only some distributions' libraries export",
        "bundle that library, or link it statically; buildkit audit {file} names them",
    ),
    ErrorPattern(
        "glibc-too-new",
        r"is not manylinux\w* compliant|Error ensuring manylinux\w* compliance",
        "maturin found that the wheel needs more than its tag allows",
        _FOR_THE_TAG,
    ),
    ErrorPattern(
        "missing-library",
        r"because required library '?(?P<library>[\w.+-]+)'? could not be located",
        "the wheel needs {library}, and the tool that repairs it cannot find that",
        "put its folder on LD_LIBRARY_PATH while repairing; exclude it if the target supplies it",
    ),
    ErrorPattern(
        "wrong-tag",
        r"does not look like a platform wheel|pure Python wheel was generated",
        "the wheel has no compiled file in it: nothing was built, or it was not packed",
        "see that the extension is built and installed; a pure wheel needs no repair",
    ),
    ErrorPattern(
        "wrong-tag",
        "in purelib folder",
        "the wheel has shared libraries, but says that it is pure Python",
        "declare the extension to the backend; in setuptools, have has_ext_modules return True",
    ),
    ErrorPattern(
        "wrong-tag",
        r"can't repair wheel \S+ with \w+ (?:architecture|libc) to a wheel targeting"
        r"|--plat: invalid choice",
        "the tag that was asked for is not of the wheel's, or this machine's, processor and libc",
        "buildkit repair WHEEL finds the true tag, on any machine",
    ),
    ErrorPattern(
        "build-setup",
        r"auditwheel repair requires patchelf",
        "patchelf is too old for auditwheel",
        "pip install --upgrade patchelf",
    ),
)
