"""The functions that error patterns name in `when` and `derive`.

Each takes the facts that a pattern's regex matched. A `when` function says whether the match
counts, and a `derive` function returns more facts for the message and the fix.
"""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from buildkit.audit.class_path import matching_preset
from buildkit.audit.findings import library_table, read_toml
from buildkit.audit.system_libraries import CXX_RUNTIME_PACKAGE, glibc_additions
from buildkit.core.versions import dotted, version_key
from buildkit.cuda.releases import last_cuda_for

Facts = dict[str, str]

_MODULE_SUFFIX = re.compile(r"\.(?:abi3t?|(?:cpython-|pypy|graalpy)[\w-]+)\.so$")
_CLASS_FORMAT_OF_JAVA_0 = 44


# Conditions, for `when`.


def is_shared_library(facts: Facts) -> bool:
    return ".so" in facts["file"]


def is_from_the_loader(facts: Facts) -> bool:
    """Whether a "version not found" is the dynamic loader's. Many programs print those words."""
    return ".so" in facts["library"] or bool(facts["file"])


def is_tagged_module(facts: Facts) -> bool:
    """Whether the file has a module's suffix. A bare lib*.so name is another binary's need."""
    is_needed = "/" not in facts["file"] and facts["file"].startswith("lib")
    return bool(_MODULE_SUFFIX.search(facts["file"])) and not is_needed


def is_untagged_module(facts: Facts) -> bool:
    """Whether the file of an ImportError is a module's path, such as /app/cv2/cv2.so."""
    return bool(re.search(r"/(?!lib)\w+\.so$", facts["file"]))


def is_new_in_glibc(facts: Facts) -> bool:
    return bool(glibc_release(facts)["since"])


def is_not_new_in_glibc(facts: Facts) -> bool:
    return not is_new_in_glibc(facts)


def involves_std_string(facts: Facts) -> bool:
    """Whether a mangled name involves std::string. libstdc++'s own exist in both ABIs."""
    rest, codes = facts["symbol"], ""
    if not re.match(r"_Z(?!(?:T[VTIS])?N?K?S[ts])", rest):
        return False
    # Each identifier follows its length, and may hold any letters.
    while length := re.search(r"(?<![ST\d])\d{1,4}", rest):
        codes += rest[: length.start()] + " "
        rest = rest[length.end() + int(length[0]) :]
    return "Ss" in codes + rest or bool(re.search("St7__cxx11|B5cxx11", facts["symbol"]))


# Missing libraries, headers and programs.


def system_package_hint(facts: Facts) -> Facts:
    """Say how to install a library that the loader cannot find."""
    library = facts["library"]
    known = (how for name, how in _hints()["libraries"].items() if re.match(name, library))
    how = next(known, library_table("split_off").get(library))
    or_else = "; if that file exists, it is for another processor" if "/" in library else ""
    return {"how": f" ({how})" if how else "", "or_else": or_else}


def missing_dependency_hint(facts: Facts) -> Facts:
    """Say how to give a build a library or a header that it cannot find."""
    name, hints = facts.get("name", "").lower(), _hints()["dependencies"]
    return {"hint": next(hint for names, hint in hints.items() if re.fullmatch(names, name))}


def missing_program_hint(facts: Facts) -> Facts:
    """Name the program that a build cannot find, and say how to install it."""
    program = _hints()["compiler_parts"].get(facts["tool"], facts["tool"])
    hints = _hints()["programs"]
    fix = next(hint for names, hint in hints.items() if re.search(names, program.lower()))
    return {"program": program, "fix": fix}


# Missing symbols and symbol versions.


def glibc_release(facts: Facts) -> Facts:
    """Name the release that introduced one of glibc's newer functions. Others get ""."""
    if facts["symbol"].startswith("__isoc23_"):
        return {"since": "2.38"}
    return {"since": dotted(glibc_additions().get(facts["symbol"], ()))}


def loaded_copy(facts: Facts) -> Facts:
    """Name the copy of a library that is too old, and the command that backports or rebuilds."""
    file, commands = facts.get("file", ""), _hints()["rebuild"]
    command = next(command for names, command in commands.items() if re.search(names, file))
    return {
        "copy": facts["library"] or "the copy that loads",
        "rebuild": "run buildkit probe > target.toml on that machine, "
        f"then buildkit {command.format(target='--profile target.toml')}",
    }


def compiler_runtime(facts: Facts) -> Facts:
    """Name the GCC whose runtime has a missing symbol version, and say how to get it."""
    namespace = facts["namespace"].upper()
    gcc = _first_gcc(namespace, facts["version"])
    from_conda = re.search(r"conda|mamba|miniforge|/envs/", facts["library"])
    package = {"GCC": "libgcc", "GOMP": "libgomp"}.get(namespace, "libstdcxx")
    newer = f"GCC {gcc} or later" if gcc else "a newer GCC"
    upgrade = f"put the runtime libraries of {newer} on LD_LIBRARY_PATH"
    if from_conda:
        upgrade = f"run conda install -c conda-forge {package} in that environment"
    elif package == "libstdcxx":
        upgrade += f" (if it is backported already, import {CXX_RUNTIME_PACKAGE} first)"
    return loaded_copy(facts) | {
        "needed": f"{namespace}_{facts['version']}" + (f", first in GCC {gcc}" if gcc else ""),
        "upgrade": upgrade,
    }


def string_abi(facts: Facts) -> Facts:
    """Give the _GLIBCXX_USE_CXX11_ABI that a symbol was compiled with, and the other one."""
    is_new = "cxx11" in facts["symbol"]
    return {"own": str(int(is_new)), "other": str(int(not is_new))}


def origin_on_musl(facts: Facts) -> Facts:
    """Say where a symbol that musl's loader cannot find should have come from."""
    audit = f"run buildkit audit {shlex.quote(facts['file'])}"
    return _origin(facts["symbol"], "; it is ", audit)


def origin_on_glibc(facts: Facts) -> Facts:
    """Say where a symbol that glibc's loader cannot find should have come from."""
    audit = f"run buildkit audit {shlex.quote(facts['file'])}"
    fix = f"{audit}, and rebuild it against the installed libraries"
    return _origin(facts["symbol"], "; it is ", fix)


def origin_when_linking(facts: Facts) -> Facts:
    """Say where a symbol that the linker cannot find should have come from."""
    symbol = facts["symbol"]
    if "[abi:cxx11]" in symbol or "(std::__cxx11::" in symbol:
        fix = "link its library, and compile both with the same -D_GLIBCXX_USE_CXX11_ABI"
        return {"origin": "", "fix": fix}
    fix = "add the source or the library that defines it; a library goes after what uses it"
    return _origin(symbol, ", which is ", fix)


# CUDA and Java.


def cuda_release(facts: Facts) -> Facts:
    """Name the CUDA release of a library. Only the runtime's soname tells it.

    `.11.0` stands for all of CUDA 11.
    """
    runtime = re.fullmatch(r"libcudart\.so\.(\d{1,2})(\.\d+)?[\d.]*", facts["library"])
    if not runtime:
        return {"release": "CUDA"}
    return {"release": f"CUDA {runtime[1]}{(runtime[2] or '') if int(runtime[1]) < 11 else ''}"}


def cuda_toolkit(facts: Facts) -> Facts:
    """Say why nvcc refuses an architecture, and which toolkit accepts it."""
    if facts["number"] == "101":
        why = "only CUDA 12.8 and 12.9 number Thor so, and CUDA 13 calls it 110"
        return {"why": why, "toolkit": "CUDA 12.9"}
    if last := last_cuda_for(int(facts["number"])):
        return {"why": f"CUDA {last + 1} dropped it", "toolkit": f"CUDA {last}"}
    return {"why": "it is newer than this toolkit", "toolkit": "a newer CUDA"}


def javacpp_preset(facts: Facts) -> Facts:
    """Name the release of a preset that belongs to the JavaCPP in use."""
    return {"matching": matching_preset(facts["preset"], facts["javacpp"])}


def java_release(facts: Facts) -> Facts:
    """Name the release of Java that writes a class file format."""
    return {"java": str(int(facts["format"]) - _CLASS_FORMAT_OF_JAVA_0)}


def _origin(symbol: str, lead_in: str, default_fix: str) -> Facts:
    """Return the origin, as a clause that starts with `lead_in`, and the fix for a symbol."""
    for known in _hints()["symbols"]:
        if re.match(known["regex"], symbol):
            return {"origin": lead_in + known["origin"], "fix": known["fix"]}
    return {"origin": "", "fix": default_fix}


def _first_gcc(namespace: str, version: str) -> str | None:
    """Return the first GCC whose runtime defines a symbol version, such as GLIBCXX 3.4.20."""
    if namespace == "GCC":  # libgcc names its versions after the release
        major, *rest = version_key(version) or (0,)
        return str(major) if major > 4 else f"{major}.{rest[0]}" if rest else None
    releases: Mapping[str, str] = _hints()["first_gcc"].get(namespace, {})
    return releases.get(version)


def _hints() -> dict[str, Any]:
    return read_toml("buildkit.explain", "hints.toml")
