"""Linking the C++ runtime statically, however a project asks for it."""

from pathlib import Path

from buildkit.core.context import Context, fingerprint
from buildkit.core.files import write_if_changed
from buildkit.toolchain.compilers import Compilers

# Hidden, so that the copy inside never meets the one that the process has already loaded.
STATIC_RUNTIME = (
    "-static-libstdc++",
    "-static-libgcc",
    "-Wl,--exclude-libs,libstdc++.a:libgcc.a:libgcc_eh.a",
)


def stand_ins(context: Context, compilers: Compilers) -> Path:
    """A folder of linker scripts, to be searched first. The flags alone miss two cases."""
    runtime, unwinder = map(compilers.find_library, ("libstdc++.a", "libgcc_eh.a"))
    # A -lstdc++ that the project names would find the shared library.
    scripts = {"libstdc++.a": f'INPUT("{runtime}")\n'}
    if unwinder:
        # The C driver adds no C++ library. It does add this one, last, unless told -nodefaultlibs.
        scripts["libgcc_eh.a"] = f'GROUP("{runtime}" "{unwinder}" AS_NEEDED(-lm))\n'
    folder = context.folder("toolchains", "flags", fingerprint(scripts))
    for name, script in scripts.items():
        write_if_changed(folder / name, script)
    return folder
