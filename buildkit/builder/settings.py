"""What the user asks of a build, stated once.

The commands' options, the API's arguments, the reuse key and the report all derive from `Settings`.
The command line reads this module before anything else, so it imports nothing heavy.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildkit.core.errors import InputError
from buildkit.core.redaction import redact

if TYPE_CHECKING:
    from buildkit.targets.profile import ProfileRef

ConfigSettings = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class Option:
    """How a setting is written on the command line."""

    usage: str
    """Its names, and its metavariable unless it is a switch: "-j --jobs N"."""
    help: str
    _: KW_ONLY
    kind: type = str
    """Of one value."""
    collect: Callable[[list[Any]], object] | None = None
    """Makes the setting from the values of an option that may be repeated."""
    variable: str | None = None
    """An environment variable that gives its default. Such a value may hold a password."""
    in_reuse_key: bool = True
    """False if it cannot change the wheel, or if the key holds what it was resolved to."""

    @property
    def is_switch(self) -> bool:
        return self.usage.split()[-1].startswith("-")


def _setting(default: object, usage: str, help: str, **details: Any) -> Any:
    option = Option(usage, help, **details)
    return field(default=default, metadata={"option": option}, repr=not option.variable)


def _server(usage: str, help: str, variable: str) -> Any:
    return _setting(None, usage, help, variable=variable, in_reuse_key=False)


def _pairs(option: str, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    for text in texts:
        key, sign, value = text.partition("=")
        if not sign:
            raise InputError(f"{option} {text} has no value.", f"Write {option} {text}=VALUE.")
        yield key, value


def _parse_defines(texts: Sequence[str]) -> dict[str, str]:
    # CMake's KEY:TYPE=VALUE is accepted too.
    return {key.partition(":")[0]: value for key, value in _pairs("-D", texts)}


def parse_environment(texts: Sequence[str]) -> dict[str, str]:
    return dict(_pairs("--env", texts))


def parse_config_settings(texts: Sequence[str]) -> ConfigSettings:
    """As with pip, a repeated key gives a list."""
    values: dict[str, list[str]] = {}
    for key, value in _pairs("-C", texts):
        values.setdefault(key, []).append(value)
    return {key: each if each[1:] else each[0] for key, each in values.items()}


@dataclass(frozen=True)
class Settings:
    source: str | Path
    profile: "ProfileRef" = _setting(
        "host", "--profile NAME|FILE", "The target; see 'buildkit profiles'.", in_reuse_key=False
    )
    _: KW_ONLY
    python: str | None = _setting(
        None,
        "--python VERSION",
        "As 3.12 or 3.14t. Default: the profile's, or buildkit's own.",
        in_reuse_key=False,
    )
    tree: Path | None = _setting(
        None, "--source PATH", "A tree or sdist for the recipe.", kind=Path, in_reuse_key=False
    )
    compute: str | None = _setting(
        None, "--compute GPUS", "The GPUs: 8.6, 9.0+PTX, A100, native or none.", collect=",".join
    )
    cuda: str | Path | None = _setting(
        None, "--cuda VERSION|PATH", "The CUDA toolkit. Default: one that fits."
    )
    features: Sequence[str] = _setting(
        (), "--feature NAME", "A feature of the recipe, such as cudnn.", collect=tuple
    )
    as_library: bool = _setting(False, "--library", "Prepare for 'build', and not for 'wheel'.")
    jar: bool = _setting(
        False, "--jar", "Also make the library's jar for Java.", in_reuse_key=False
    )
    defines: Mapping[str, str] | None = _setting(
        None, "-D --define KEY=VALUE", "Set a CMake variable.", collect=_parse_defines
    )
    config_settings: ConfigSettings | None = _setting(
        None,
        "-C --config-settings --config-setting KEY=VALUE",
        "A setting of the project's backend.",
        collect=parse_config_settings,
    )
    environment: Mapping[str, str] | None = _setting(
        None, "--env KEY=VALUE", "Set a variable for the build.", collect=parse_environment
    )
    native_libraries: Sequence[str] = _setting(
        (), "--native-library NAME", "Link against this, such as libyaml.", collect=tuple
    )
    library_dirs: Sequence[Path] = _setting(
        (), "-L --library-dir DIR", "Find libraries to bundle here too.", kind=Path, collect=tuple
    )
    provided: Sequence[str] = _setting(
        (), "--provided SONAME", "A library that the target has.", collect=tuple
    )
    requirements: Sequence[str] = _setting(
        (), "--with WHEEL|REQ", "Install this for the test.", collect=tuple, in_reuse_key=False
    )
    test_command: str | None = _setting(
        None, "--test-command CMD", "Run this on the target as the test.", in_reuse_key=False
    )
    test: bool = _setting(True, "--no-test", "Leave out the test.", in_reuse_key=False)
    tuning: bool = _setting(True, "--no-tuning", "Compile file by file, as upstream does.")
    jobs: int | None = _setting(
        None, "-j --jobs N", "Default: what CPU and memory allow.", kind=int, in_reuse_key=False
    )
    compiler_cache: str | None = _server(
        "--compiler-cache URL", "A shared Redis or HTTP cache.", "BUILDKIT_COMPILER_CACHE"
    )
    conan_remote: str | None = _server(
        "--conan-remote URL", "A remote that shares Conan's binaries.", "BUILDKIT_CONAN_REMOTE"
    )
    distcc: str | None = _server(
        "--distcc HOSTS", "Compile on these too: HOST[:PORT][/JOBS],...", "BUILDKIT_DISTCC"
    )
    lock: Path | None = _setting(
        None, "--lock-file FILE", "Use this lock, not buildkit.lock.", kind=Path, in_reuse_key=False
    )
    verify_reproducible: bool = _setting(
        False, "--verify-reproducible", "Build twice from nothing, and compare."
    )

    @property
    def names_gpus(self) -> bool:
        return self.compute is not None or self.cuda is not None

    def for_reuse_key(self) -> dict[str, object]:
        return {name: getattr(self, name) for name, each in OPTIONS.items() if each.in_reuse_key}

    def to_json(self) -> dict[str, object]:
        return {each.name: as_json(getattr(self, each.name)) for each in fields(Settings)}


OPTIONS: dict[str, Option] = {
    each.name: each.metadata["option"] for each in fields(Settings) if each.metadata
}
ONE_BUILD_EACH = ("profile", "python")
"""On the command line these may be repeated, and each pair of them is a build."""
RUN_OPTIONS = {
    "locked": Option("--locked", "Use exactly what buildkit.lock pins, or refuse."),
    "offline": Option("--offline", "Use only what is already in the cache."),
    "require_sandbox": Option("--require-sandbox", "Fail where only the weaker check is possible."),
    "verbose": Option("-v --verbose", "Show the log as it grows."),
    "output": Option("-o --output DIR", "The folder for the results.", kind=Path),
}
"""What the commands take beside the settings, and a project's [tool.buildkit] may give too."""
# Reports are handed on with their wheels.
_SECRET = re.compile(r"(?i)(^|[_.-])(token|secret|passw(or)?d|key)$")


def as_json(value: Any) -> object:
    if isinstance(value, str | Path):
        return redact(str(value))
    if isinstance(value, Mapping):
        return {key: "****" if _SECRET.search(key) else as_json(it) for key, it in value.items()}
    if isinstance(value, Sequence):
        return list(map(as_json, value))
    return getattr(value, "name", value)  # a profile goes by its name
