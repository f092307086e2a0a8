"""A build's Python that describes the target to the backend, while it runs on this machine."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from buildkit.builder.venv import Venv, built_with
from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.data import data_folder
from buildkit.core.errors import NoWheelsError, UnavailableError
from buildkit.core.files import file_digest, link_file, link_tree, read_text
from buildkit.core.inputs import Input
from buildkit.packages import Request, cached_packages
from buildkit.sandbox.wheels import unpack
from buildkit.targets.platforms import platform_tags
from buildkit.targets.profile import Profile
from buildkit.toolchain.pythons import TargetPython, get_target_python
from buildkit.toolchain.render import write_template

if TYPE_CHECKING:
    from buildkit.packages.resolution import Resolution

_POSER = "buildkit_target.py"
_COMPILED_IN = (".h", ".a")
_ANY_RELEASE = {"glibc": "2.40", "musl": "1.2"}


def pose_as_target(context: Context, plain: Venv, profile: Profile) -> Venv:
    """A copy of `plain`, made of links to its files."""
    target = get_target_python(context, plain.base.version, profile) if profile.is_cross else None
    counterparts = list(_counterparts(context, plain, profile)) if target else []

    def fill(prefix: Path) -> None:
        _copy(plain, venv := replace(plain, prefix=prefix))
        values: dict[str, object] = {"target": None}
        if target:
            values = {
                "target": _add_target(venv, target, counterparts),
                "variables": _variables(target),
                "profile": profile,
                "venv": venv,
            }
        module = write_template(venv.site_packages / _POSER, values)
        module.with_suffix(".pth").write_text(f"import {module.stem}\n")

    key = fingerprint(
        [each.prefix.name for each in (plain.base, target) if each],
        [cache.inputs_of(each) for each in (plain.prefix, *counterparts)],
        read_text(data_folder("toolchains") / f"{_POSER}.jinja"),
    )
    prefix = context.cached("environments", f"posing-{plain.base.version}-{key}", fill)
    return replace(plain, prefix=prefix, target=target)


def _copy(plain: Venv, copy: Venv) -> None:
    link_file(plain.prefix / "pyvenv.cfg", copy.prefix / "pyvenv.cfg")
    for folder in plain.prefix.iterdir():
        if folder.is_dir() and folder.name not in ("bin", "lib64"):
            link_tree(folder, copy.prefix / folder.name)
    (copy.prefix / "lib64").symlink_to("lib")
    copy.python.parent.mkdir()
    for program in plain.python.parent.iterdir():
        new = copy.python.with_name(program.name)
        if program.is_symlink():
            new.symlink_to(program.readlink())
        elif program.is_file() and (script := program.read_bytes()).startswith(b"#!"):
            new.write_bytes(script.replace(os.fsencode(plain.prefix), os.fsencode(copy.prefix)))
            new.chmod(0o755)
        elif program.is_file():
            link_file(program, new)


def _variables(target: TargetPython) -> dict[str, str]:
    known = built_with(target)
    variables = {key: known[key] for key in ("EXT_SUFFIX", "SOABI", "MULTIARCH", "HOST_GNU_TYPE")}
    return variables | {"INCLUDEPY": str(target.prefix / f"include/python{target.version}")}


def _add_target(venv: Venv, python: TargetPython, counterparts: list[Path]) -> Venv:
    """An environment inside it, on the target's Python, for a script that loads the new module."""
    inner = Venv(python, venv.prefix / "target")
    for folder in (inner.site_packages, inner.python.parent):
        folder.mkdir(parents=True)
    inner.python.symlink_to(python.executable)
    (inner.prefix / "pyvenv.cfg").write_bytes(
        b"home = %b\ninclude-system-site-packages = false\n" % bytes(python.executable.parent)
    )
    for prefix in counterparts:
        link_tree(replace(inner, prefix=prefix).site_packages, inner.site_packages)
    # What a requirement hands to the compiler, as NumPy does, must be the target's.
    for file in inner.site_packages.rglob("*"):
        own = venv.site_packages / file.relative_to(inner.site_packages)
        if file.suffix in _COMPILED_IN and own.is_file():
            link_file(file, own)
    outer = os.path.relpath(venv.site_packages, inner.prefix)
    (inner.site_packages / "outer.pth").write_text(
        f"import site, sys; site.addsitedir(sys.prefix + {f'/{outer}'!r})\n"
    )
    return inner


def _counterparts(context: Context, venv: Venv, profile: Profile) -> Iterator[Path]:
    """The target's wheel of each compiled build requirement that has one, unpacked."""
    libc, ledger = profile.libc, context.ledger
    # One for a newer libc still has the right headers.
    versions = (libc.version, _ANY_RELEASE[libc.kind])
    tags = dict.fromkeys(
        tag for it in versions for tag in platform_tags(it, profile.arch, libc.kind)
    )
    compiled = filter(_is_compiled, distributions(path=[str(venv.site_packages)]))
    for name, version in sorted((canonicalize_name(it.name), it.version) for it in compiled):
        wanted = (f"{name}=={version}",)
        request = Request("target", wanted, venv.base.version, venv.base.executable, tuple(tags))
        is_locked = ledger.pinned is not None and not ledger.upgrading
        if is_locked and all(pin.group != request.group for pin in ledger.pinned or ()):
            continue
        with suppress(UnavailableError if context.offline and not is_locked else NoWheelsError):
            yield _fetch(context, request, name, version)


def _is_compiled(installed: Distribution) -> bool:
    """For one Python, and from an index. A wheel of programs, such as CMake's, has no ABI."""
    has_abi = "-none-" not in (installed.read_text("WHEEL") or "-none-")
    return has_abi and not installed.read_text("direct_url.json")


def _fetch(context: Context, request: Request, name: str, version: str) -> Path:
    def fill(entry: Path, resolution: "Resolution") -> Iterator[Input]:
        if wheel := resolution.fetch()[name]:
            unpack(wheel, entry, request.python)
            yield Input("python", request.group, name, version, file_digest(wheel))

    key = fingerprint(request.requirements, request.platforms)
    return cached_packages(context, "environments", f"target-{request.python}-{key}", request, fill)
