"""The target's side of the sandbox, where its libc is musl."""

from pathlib import Path

from buildkit.core.context import Context, fingerprint
from buildkit.core.files import inside, link_file
from buildkit.sandbox.libraries import with_dependencies
from buildkit.sandbox.system import ETC, System, libdir_of, warn_of_lacking, write_etc
from buildkit.targets.profile import Profile
from buildkit.toolchain import musl
from buildkit.toolchain.sysroot import SysrootChoice

SEARCH_PATH_FILE = "etc/ld-musl-x86_64.path"
"""musl reads it from the folder above its loader's."""
_ON_EVERY_SYSTEM = "libz.so.1"


def get_musl_system(context: Context, profile: Profile, choice: SysrootChoice) -> System:
    """`choice` supplies libc. The other libraries are always those of the profile's own sysroot."""
    libdir = libdir_of(profile)
    libc, own, ours = (
        musl.get(context, each) for each in (choice, musl.choose(profile), musl.from_source())
    )
    wanted = [*profile.runtime.libraries, _ON_EVERY_SYSTEM]
    libraries = with_dependencies(wanted, [own.libdir, ours.libdir])
    libraries |= dict.fromkeys(("libc.so", musl.SONAME), libc.libdir / "libc.so")
    layout = {f"{libdir}/{soname}": path for soname, path in libraries.items()}
    layout[profile.interpreter] = libraries["libc.so"]
    search_file = str(Path(profile.interpreter).parent.parent / SEARCH_PATH_FILE)

    def fill(root: Path) -> None:
        for name, source in layout.items():
            inside(root, name).parent.mkdir(parents=True, exist_ok=True)
            link_file(source, inside(root, name))
        write_etc(root)
        inside(root, search_file).parent.mkdir(exist_ok=True)
        inside(root, search_file).write_text(f"{libdir}\n")

    root = context.cached("sandbox", f"musl-{choice.version}-{fingerprint(layout)}", fill)
    warn_of_lacking(context, profile, inside(root, libdir))
    paths = {libdir, profile.interpreter, search_file, *(f"/etc/{name}" for name in ETC)}
    return System(root, choice.version, profile.interpreter, libdir, tuple(sorted(paths)))
