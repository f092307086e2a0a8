"""The settings of `wheelhouse`: its options, and the arguments of `make_wheelhouse`.

`--help` reads this module, so it imports nothing heavy.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildkit.builder.settings import (
    OPTIONS,
    PACKAGE_OPTIONS,
    RUN_OPTIONS,
    UPGRADE,
    UPGRADE_PACKAGE,
    as_json,
)
from buildkit.core.options import options_of, setting, setting_like

if TYPE_CHECKING:
    from buildkit.target.profile import ProfileRef

_LONG_FORMS = {"-D": "--define", "-L": "--library-dir"}
_OPTION_IN_TEXT = (
    r"(?<!\S)(--[a-z-]+|-D(?= \w+=)|-L(?=[,.]))( (?!-|(?:or|and|to|for)\b)[^\s,;)]*[^\s,;).])?"
)


@dataclass(frozen=True)
class WheelhouseSettings:
    """What the user asks of a wheelhouse."""

    requirements: Sequence[str | Path] = setting(
        (), "[REQ...]", "Requirements, wheels, sdists or projects.", collect=tuple
    )
    profile: "ProfileRef" = setting_like(OPTIONS["profile"], "host")
    _: KW_ONLY
    requirement_files: Sequence[str | Path] = setting(
        (),
        "-r --requirement FILE",
        "A requirements file, a lock, pyproject.toml or environment.yml.",
        collect=tuple,
    )
    constraint_files: Sequence[str | Path] = setting(
        (), "-c --constraint FILE", "Limit the versions, as in pip.", collect=tuple
    )
    output: Path | str = setting_like(RUN_OPTIONS["output"], "wheelhouse")
    python: str | None = setting_like(OPTIONS["python"])
    compute: str | None = setting_like(OPTIONS["compute"])
    newest: bool = setting(False, "--newest", "Build a release rather than take an older wheel.")
    backport: bool = setting(True, "--no-backport", "Don't adapt wheels for a newer glibc.")
    build: Sequence[str] = setting(
        (), "--build NAME", "Build it, though it has a wheel.", collect=tuple
    )
    take: Sequence[str] = setting(
        (), "--take NAME", "Take its wheel, whatever the checks find.", collect=tuple
    )
    recipes: Sequence[Path] = setting(
        (), "--recipe DIR", "Your own recipe, or a folder of them.", kind=Path, collect=tuple
    )
    provided: Sequence[str] = setting_like(OPTIONS["provided"], ())
    ignore_hashes: bool = setting(
        False, "--ignore-hashes", "Keep only the versions of a hashed file."
    )
    allow_missing_extensions: bool = setting_like(OPTIONS["allow_missing_extensions"], False)
    allow_host_compiler: bool = setting_like(OPTIONS["allow_host_compiler"], False)
    allow_unpinned_downloads: bool = setting_like(OPTIONS["allow_unpinned_downloads"], False)
    allowed_paths: Sequence[Path] = setting_like(OPTIONS["allowed_paths"], ())
    test: bool = setting_like(OPTIONS["test"], True)
    test_command: str | None = setting(None, "--test-command CMD", "Run this on the target too.")
    test_requirements: Sequence[str] = setting(
        (), "--with WHEEL|REQ", "Install this for that command.", collect=tuple
    )
    jobs: int | None = setting_like(OPTIONS["jobs"])
    upgrade: bool = setting_like(UPGRADE, False)
    upgrade_packages: Sequence[str] = setting_like(UPGRADE_PACKAGE, ())
    locked: bool = setting(False, "--locked", "Make exactly what DIR/wheelhouse.json records.")
    lock: Path | None = setting(
        None, "--lock-file FILE", "Follow this wheelhouse.json instead.", kind=Path
    )
    dry_run: bool = setting(False, "--dry-run", "Print the plan and stop.")
    why: str | None = setting(None, "--why NAME", "Explain this package's version, and stop.")
    pins: Mapping[str, str] = field(default_factory=dict)
    """Versions to keep where they fit, by the normalised name, beyond those in the lock."""
    package_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    """`build_wheel`'s arguments for single packages, beyond [tool.buildkit.package.NAME]."""

    @property
    def is_locked(self) -> bool:
        """Whether a record is followed. Naming a lock file means using it too."""
        return self.locked or self.lock is not None

    def package_terms(self) -> Iterator[str]:
        """Yield each setting of a single package as a record lists it, without secrets."""
        for package, settings in self.package_settings.items():
            for name, value in settings.items():
                if name != "jobs" and not OPTIONS[name].variable:  # those only change the speed
                    flag = next(it for it in OPTIONS[name].usage.split() if it.startswith("--"))
                    is_paths = OPTIONS[name].kind is Path
                    stated = list(map(os.path.relpath, value)) if is_paths else value
                    shown = json.dumps(as_json(stated), sort_keys=True)
                    yield f"{flag}{'' if OPTIONS[name].is_switch else f' {shown}'} for {package}"


@dataclass(frozen=True)
class WheelhousesSettings(WheelhouseSettings):
    """The same for several targets: each of the profiles with each of the Pythons."""

    profile: "Sequence[ProfileRef]" = setting_like(OPTIONS["profile"], (), collect=tuple)  # type: ignore[assignment]
    _: KW_ONLY
    python: Sequence[str] = setting_like(OPTIONS["python"], (), collect=tuple)  # type: ignore[assignment]

    def for_target(self, profile: "ProfileRef", python: str | None) -> WheelhouseSettings:
        values = {each.name: getattr(self, each.name) for each in fields(WheelhouseSettings)}
        return replace(WheelhouseSettings(**values), profile=profile, python=python)


def as_package_advice(text: str, package: str) -> str:
    """Spell the options that only `wheel` has as keys of the package's table in pyproject.toml."""
    shared = options_of(WheelhouseSettings)
    own = [option for name, option in PACKAGE_OPTIONS.items() if name not in shared]
    flags = {it: option for option in own for it in option.usage.split() if it.startswith("--")}

    def as_key(match: re.Match[str]) -> str:
        if not (option := flags.get(flag := _LONG_FORMS.get(match[1], match[1]))):
            return match[0]
        if option.is_switch:
            return f"{flag[2:]} = true{match[2] or ''}"
        value = json.dumps(match[2].strip() if match[2] else option.usage.split()[-1])
        return f"{flag[2:]} = {f'[{value}]' if option.collect else value}"

    lines = text.split("\n")  # an indented one is a program's output
    advice = [it if it.startswith("    ") else re.sub(_OPTION_IN_TEXT, as_key, it) for it in lines]
    where = f"Such a key goes in pyproject.toml, under [tool.buildkit.package.{package}]."
    return text if advice == lines else "\n".join([*advice, where])
