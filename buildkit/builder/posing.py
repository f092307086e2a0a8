"""A build's Python that describes the target to the backend, while it runs on this machine."""

import os
from dataclasses import replace
from pathlib import Path

from buildkit.builder.venv import Venv, built_with
from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.data import data_folder
from buildkit.core.files import link_file, link_tree, read_text
from buildkit.targets.profile import Profile
from buildkit.toolchain.pythons import get_target_python
from buildkit.toolchain.render import write_template

_POSER = "buildkit_target.py"


def pose_as_target(context: Context, plain: Venv, profile: Profile) -> Venv:
    """A copy of `plain`, made of links to its files."""
    target = get_target_python(context, plain.base.version, profile) if profile.is_cross else None

    def fill(prefix: Path) -> None:
        _copy(plain, venv := replace(plain, prefix=prefix, target=target))
        values = {"variables": _variables(venv), "arch": target and profile.arch}
        module = write_template(venv.site_packages / _POSER, values)
        module.with_suffix(".pth").write_text(f"import {module.stem}\n")

    key = fingerprint(
        (plain.prefix.name, cache.inputs_of(plain.prefix), target and target.prefix.name),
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


def _variables(venv: Venv) -> dict[str, str]:
    if not (target := venv.target):
        return {}
    known = built_with(target)
    variables = {key: known[key] for key in ("EXT_SUFFIX", "SOABI", "MULTIARCH", "HOST_GNU_TYPE")}
    return variables | {"INCLUDEPY": str(target.prefix / f"include/python{target.version}")}
