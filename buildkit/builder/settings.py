"""The settings of a build: what the user asks for, stated once.

The commands' options, the API's arguments, the reuse key and the report all derive from `Settings`.
The command line reads this module before anything else, so it imports nothing heavy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildkit.core.options import Option, options_of, setting, split_pairs
from buildkit.core.redaction import conceal, may_be_secret, redact

if TYPE_CHECKING:
    from buildkit.target.profile import ProfileRef

ConfigSettings = Mapping[str, str | Sequence[str]]


def _parse_defines(texts: Sequence[str]) -> dict[str, str]:
    # CMake's KEY:TYPE=VALUE is accepted too.
    return {key.partition(":")[0]: value for key, value in split_pairs("-D", texts)}


def parse_environment(texts: Sequence[str]) -> dict[str, str]:
    """Return the variables that the values of --env set."""
    return dict(split_pairs("--env", texts))


def parse_config_settings(texts: Sequence[str]) -> ConfigSettings:
    """Return the table that the values of -C give. As with pip, a repeated key gives a list."""
    values: dict[str, list[str]] = {}
    for key, value in split_pairs("-C", texts):
        values.setdefault(key, []).append(value)
    return {key: each if each[1:] else each[0] for key, each in values.items()}


@dataclass(frozen=True)
class Settings:
    """The options of `wheel`, `build`, `lock`, `fetch` and `worker`."""

    source: str | Path
    profile: "ProfileRef" = setting(
        "host", "--profile NAME|FILE", "The target; see 'buildkit profiles'."
    )
    _: KW_ONLY
    python: str | None = setting(
        None, "--python VERSION", "As 3.12 or 3.14t. Default: the profile's, or buildkit's own."
    )
    tree: Path | None = setting(None, "--source PATH", "A tree or sdist for the recipe.", kind=Path)
    compute: str | None = setting(
        None, "--compute GPUS", "The GPUs: 8.6, 9.0+PTX, A100, native or none.", collect=",".join
    )
    cuda: str | Path | None = setting(
        None, "--cuda VERSION|PATH", "The CUDA toolkit. Default: one that fits."
    )
    features: Sequence[str] = setting(
        (), "--feature NAME", "A feature of the recipe, such as cudnn.", collect=tuple
    )
    as_library: bool = setting(False, "--library", "Prepare for 'build', and not for 'wheel'.")
    jar: bool = setting(False, "--jar", "Also make the library's jar for Java.")
    defines: Mapping[str, str] | None = setting(
        None, "-D --define KEY=VALUE", "Set a CMake variable.", collect=_parse_defines
    )
    config_settings: ConfigSettings | None = setting(
        None,
        "-C --config-settings --config-setting KEY=VALUE",
        "A setting of the project's backend.",
        collect=parse_config_settings,
    )
    environment: Mapping[str, str] | None = setting(
        None, "--env KEY=VALUE", "Set a variable for the build.", collect=parse_environment
    )
    native_libraries: Sequence[str] = setting(
        (), "--native-library NAME", "Link against this, such as libyaml.", collect=tuple
    )
    find_libraries: bool = setting(
        True, "--no-find-libraries", "Supply no native library that was not named."
    )
    library_dirs: Sequence[Path] = setting(
        (), "-L --library-dir DIR", "Find libraries to bundle here too.", kind=Path, collect=tuple
    )
    allowed_paths: Sequence[Path] = setting(
        (), "--allow-path PATH", "Let the build use this path here.", kind=Path, collect=tuple
    )
    provided: Sequence[str] = setting(
        (), "--provided SONAME", "A library that the target has.", collect=tuple
    )
    requirements: Sequence[str] = setting(
        (), "--with WHEEL|REQ", "Install this for the test.", collect=tuple
    )
    test_command: str | None = setting(
        None, "--test-command CMD", "Run this on the target as the test."
    )
    test: bool = setting(True, "--no-test", "Leave out the test.")
    tuning: bool = setting(True, "--no-tuning", "Compile file by file, as upstream does.")
    allow_missing_extensions: bool = setting(
        False,
        "--allow-missing-extensions",
        "Accept a wheel without the extensions that failed to compile.",
    )
    allow_host_compiler: bool = setting(
        False, "--allow-host-compiler", "Accept code that this machine's own compiler has made."
    )
    allow_unpinned_downloads: bool = setting(
        False,
        "--allow-unpinned-downloads",
        "With --locked, accept what the project downloads by itself.",
    )
    jobs: int | None = setting(None, "-j --jobs N", "Default: what CPU and memory allow.", kind=int)
    compiler_cache: str | None = setting(
        None,
        "--compiler-cache URL",
        "A shared Redis or HTTP cache.",
        variable="BUILDKIT_COMPILER_CACHE",
    )
    conan_remote: str | None = setting(
        None,
        "--conan-remote URL",
        "A remote that shares Conan's binaries.",
        variable="BUILDKIT_CONAN_REMOTE",
    )
    distcc: str | None = setting(
        None,
        "--distcc HOSTS",
        "Compile on these too: HOST[:PORT][/JOBS],...",
        variable="BUILDKIT_DISTCC",
    )
    lock: Path | None = setting(
        None, "--lock-file FILE", "Use this lock, not buildkit.lock.", kind=Path
    )
    verify_reproducible: bool = setting(
        False, "--verify-reproducible", "Build twice from nothing, and compare."
    )

    @property
    def names_gpus(self) -> bool:
        return self.compute is not None or self.cuda is not None

    @property
    def forbids_downloads(self) -> bool:
        return self.lock is not None and not self.allow_unpinned_downloads

    @property
    def secrets(self) -> set[str]:
        """The values of -D, -C and --env that `conceal` hides."""
        tables = (self.defines or {}, self.config_settings or {}, self.environment or {})
        values = (value for table in tables for value in table.values())
        texts = (it for each in values for it in ([each] if isinstance(each, str) else each))
        return {text for text in texts if may_be_secret(text)}

    def for_reuse_key(self) -> dict[str, object]:
        """Return the settings that must be unchanged for an earlier wheel to be reused."""
        key = {name: getattr(self, name) for name in OPTIONS if name not in _NOT_IN_REUSE_KEY}
        # What an unlocked build has downloaded must not stay for a locked one.
        return key | {"forbids_downloads": self.forbids_downloads}

    def to_json(self) -> dict[str, object]:
        return {each.name: as_json(getattr(self, each.name)) for each in fields(Settings)}


OPTIONS = options_of(Settings)
_NOT_IN_REUSE_KEY = (
    *("profile", "python", "tree", "lock"),  # the key holds what these were resolved to
    *("jar", "requirements", "test_command", "test"),  # these act on the finished wheel
    *("allow_missing_extensions", "allow_host_compiler", "allow_unpinned_downloads"),
    *("jobs", "compiler_cache", "conan_remote", "distcc"),  # these only change the speed
)
_OF_THE_WHOLE_SET = (
    *("profile", "python", "lock", "as_library", "jar", "tree", "provided"),
    *("test", "test_command", "requirements"),
)
PACKAGE_OPTIONS = {name: it for name, it in OPTIONS.items() if name not in _OF_THE_WHOLE_SET}
"""The options of `wheel` that one package of a set may have."""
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
UPGRADE = Option("--upgrade", "Choose the newest releases, whatever is pinned.")
UPGRADE_PACKAGE = Option("-P --upgrade-package NAME", "Upgrade only this package.", collect=tuple)


def conceal_values(table: ConfigSettings | None) -> dict[str, str | list[str]]:
    """Return the table with `conceal` applied to each value."""
    return {
        key: conceal(value) if isinstance(value, str) else list(map(conceal, value))
        for key, value in (table or {}).items()
    }


def as_json(value: Any) -> object:
    """Return a setting's value as a report shows it, without secrets."""
    if isinstance(value, str | Path):
        return redact(str(value))
    if isinstance(value, Mapping):
        return conceal_values(value)
    if isinstance(value, Sequence):
        return list(map(as_json, value))
    return getattr(value, "name", value)  # a profile goes by its name
