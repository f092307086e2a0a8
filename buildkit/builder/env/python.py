"""Make the build backend's virtual environment.

In a cross build, its Python runs on this machine but describes the target to the backend.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError, NoWheelsError, UnavailableError
from buildkit.core.files import data_folder, file_digest, link_file, link_tree, read_text
from buildkit.core.ledger import Input
from buildkit.index.cache import cached_packages
from buildkit.index.request import ResolveRequest
from buildkit.network import settings as network
from buildkit.network.settings import BUILD_LIMITS, SHIPPED
from buildkit.sandbox.installed import unpack
from buildkit.target.platforms import platform_tags
from buildkit.target.profile import Profile
from buildkit.toolchain.python import TargetPython, get_target_python
from buildkit.toolchain.render import write_template

if TYPE_CHECKING:
    from buildkit.index.install import Resolution

Run = Callable[..., process.Completed]
"""Runs a command with `env` and `cwd`, as `process.run` does."""

_CROSS_MODULE = "buildkit_target.py"
_COMPILED_IN = (".h", ".a")
_ANY_RELEASE = {"glibc": "2.40", "musl": "1.2"}


@dataclass(frozen=True)
class Venv:
    """A virtual environment on one of buildkit's Pythons."""

    base: TargetPython
    prefix: Path
    target: TargetPython | None = None
    """In a cross build, the Python that the wheel is for."""

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def site_packages(self) -> Path:
        return self.prefix / f"lib/python{self.base.version}/site-packages"

    def cmake_defines(self) -> dict[str, str]:
        """Return the defines that name Python's files to CMake, one by one.

        Searching its prefix would expose the other libraries there.
        """
        version, base = self.base.version, (self.target or self.base).prefix
        places = (
            f"{top}/lib/libpython{version}.{kind}"
            for top in (base, self.prefix)
            for kind in ("so", "a")
        )
        files = {
            "EXECUTABLE": self.python,
            "INCLUDE_DIR": base / f"include/python{version}",
            "LIBRARY": next(filter(Path.exists, map(Path, places)), None),
        }
        values = {key: str(path) for key, path in files.items() if path and path.exists()}
        if self.target:  # for a project that looks for no interpreter
            values["SOABI"] = self.target.sysconfig()["SOABI"]
        defines = {
            f"{package}_{key}": value
            for package in ("Python", "Python3")
            for key, value in values.items()
        }
        # Or FindPython would not ask our interpreter, and leave out the modules' suffix.
        return defines | ({"CMAKE_POLICY_DEFAULT_CMP0190": "NEW"} if self.target else {})


def get_venv(
    context: Context, base: TargetPython, requirements: Collection[str], run: Run = process.run
) -> Venv:
    """Return an environment with the build requirements, and install them on first use.

    In a set, what is also needed at run time, such as NumPy or torch, comes in the release that
    the set ships, unless the build requirements rule that out. `run` runs the backend of a
    requirement that has no wheel.
    """
    pip = network.read_settings().pip
    if not (shipped := _by_name(pip.get(SHIPPED, "").splitlines())):
        return _get_venv(context, base, requirements, run)
    if context.ledger.pinned is not None:  # which has the versions, but not the addresses
        shipped = {name: each for name, each in shipped.items() if each.url}
    limits = {name: shipped.pop(name) for name in shipped.keys() & _by_name(requirements)}

    def with_limits(context: Context) -> Venv:
        lines = [*pip.get(BUILD_LIMITS, "").splitlines(), *sorted(map(str, limits.values()))]
        with network.overriding({BUILD_LIMITS: "\n".join(lines)}):
            return _get_venv(context, base, requirements, run)

    while True:  # until the requirements' own dependencies are the set's too
        try:
            trial = with_limits(replace(context, ledger=context.ledger.aside()))
        except UnavailableError as error:
            unmet = [name for name in error.projects if name in limits and not limits[name].url]
            if not unmet:
                raise
            context.warn(
                f"The set has {limits.pop(unmet[0])}, but the build needs another release."
            )
            continue
        others = [
            each.name
            for each in cache.inputs_of(trial.prefix) or ()
            if (own := shipped.get(each.name)) and (own.url or each.version not in own.specifier)
        ]
        if not others:
            return with_limits(context)
        limits |= {name: shipped.pop(name) for name in others}


def build_limits_key() -> str:
    """Return a key for the settings that limit which releases a build's environment gets."""
    settings = network.read_settings()
    files = network.readable_files(settings.pip_list("build-constraint", "constraint"))
    keys = ("build-constraint", "uploaded-prior-to", BUILD_LIMITS, SHIPPED)
    return fingerprint([settings.pip.get(key) or "" for key in keys], list(map(read_text, files)))


def _by_name(texts: Iterable[str]) -> dict[str, Requirement]:
    found: dict[str, Requirement] = {}
    for text in texts:
        with suppress(InvalidRequirement):  # the resolver reports it
            wanted = Requirement(text)
            found[canonicalize_name(wanted.name)] = wanted
    return found


def _get_venv(
    context: Context, base: TargetPython, requirements: Collection[str], run: Run
) -> Venv:
    wanted = sorted(requirements)
    request = ResolveRequest(
        "build", tuple(wanted), base.version, base.executable, releases=(base.release,), run=run
    )
    # From 3.15 on, conda-forge's Python comes without its library.
    library = f"lib/libpython{base.version}"
    placeholders = [] if (base.prefix / f"{library}.so").exists() else [f"{library}.a"]

    def fill(prefix: Path, resolution: "Resolution | None" = None) -> list[Input]:
        result = process.run([base.executable, "-I", "-m", "venv", "--without-pip", prefix])
        if not result.ok:
            raise BuildFailedError(f"Cannot create an environment in {prefix}:\n{result.tail()}")
        if placeholders:
            # CMake's "Development" insists on the file, but a module takes those symbols from
            # the interpreter, so an empty archive will do.
            (prefix / placeholders[0]).write_text("!<arch>\n")
        venv = Venv(base, prefix)
        inputs = sorted(_install(venv, request, resolution)) if resolution else []
        if inputs:
            context.note(f"Using {', '.join(f'{it.name} {it.version}' for it in inputs)}.")
        return inputs

    name = f"python-{base.version}-{fingerprint(base.prefix.name, wanted, *placeholders)}"
    if not wanted:
        return Venv(base, context.cached("environments", name, fill))
    return Venv(base, cached_packages(context, "environments", name, request, fill))


def with_target_sysconfig(context: Context, plain: Venv, profile: Profile) -> Venv:
    """Return a copy of `plain`, made of links, whose sysconfig describes the target."""
    target = get_target_python(context, plain.base.version, profile) if profile.is_cross else None
    requirements = list(_target_requirements(context, plain, profile)) if target else []

    def fill(prefix: Path) -> None:
        _copy(plain, venv := replace(plain, prefix=prefix))
        values: dict[str, object] = {"target": None}
        if target:
            values = {
                "target": _add_target(venv, target, requirements),
                "variables": _sysconfig_overrides(target),
                "profile": profile,
                "venv": venv,
            }
        module = write_template(venv.site_packages / _CROSS_MODULE, values)
        module.with_suffix(".pth").write_text(f"import {module.stem}\n")

    key = fingerprint(
        [each.prefix.name for each in (plain.base, target) if each],
        [cache.inputs_of(each) for each in (plain.prefix, *requirements)],
        read_text(data_folder("toolchains") / f"{_CROSS_MODULE}.jinja"),
    )
    prefix = context.cached("environments", f"backend-{plain.base.version}-{key}", fill)
    return replace(plain, prefix=prefix, target=target)


def _install(venv: Venv, request: ResolveRequest, resolution: "Resolution") -> Iterator[Input]:
    """Install the resolved packages, and yield each as an input of the build."""
    files = resolution.fetch()
    resolution.install(venv.python)
    for installed in distributions(path=[str(venv.site_packages)]):
        if (name := canonicalize_name(installed.name)) in files:
            digest = file_digest(file) if (file := files[name]) else ""
            yield Input("python", request.group, name, installed.version, digest)


def _copy(plain: Venv, copy: Venv) -> None:
    """Link an environment's files into another, and point its scripts at the new Python."""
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


def _sysconfig_overrides(target: TargetPython) -> dict[str, str]:
    known = target.sysconfig()
    variables = {key: known[key] for key in ("EXT_SUFFIX", "SOABI", "MULTIARCH", "HOST_GNU_TYPE")}
    return variables | {"INCLUDEPY": str(target.prefix / f"include/python{target.version}")}


def _add_target(venv: Venv, python: TargetPython, requirements: list[Path]) -> Venv:
    """Add an inner environment on the target's Python, for scripts that load the new module."""
    inner = Venv(python, venv.prefix / "target")
    for folder in (inner.site_packages, inner.python.parent):
        folder.mkdir(parents=True)
    inner.python.symlink_to(python.executable)
    (inner.prefix / "pyvenv.cfg").write_bytes(
        b"home = %b\ninclude-system-site-packages = false\n" % bytes(python.executable.parent)
    )
    for prefix in requirements:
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


def _target_requirements(context: Context, venv: Venv, profile: Profile) -> Iterator[Path]:
    """Yield the target's wheel, unpacked, of each compiled build requirement with one."""
    libc, ledger = profile.libc, context.ledger
    # One for a newer libc still has the right headers.
    versions = (libc.version, _ANY_RELEASE[libc.kind])
    tags = dict.fromkeys(
        tag for it in versions for tag in platform_tags(it, profile.arch, libc.kind)
    )
    compiled = filter(_is_compiled, distributions(path=[str(venv.site_packages)]))
    for name, version in sorted((canonicalize_name(it.name), it.version) for it in compiled):
        wanted = (f"{name}=={version}",)
        request = ResolveRequest(
            "target", wanted, venv.base.version, venv.base.executable, tuple(tags)
        )
        if ledger.is_frozen and ledger.omits("python", request.group):
            continue
        may_be_uncached = context.offline and not ledger.is_frozen
        with suppress(UnavailableError if may_be_uncached else NoWheelsError):
            yield _unpack_target_wheel(context, request, name, version)


def _is_compiled(installed: Distribution) -> bool:
    """Return whether a package is compiled for one Python, and came from an index.

    A wheel of programs, such as CMake's, has no ABI tag.
    """
    has_abi = "-none-" not in (installed.read_text("WHEEL") or "-none-")
    return has_abi and not installed.read_text("direct_url.json")


def _unpack_target_wheel(
    context: Context, request: ResolveRequest, name: str, version: str
) -> Path:
    def fill(entry: Path, resolution: "Resolution") -> Iterator[Input]:
        if wheel := resolution.fetch()[name]:
            unpack(wheel, entry, request.python)
            yield Input("python", request.group, name, version, file_digest(wheel))

    key = fingerprint(request.requirements, request.platforms)
    return cached_packages(context, "environments", f"target-{request.python}-{key}", request, fill)
