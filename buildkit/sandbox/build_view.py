"""Run a build's programs among the build machine's files, with some of those hidden or replaced.

A build needs the machine's shell, make, perl and git, so it cannot have a test's empty sandbox.
It gets the same bubblewrap, and every file at its usual path, except:

- The home folder is empty, but for the paths that the build needs.
- /proc has only the build's own processes, since any other would lead back to the home folder.
- The folders of headers, libraries and programs are the ones that `write_system` makes.
- There may be no network, but for the servers that the user has named.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import fingerprint
from buildkit.core.files import inside, remove_tree, text_if_readable, write_script
from buildkit.network.relay import Address, forwarding
from buildkit.sandbox.isolation import Bubblewrap
from buildkit.target.profile import Arch

_HEADERS = ("/usr/include", "/usr/local/include")
_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/usr/local/lib", "/usr/local/lib64")
_PACKAGE_LISTS = ("/usr/share/pkgconfig", "/usr/local/share/pkgconfig")
_PROGRAMS = ("/usr/bin", "/bin", "/usr/local/bin")
_MULTIARCH = re.compile(r"\w+-linux-gnu\w*")
# What a build may mistake for the target's. The second leaves what programs load as they run.
_LIBRARY_FILE = re.compile(r"lib.*\.so(\..*)?|.*\.(a|o|la)|pkgconfig|cmake")
_FOR_LINKING = re.compile(r".*\.(so|a|o|la)|pkgconfig|cmake")
CONFIG_PROGRAM = re.compile(r"(?!.*pkg-config).*[-_]config([-.]?\d[\d.]*|\.\w+)?")
_COMPILER = re.compile(r"(.*-)?(cc|c89|c99|cpp|[cg]\+\+|gcc|clang(\+\+)?|gfortran|f95)(-[\d.]+)?")

_LOADER_CACHE = Path("/etc/ld.so.cache")
_IN_LOADER_CACHE = re.compile(rb"(?<![\w./+-])/(usr|lib|lib64)/")
_LOADER_KINDS = {"x86_64": "libc6,x86-64", "aarch64": "libc6,AArch64"}
_MOVED = ("/usr", "/lib", "/lib64", "/bin")
_FIRST_PORT = 20000  # below those that the kernel hands out
_LISTEN = Path(__file__).parent / "guest/listen.py"


@dataclass(frozen=True)
class BuildView:
    """What the programs of one build see."""

    bubblewrap: Bubblewrap
    python: Path
    """Any Python that runs in the view."""
    homes: Sequence[Path]
    shown: Sequence[Path] = ()
    """The paths that stay visible, even inside a home."""
    servers: Mapping[int, Address] | None = None
    """None with the machine's network. Otherwise the only ports, and where each leads."""
    replaced: Mapping[Path, Path] = field(default_factory=dict)
    """Paths in the view, each with the file or folder that is shown there."""

    def showing(self, *paths: Path) -> "BuildView":
        return replace(self, shown=(*self.shown, *paths))

    def reaching(self, server: Address) -> tuple["BuildView", Address]:
        """Return a view that can reach a server, and the address that it has in there."""
        if self.servers is None:
            return self, server
        port = _FIRST_PORT + len(self.servers)
        return replace(self, servers={**self.servers, port: server}), ("127.0.0.1", port)

    def hides(self, path: Path) -> bool:
        """Return whether this is an existing path in a home that the build cannot see."""
        real = Path(os.path.realpath(path))
        if not (os.path.lexists(real) and any(map(real.is_relative_to, self.homes))):
            return False
        return not any(real.is_relative_to(it) or it.is_relative_to(real) for it in self._places())

    def run(
        self,
        argv: process.Argv,
        *,
        env: Mapping[str, str],
        cwd: Path | None,
        on_line: Callable[[str], None] | None = None,
    ) -> process.Completed:
        """Run a program in the view, as `process.run` does outside.

        It also sees the paths among its arguments, such as the script that calls a backend.
        """
        view = self.showing(_LISTEN, *filter(Path.is_absolute, map(Path, argv)))
        command = [*self.bubblewrap.for_builds(network=self.servers is None), *view._mounts()]
        # LD_* and TMPDIR would act on bubblewrap itself, so it sets them for the program. The
        # others may hold secrets, and so stay off the command line.
        late = {name: it for name, it in env.items() if name.startswith("LD_") or name == "TMPDIR"}
        for name, value in late.items():
            command += ["--setenv", name, value]
        inherited = {name: value for name, value in env.items() if name not in late}
        with ExitStack() as stack:
            descriptors = []
            if self.servers:
                descriptors = [stack.enter_context(forwarding(self.servers))]
                ports = ",".join(map(str, self.servers))
                argv = [self.python, "-I", "-S", _LISTEN, str(descriptors[0]), ports, *argv]
            return process.run(
                [*command, "--", *argv],
                env=inherited,
                cwd=cwd,
                on_line=on_line,
                pass_fds=descriptors,
            )

    def _mounts(self) -> Iterator[str]:
        """Yield bubblewrap's options for the files. A later mount covers an earlier one."""
        for entry in sorted(Path("/").iterdir()):
            if entry.is_symlink():
                yield from ("--symlink", str(entry.readlink()), str(entry))
            elif entry.name == "proc":
                yield from ("--proc", "/proc")
            else:
                yield from ("--dev-bind-try", str(entry), str(entry))
        for top in filter(Path.exists, map(Path, _MOVED)):
            if top.is_symlink():
                yield from ("--symlink", str(moved(top.resolve())), str(moved(top)))
            else:
                yield from ("--ro-bind", str(top), str(moved(top)))
        for place, replacement in self.replaced.items():
            yield from ("--ro-bind", str(replacement), str(place))
        hidden = {*self.homes, *map(moved, self.homes)}
        for home in sorted(hidden):
            # Some tools, such as Java, find their cache by the account and not by HOME.
            yield from ("--tmpfs", str(home), "--tmpfs", str(home / ".cache"))
        for place in self._places():
            yield from ("--bind", str(place), str(place))
        # So that a write fails, and is not lost in silence. A container's home may be /tmp.
        for home in sorted(hidden - {Path("/tmp")}):
            yield from ("--remount-ro", str(home))

    def _places(self) -> list[Path]:
        """Return the outermost shown paths inside the homes: as spelled, and as resolved."""
        wanted = set()
        for path in filter(os.path.exists, {os.path.normpath(each) for each in self.shown}):
            real = Path(os.path.realpath(path))
            if any(home.is_relative_to(real) for home in self.homes):
                continue  # it would show a whole home
            wanted.add(real)
            for above in Path(path).parents:  # a home may itself be behind a link
                if (home := above.resolve()) in self.homes:
                    wanted.add(home / os.path.relpath(path, above))
        within = {each for each in wanted if any(map(each.is_relative_to, self.homes))}
        return sorted(each for each in within if within.isdisjoint(each.parents))


def moved(path: Path) -> Path:
    """Return where a view has the machine's own copy of a system file: /usr is /.sr in there.

    The name keeps its length, so that the loader's cache can be edited in place.
    """
    return Path(f"/.{str(path)[2:]}") if any(map(path.is_relative_to, _MOVED)) else path


def is_replaced(path: Path) -> bool:
    """Return whether `write_system` would take this path away, or something inside it.

    In a library folder, a program's own subfolder such as /usr/lib/jvm stays.
    """
    real = Path(os.path.realpath(path))
    folders = [Path(each).resolve() for each in (*_HEADERS, *_LIBRARIES, *_PACKAGE_LISTS)]
    if any(each.is_relative_to(real) for each in folders) or _is_machine_tool(path):
        return True
    above = next(filter(real.is_relative_to, folders), None)
    if not above or str(above) not in _LIBRARIES:
        return bool(above)
    names = [name for name in real.relative_to(above).parts if not _MULTIARCH.fullmatch(name)]
    return not names or bool(_LIBRARY_FILE.fullmatch(names[0]))


def write_system(
    folder: Path,
    arch: Arch,
    headers: Sequence[Path],
    libc: Sequence[Path],
    libraries: Sequence[Path],
    programs: Mapping[str, Path],
) -> dict[Path, Path]:
    """Make the target's /usr/include, /usr/lib and the like from links, and return each by place.

    `headers`, `libc` and `libraries` are folders, of which the first wins. The machine's programs
    stay, but for its compilers and *-config programs. They still find their own libraries,
    through a copy of the loader's cache that leads to where those have `moved`.
    """
    cache = _LOADER_CACHE.read_bytes() if _LOADER_CACHE.is_file() else b""
    of_libc, named = _merge(libc), _merge(libraries)
    # With a second libc.so.6 in a system folder, an rpath to it would crash the machine's programs.
    linkable = {name: it for name, it in of_libc.items() if re.fullmatch(r"lib.*\.(so|a)", name)}
    # Where the loader has no cache, the machine's programs need their libraries in place.
    unwanted = _LIBRARY_FILE if b"/libc.so.6\0" in cache else _FOR_LINKING
    links = {Path(_HEADERS[0], name): file for name, file in _merge(headers).items()}
    for place in _real_folders(_LIBRARIES):
        own = {} if place.is_relative_to("/usr/local") else linkable | named
        links |= _library_links(place, own, f"{arch}-linux-gnu", unwanted)
    programs = {**programs, "ldconfig": folder / "ldconfig"}
    for place in _real_folders(_PROGRAMS):
        kept = {each.name: moved(each) for each in _machine_programs(place)}
        own = {} if place.is_relative_to("/usr/local") else programs
        links |= {place / name: file for name, file in (kept | own).items()}

    places = _real_folders([*_HEADERS, *_LIBRARIES, *_PACKAGE_LISTS, *_PROGRAMS])
    _write_links(folder, links, places)
    replaced = {place: inside(folder, str(place)) for place in places}
    _write_ldconfig(programs["ldconfig"], arch, [*named, *of_libc])
    if (ldconfig := Path("/sbin/ldconfig").resolve()).is_file() and ldconfig not in links:
        replaced[ldconfig] = programs["ldconfig"]
    if cache:
        edited = _IN_LOADER_CACHE.sub(lambda top: b"/." + top[0][2:], cache)
        (folder / _LOADER_CACHE.name).write_bytes(edited)
        replaced[_LOADER_CACHE.resolve()] = folder / _LOADER_CACHE.name
    return replaced


def write_machine_programs(folder: Path) -> Path:
    """Return a folder for PATH with the machine's programs, less its compilers and *-config."""
    places = reversed(_real_folders(process.SYSTEM_PATH.split(":")))
    links = {Path("/bin", it.name): it for place in places for it in _machine_programs(place)}
    _write_links(folder, links, [])
    return folder / "bin"


def _real_folders(names: Iterable[str]) -> list[Path]:
    return [each for each in map(Path, names) if each.is_dir() and each.resolve() == each]


def _machine_programs(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if not _is_machine_tool(each)]


def _is_machine_tool(path: Path) -> bool:
    """Return whether this is one of the machine's compilers or *-config programs."""
    is_such = CONFIG_PROGRAM.fullmatch(path.name) or _COMPILER.fullmatch(path.name)
    return bool(is_such) and str(path.parent) in _PROGRAMS


def _library_links(
    place: Path, own: Mapping[str, Path], multiarch: str, unwanted: re.Pattern[str]
) -> dict[Path, Path]:
    """Return the links for a library folder: the target's files, and the rest of the machine's.

    That rest is the loader, and the subfolders in which programs such as perl keep their parts.
    """
    entries = {each.name: each for each in place.iterdir()} if place.is_dir() else {}
    nested = {name for name in entries if _MULTIARCH.fullmatch(name) and entries[name].is_dir()}
    nested |= {multiarch} if place == Path("/usr/lib") else set()
    kept = {name for name in entries.keys() - nested if not unwanted.fullmatch(name)}
    links = {
        place / name: it for name, it in own.items() if name.split("/")[0] not in kept | nested
    }
    links |= {place / name: moved(entries[name]) for name in kept}
    for name in nested:
        links |= _library_links(place / name, own if name == multiarch else {}, "", unwanted)
    return links


def _merge(folders: Iterable[Path]) -> dict[str, Path]:
    """Return the entries of several folders by name. Subfolders of one name are merged too."""
    found: dict[str, list[Path]] = {}
    for folder in filter(Path.is_dir, dict.fromkeys(map(Path.resolve, folders))):
        for entry in folder.iterdir():
            found.setdefault(entry.name, []).append(entry)
    merged: dict[str, Path] = {}
    for name, entries in found.items():
        if entries[1:] and all(each.is_dir() and not each.is_symlink() for each in entries):
            merged |= {f"{name}/{inner}": file for inner, file in _merge(entries).items()}
        else:
            merged[name] = entries[0]
    return merged


def _write_links(folder: Path, links: Mapping[Path, Path], places: Sequence[Path]) -> None:
    """Fill `folder` with these links and subfolders, unless the last build has left the same."""
    texts = {str(place): str(target) for place, target in links.items()}
    key = fingerprint(sorted(texts.items()), places)
    if text_if_readable(stamp := folder / "links") == key:
        return
    remove_tree(folder)
    for place in {*places, *(each.parent for each in links)}:
        inside(folder, str(place)).mkdir(parents=True, exist_ok=True)
    for name, target in texts.items():
        os.symlink(target, f"{folder}{name}")  # noqa: PTH211  there are thousands
    stamp.write_text(key)


def _write_ldconfig(script: Path, arch: Arch, names: Iterable[str]) -> None:
    """Write an `ldconfig` that lists the target's libraries. ctypes.util.find_library asks it."""
    sonames = (name for name in names if re.fullmatch(r"lib[^/]*\.so\.\d+", name))
    lines = (f"\t{name} ({_LOADER_KINDS[arch]}) => /usr/lib/{name}" for name in sorted(sonames))
    listing = f"printf '%s\\n' {shlex.join(lines)}"
    write_script(
        script, f'#!/bin/sh\ncase " $* " in *" -p "* | *-print-cache*) {listing} ;; esac\n'
    )
