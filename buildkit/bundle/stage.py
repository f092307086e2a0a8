"""Write the tree that goes into the image: a Python, the packages, and the application.

The image is not encrypted, so files of --include that look private are left out.
"""

import glob
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from buildkit.audit.target import GLIBC_OWN_NAME
from buildkit.binary.artifact import Binary
from buildkit.binary.elf import read_elf_tables
from buildkit.binary.loader import with_dependencies
from buildkit.binary.read import binaries_in
from buildkit.bundle.settings import BundleSettings
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import inside, link_file, remove_tree, scan_tree, source_date_epoch
from buildkit.sandbox.limits import PYTHON_HOOK
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import PREFIX, System, site_packages, stand_in_folder
from buildkit.toolchain.python import get_python, get_target_python

ROOT = "root"
LAUNCHER, SBOM, LICENCES = "run", "sbom.cdx.json", "licenses"
"""These lie beside `ROOT` in a bundle's folder."""
APP = "/app"
ENCLAVE_SCRIPT, SPARE_SCRIPT = f"{APP}/main.py", f"{APP}/buildkit_main.py"
"""Where an enclave has its entry point, and where any bundle has one that must make way."""
LIBRARIES = f"{PREFIX}/lib"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
ZONES = "/usr/share/zoneinfo"
"""musl, dateutil and Arrow look for time zones there, whatever TZDIR says."""
_ETC = {"hosts": "127.0.0.1 localhost\n::1 localhost\n", "nsswitch.conf": "hosts: files dns\n"}
# glibc opens these itself: to look names up, and to unwind a thread that exits.
_OPENED_BY_LIBC = ("libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2")
_UNWINDER = "libgcc_s.so.1"
_MUSL_OWN_NAME = re.compile(r"libc\.|ld-musl-")
_CACHE_RECORDS = frozenset({".complete", ".files.json", ".inputs.json"})
_HOOK_FILES = frozenset({f"{PYTHON_HOOK}.py", f"{PYTHON_HOOK}.pth"})
# For developers, or for a screen. Relative to the standard library.
_UNUSABLE = ("test", "ensurepip", "config-*", "idlelib", "tkinter", "*/_tkinter.*", "../libt[ck]*")

_PRIVATE_NAME = re.compile(
    r"""
    \.(git|hg|svn|bzr|jj)                                       # version control
    | \.env(rc)?([._-].*|~)? | .*\.env | \.flaskenv             # variables
    | \.(ssh|gnupg|aws|azure|kube|docker|s3cfg|boto|vault-token|\w+_history)
    | [._]netrc | \.(pypirc|npmrc|git-credentials|pgpass|my\.cnf) | pip\.conf | kaggle\.json
    | \.?(credentials|secrets)\.(json|toml|ya?ml|ini) | .*\.tfstate(\.backup)?
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | .*\.(key|p12|pfx|jks|keystore|ppk|kdbx)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_EXAMPLE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_PRIVATE_KEYS = (  # apart, since a pattern that starts with plain text is searched for quickly
    # PEM, also inside a string of JSON or code. Code that only mentions the header has no key.
    re.compile(rb"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+[\w+/]"),
    re.compile(rb"PuTTY-User-Key-File-\d: "),
    re.compile(rb"AGE-SECRET-KEY-1\w{58}"),
)
# A SEQUENCE that starts with the version of PKCS #1 or #8, of SEC 1, or of PKCS #12.
_DER_KEY = re.compile(rb"(?s)\x30(?:\x82..|\x81.|.)\x02\x01(?:\x00[\x02\x30]|\x01\x04|\x03\x30)")
_BYTES_SEARCHED = 1 << 20


@dataclass(frozen=True)
class Staged:
    """A tree that has been written, and the ELF files in it."""

    root: Path
    from_libc: tuple[str, ...]
    """The libraries of glibc that it needs, the loader aside."""
    binaries: tuple[Binary, ...]
    key: str = ""
    """Set if Python and the packages came from the cache. Their binaries are not listed then."""


def write_runtime(
    context: Context,
    sandbox: Sandbox,
    root: Path,
    others: Iterable[Binary] = (),
    *,
    in_cache: bool = False,
) -> Staged:
    """Add Python and the packages to `root`. Their bytes depend on neither machine nor clock.

    `others` are binaries that will join the tree, and get their system libraries too. A tree
    `in_cache` has the packages' bytecode too. It shares their files with a sandbox that shows them
    read-only, so nothing may write to those.
    """
    prefix = inside(root, PREFIX)
    shared = f"{site_packages(sandbox.prefix, sandbox.python)}/" if in_cache else ()

    def ignored(folder: str, names: Sequence[str]) -> frozenset[str]:
        if folder == str(sandbox.prefix):
            return _CACHE_RECORDS
        return _HOOK_FILES if f"{folder}/".startswith(shared) else _HOOK_FILES | {"__pycache__"}

    def place(source: str, copy: str) -> None:
        is_read_only = source.startswith(shared) and not sandbox.weak_loader
        (link_file if is_read_only else shutil.copy)(Path(source), Path(copy))

    shutil.copytree(sandbox.prefix, prefix, symlinks=True, ignore=ignored, copy_function=place)
    inside(root, ZONES).mkdir(parents=True)
    if (zones := prefix / "share/zoneinfo").is_dir():  # Python 3.8 has none
        zones.rename(inside(root, ZONES))
    _relocate_python(context, sandbox, prefix)
    inside(root, CERTIFICATES).parent.mkdir(parents=True)
    authorities = get_python(context, sandbox.python).prefix / "ssl/cacert.pem"
    shutil.copyfile(authorities, inside(root, CERTIFICATES))
    for name, text in _ETC.items():
        (root / "etc" / name).write_text(text)
    binaries = (*binaries_in(root), *others)
    from_libc = _add_libraries(context, sandbox, binaries, root)
    return Staged(root, from_libc, binaries)


def place_of_script(
    settings: BundleSettings, included: Mapping[Path, Path], *, in_enclave: bool
) -> str:
    """Return where the script that starts lies in the tree. It never displaces an included file.

    On an ordinary system the user's script keeps its name, and its place in an included folder, so
    that it imports and is imported as it is in the project.
    """
    script, usual = settings.script, SPARE_SCRIPT
    same = [
        f"{APP}/{path}"
        for path, source in included.items()
        if script
        and path.name == script.name
        and source.samefile(script)
        and str(path).isprintable()
    ]
    if in_enclave:
        is_hidden = (settings.module or "").partition(".")[0] == "main"
        usual = SPARE_SCRIPT if is_hidden else ENCLAVE_SCRIPT
    elif script and settings.archive == "lambda":  # where the handler's name is the module's
        usual = f"{APP}/{script.stem}.py"
    elif script and script.name.isprintable():
        usual = min(same, key=len, default=f"{APP}/{script.name}")
    for place in (usual,) if settings.archive == "lambda" else (usual, SPARE_SCRIPT):
        if place in same or Path(place).relative_to(APP) not in included:
            return place
    raise InputError(f"Two things would be {place} in the image.", "Rename one.")


def write_application(included: Mapping[Path, Path], root: Path) -> None:
    """Write /app, with the files of --include."""
    (app := inside(root, APP)).mkdir(parents=True)
    for path, source in included.items():
        if source.is_dir():
            (app / path).mkdir()
        else:
            shutil.copy(source, app / path)


def copy_for_test(root: Path, scratch: Path) -> Path:
    """Return a tree with a copy of /app, and links to the rest.

    Without namespaces nothing is read-only, and what a test writes there must not be shipped.
    """
    shutil.copytree(inside(root, APP), app := inside(copy := scratch / ROOT, APP))
    for entry in root.iterdir():
        if entry.name != app.name:
            (copy / entry.name).symlink_to(entry)
    return copy


def matching_patterns(path: str | PurePath, patterns: Iterable[str]) -> list[str]:
    """Return the patterns of --exclude that match a path of the tree, as in a .gitignore.

    One that starts with a slash starts at the tree's root, and any other at any folder.
    """

    def matches(parts: Sequence[str], wanted: Sequence[str]) -> bool:
        if not (parts and wanted):
            return not (parts or wanted)
        if wanted[0] == "**":
            return any(matches(parts[start:], wanted[1:]) for start in range(len(parts) + 1))
        return fnmatchcase(parts[0], wanted[0]) and matches(parts[1:], wanted[1:])

    name = str(path).rpartition("/")[2]
    likely = (it for it in patterns if fnmatchcase(name, it.rstrip("/").rpartition("/")[2]))
    return [each for each in likely if matches(PurePath(path).parts, PurePath("**", each).parts)]


def remove_excluded(root: Path, patterns: Sequence[str]) -> list[str]:
    """Remove what --exclude names from Python and the packages, and return the patterns used.

    The packages' metadata stays, since it holds their licences.
    """
    matched: set[str] = set()
    for entry in list(scan_tree(inside(root, PREFIX))) if patterns else ():
        name = entry.path.removeprefix(str(root))
        if ".dist-info" not in name and (found := matching_patterns(name, patterns)):
            matched.update(found)
            path = Path(entry)
            compiled = path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc")
            for each in [path, *(compiled if path.suffix == ".py" else ())]:
                remove_tree(each)
    return sorted(matched)


def add_libc(staged: Staged, system: System, root: Path) -> None:
    """Copy into `root` what the tree needs of the libc that it is tested on."""
    for name in (system.interpreter, *(f"{system.libdir}/{each}" for each in staged.from_libc)):
        if (source := inside(system.root, name)).exists():
            (copy := inside(root, name)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
            normalise_modes_and_times(
                [copy, *(root / each for each in copy.relative_to(root).parents)]
            )


def _add_libraries(
    context: Context, sandbox: Sandbox, binaries: Iterable[Binary], root: Path
) -> tuple[str, ...]:
    """Copy in the system libraries that the tree needs, and return those that glibc must supply.

    `occlum init` would take them from the host, and so make each host's image another one.
    """
    system = sandbox.system
    libdir = inside(system.root, system.libdir)
    needed = {name for binary in binaries for name in binary.elf.needed}
    if sandbox.profile.libc.kind == "musl":
        found = with_dependencies(needed, [libdir])
        others = {name: path for name, path in found.items() if not _MUSL_OWN_NAME.match(name)}
        from_libc = set()
    else:
        own = set(filter(GLIBC_OWN_NAME.fullmatch, needed))
        others = with_dependencies(
            needed - own | {_UNWINDER}, [stand_in_folder(context, sandbox.profile.arch)]
        )
        for_others = (name for path in others.values() for name in read_elf_tables(path).needed)
        own.update(filter(GLIBC_OWN_NAME.fullmatch, for_others))
        from_libc = {*with_dependencies(own, [libdir]), *_OPENED_BY_LIBC}
    for name, source in others.items():
        if not (copy := inside(root, LIBRARIES) / name).exists():
            shutil.copyfile(source, copy)
    return tuple(sorted(from_libc - {Path(system.interpreter).name}))


def normalise_modes_and_times(paths: Iterable[Path]) -> None:
    """Give each path the `normal_mode`, and the time that built files record."""
    moment = source_date_epoch()
    for path in paths:
        if not stat.S_ISLNK(mode := path.lstat().st_mode):
            path.chmod(normal_mode(mode))
        os.utime(path, (moment, moment), follow_symlinks=False)


def normal_mode(mode: int) -> int:
    """Return the permissions in a bundle, for a file or folder of this mode."""
    return 0o755 if stat.S_ISDIR(mode) or mode & stat.S_IXUSR else 0o644


def _relocate_python(context: Context, sandbox: Sandbox, prefix: Path) -> None:
    """Make the copied Python work at its place in the image, and drop what it cannot use there."""
    python = get_target_python(context, sandbox.python, sandbox.profile)
    # The sandbox's copy has been through patchelf, and Occlum may refuse moved program headers.
    shutil.copyfile(python.executable, prefix / "bin" / python.executable.name)
    packages = site_packages(prefix, python.version)
    for path in [path for pattern in _UNUSABLE for path in packages.parent.glob(pattern)]:
        remove_tree(path)
    for file in scan_tree(prefix):
        if file.is_file(follow_symlinks=False) and not file.path.startswith(f"{packages}/"):
            _replace_prefix(Path(file), os.fsencode(python.prefix))


def _replace_prefix(path: Path, old: bytes) -> None:
    """Replace the cache's path, which conda wrote into it. A binary's strings keep their size."""
    content, new = path.read_bytes(), PREFIX.encode()
    if old in content and b"\0" in content:
        strings = re.compile(re.escape(old) + rb"[^\0]*")
        path.write_bytes(
            strings.sub(lambda s: s[0].replace(old, new).ljust(len(s[0]), b"\0"), content)
        )
    elif old in content:
        path.write_bytes(content.replace(old, new))


def list_included(
    context: Context, paths: Sequence[Path], excludes: Sequence[str] = ()
) -> tuple[dict[Path, Path], set[str]]:
    """Map each file and folder of --include, by its path under /app, to its source.

    What looks private is left out of a folder, with a warning, unless it is named by itself too.
    The `excludes` that have matched are returned as well.
    """
    matched: set[str] = set()
    named = {Path(os.path.normpath(path.absolute())): path for path in paths}
    places = {path.resolve() for path in paths}
    included: dict[Path, Path] = {}
    left_out: list[Path] = []

    def walk(source: Path, place: Path, parents: frozenset[Path]) -> Iterator[Path]:
        if not (source.is_file() or source.is_dir()) or source.resolve() in parents:
            raise InputError(
                f"{source} is neither a file nor a folder, or is a link that leads to none or "
                "to a folder above it.",
                "Remove it, or include only the files beside it.",
            )
        yield source
        for entry in sorted(source.iterdir()) if source.is_dir() else ():
            if entry.name == "__pycache__":
                continue
            if found := matching_patterns(APP / place / entry.name, excludes):
                matched.update(found)
            elif _is_left_out(entry, places):
                left_out.append(entry)
            else:
                yield from walk(entry, place / entry.name, parents | {source.resolve()})

    for absolute, path in named.items():
        if (top := Path(absolute.name)) in included:
            raise InputError(f"Two things would be /app/{top} in the image.", "Rename one.")
        if found := matching_patterns(APP / top, excludes):
            matched.update(found)
            continue
        included |= {top / each.relative_to(path): each for each in walk(path, top, frozenset())}
        if _PRIVATE_NAME.fullmatch(top.name) or _holds_private_key(path):
            context.warn(f"{path} looks private, and goes into the image, which is not encrypted.")
    if left_out:
        context.warn(
            "These are left out of the image, which is not encrypted, as they may hold secrets: "
            f"{', '.join(map(str, left_out))}.\nTo take one, name it with an --include of its own."
        )
    return included, matched


def _is_left_out(entry: Path, places: set[Path]) -> bool:
    """Return whether an entry of an included folder looks private.

    A link is judged by its target too, and is refused if that lies in none of the `places` that the
    user has named.
    """
    if (real := Path(os.path.realpath(entry))) in places:
        return False
    if _is_private(entry):
        return True
    if not entry.is_symlink() or not entry.exists():
        return False
    holders = [each for each in places if real.is_relative_to(each)]
    if not holders:
        raise InputError(
            f"{entry} is a link to {real}, which is outside what you included.",
            "Replace the link with a copy, remove it, or name its target with --include too.",
        )
    nearest = max(holders, key=lambda each: len(each.parts))
    return any(_is_private(each) for each in (real, *real.parents) if nearest in each.parents)


def _is_private(path: Path) -> bool:
    by_name = _PRIVATE_NAME.fullmatch(path.name) and path.suffix.lower() not in _EXAMPLE_SUFFIXES
    return bool(by_name) or _holds_private_key(path)


def _holds_private_key(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_BYTES_SEARCHED)
    return bool(_DER_KEY.match(start)) or any(each.search(start) for each in _PRIVATE_KEYS)
