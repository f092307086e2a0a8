"""The result of `buildkit bundle`, its printed summary, and its record.

The record, bundle.json, pins the bundle's inputs for --like and tells whether it has been edited.
"""

import json
import os
import shlex
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from buildkit.audit import Report
from buildkit.audit.findings import Finding
from buildkit.bundle.libos import Resources, absent_on
from buildkit.bundle.measure import Peak
from buildkit.bundle.simulate import RunOptions
from buildkit.bundle.stage import APP, LAUNCHER
from buildkit.core.files import file_digest, parse_toml, read_text
from buildkit.core.ledger import Input
from buildkit.records.formats import BUNDLE, JsonModel
from buildkit.records.lockfile import Pin
from buildkit.records.output_folder import OutputFolder
from buildkit.sandbox.test import SmokeResult

# Each says that a file may not load, or may take a path that fails. Only a run can tell.
_SETTLED_BY_A_RUN = (
    "absolute-rpath",
    "missing-path",
    "missing-syscall",
    "static-tls",
    "text-relocations",
)

T = TypeVar("T")

RECORD_FILE = "bundle.json"
_TEMPLATE = ".manifest.template"
_OWN_DIGEST = "record_digest"
# gramine-manifest fills in its loader, adds that to the trusted files, and gives each setting of
# SGX that the template leaves out one of these values.
_SET_BY_GRAMINE = ("loader.entrypoint", "sgx.trusted_files")
_SGX_DEFAULTS = (False, "none", "unspecified", "disabled")


@dataclass(frozen=True, kw_only=True)
class Bundle(JsonModel):
    """A bundle that has passed its audit and any test, or with `dry_run` the plan of one.

    Only an enclave has a `peak`, `resources` and `run_options`.
    """

    JSON_FIELDS = (
        *("folder", "libos", "name", "command", "debug", "host_variables"),
        *("resolved_as_wheelhouse", "peak", "headroom", "resources", "findings"),
        *("cautions", "test", "inputs", "production"),
        *("profile", "python", "backport", "archive", "dry_run", "packages", "included"),
    )

    folder: Path
    name: str
    profile: str
    python: str
    command: tuple[str, ...] = ()
    """What starts, where the bundle's tree is the root folder. A Lambda function has none."""
    audit: Report = field(default_factory=lambda: Report(()))
    test_result: SmokeResult | None = None
    inputs: tuple[Input, ...] = ()
    packages: tuple[str, ...] = ()
    """Each as NAME==VERSION."""
    included: tuple[Path, ...] = ()
    """With `dry_run`, the files that would go into /app."""
    archive: Path | None = None
    """The file that --as has asked for."""
    resolved_as_wheelhouse: bool = True
    """Whether its wheels are a whole set, chosen as `wheelhouse` chooses."""
    backport: bool = True
    dry_run: bool = False
    peak: Peak | None = None
    headroom: float | None = None
    resources: Resources | None = None
    cautions: tuple[str, ...] = ()
    debug: bool = False
    run_options: RunOptions | None = None

    @property
    def libos(self) -> str | None:
        return self.run_options.libos.title.lower() if self.run_options else None

    @property
    def host_variables(self) -> tuple[str, ...]:
        return self.run_options.host_variables if self.run_options else ()

    @property
    def production(self) -> dict[str, Any] | None:
        """An enclave's encrypted mounts and attestation, and the keys that its overlay sets."""
        return self.run_options.production.to_json() if self.run_options else None

    @property
    def findings(self) -> list[Finding]:
        return [each for artifact in self.audit.artifacts for each in artifact.findings]

    @property
    def test(self) -> dict[str, Any] | None:
        if not self.test_result:
            return None
        return {
            "output": self.test_result.output,
            "summary": self.test_result.summary,
            "command": self.run_options.test_command if self.run_options else None,
            "sandbox_proved": self.test_result.sandbox_proved,
            "cpu_proved": self.test_result.cpu_proved,
        }

    def describe(self, *, verbose: bool = False) -> str:
        """Return the summary that the command prints."""
        if self.dry_run:
            heading = (
                f"Plan: {self.archive or self.folder}, for {self.profile} and Python {self.python}"
            )
            files = (f"{APP}/{each}" for each in self.included)
            return "\n  ".join([heading, *self.packages, *files])
        warnings = [each for artifact in self.audit.artifacts for each in artifact.warnings]
        kinds = Counter(filter(None, map(_why_only_counted, warnings)))
        counted = " and ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
        hidden = f"; -v lists the warnings, {counted}" if kinds and not verbose else ""
        shown = (each for each in warnings if verbose or not _why_only_counted(each))
        lines = [
            f"audit: passed{hidden}",
            *(f"  warning: {each.file}: {each.message} [{each.rule}]" for each in shown),
            f"test: {self.test_result.summary if self.test_result else 'skipped'}",
            f"file: {self.archive or ''}",
            *self._describe_start(verbose=verbose),
        ]
        return "\n  ".join([str(self.folder), *(it for it in lines if not it.endswith(": "))])

    def _describe_start(self, *, verbose: bool) -> list[str]:
        """Return how to start it, and for an enclave also its limits."""
        peak, limits = self.peak, self.resources
        if not (self.run_options and peak and limits):
            return [f"start: {shlex.quote(str(self.folder / LAUNCHER))}"] if self.command else []
        libos, asked = self.run_options.libos, self.run_options.production
        by_hand = libos.by_hand(self.name, self.command, asked)
        return [
            f"debug: {'on, so the host can read its memory' if self.debug else ''}",
            f"peak: {peak.mapped_mb} MB mapped, {peak.threads} threads",
            f"memory: {peak.describe_parts(in_full=verbose)}",
            f"limits: {limits.memory_mb} MB, {limits.threads} threads, headroom {self.headroom:g}",
            f"not in {libos.title}: {', '.join(absent_on(self.run_options.profile.limits))}",
            *asked.describe(),
            f"start: cd {shlex.quote(str(self.folder))} && {by_hand}",
        ]


def _why_only_counted(warning: Finding) -> str:
    """Return why the summary counts a warning without listing it, or "" if it lists it."""
    if warning.file.startswith("python/") and "/site-packages/" not in warning.file:
        return "about Python itself"
    return "that did not stop the test" if warning.rule in _SETTLED_BY_A_RUN else ""


class BundleFolder:
    """The place of a bundle in the output folder, and the bundle that may lie there already."""

    def __init__(self, path: Path) -> None:
        self.path, self._record = path, path / RECORD_FILE
        # By inode, size and time: a bundle shares most of its files with the one that it replaces.
        self._known_digests: dict[tuple[int, ...], str] = {}

    def stored(self, key: str, kind: Callable[..., T]) -> T:
        """Return a value of the record that lies there, or an empty one of that kind."""
        if not self._record.exists():
            return kind()
        return BUNDLE.read(self._record, lambda stored: kind(stored.get(key, kind())))

    def archives(self) -> OutputFolder:
        """Return the output folder, with the files that --as has written there."""
        return OutputFolder(self.path.parent, self.stored("archives", dict), self._digest)

    def check_unmodified(self) -> None:
        """Fail if somebody has edited or added to the bundle there, which would be lost."""
        if not self.path.exists():
            return
        edited = list(_edited_manifests(self.path))
        record = BUNDLE.read(self._record, dict) if self._record.exists() else {}
        if record.get(_OWN_DIGEST) not in (None, _record_digest(record)):
            edited.append(RECORD_FILE)
        folder = OutputFolder(self.path, self.stored("digests", dict), self._digest)
        hint = (
            "A file for --overlay keeps an enclave's own settings." if record.get("libos") else ""
        )
        folder.check_whole_replaceable(_recorded_names(self.path), edited, hint)

    def write_record(self, new: Path, fields: dict[str, Any]) -> None:
        """Write bundle.json into the new bundle, with a digest of each entry and one of itself."""
        digests = {name: self._digest(new / name) for name in _recorded_names(new)}
        record = json.loads(BUNDLE.dumps({**fields, "digests": digests}))  # hashed once redacted
        record[_OWN_DIGEST] = _record_digest(record)
        (new / RECORD_FILE).write_text(BUNDLE.dumps(record), "utf-8")

    def _digest(self, path: Path) -> str:
        """Return a digest that changes with any name, contents or execute bit, bytecode aside."""
        if not path.is_dir():
            return self._content(str(path), path.lstat())
        digest = sha256()
        for parent, folders, names in os.walk(path):
            links = [each for each in folders if Path(parent, each).is_symlink()]
            folders[:] = sorted({*folders} - {"__pycache__"})
            for file in (f"{parent}/{name}" for name in sorted([*names, *links])):
                status, name = os.lstat(file), file.removeprefix(f"{path}/")
                content = self._content(file, status)
                digest.update(os.fsencode(f"{name}\0{content}\0{status.st_mode & 0o100}\0"))
        return digest.hexdigest()

    def _content(self, file: str, status: os.stat_result) -> str:
        """Return a file's digest, or a link's target."""
        identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if identity not in self._known_digests:
            read = Path.readlink if stat.S_ISLNK(status.st_mode) else file_digest
            self._known_digests[identity] = str(read(Path(file)))
        return self._known_digests[identity]


@dataclass(frozen=True)
class Earlier:
    """What the record of an earlier bundle says for --like, or for the next in its folder."""

    inputs: tuple[Input, ...] = ()
    resolved_as_wheelhouse: bool = False
    backport: bool = True
    profile: str = ""
    python: str = ""


def read_earlier(record: Path | None) -> Earlier:
    def parse(stored: dict[str, Any]) -> Earlier:
        inputs = tuple(Pin(**each).as_input() for each in stored["inputs"])
        as_wheelhouse = bool(stored.get("resolved_as_wheelhouse"))
        target = stored.get("profile", ""), stored.get("python", "")
        return Earlier(inputs, as_wheelhouse, bool(stored.get("backport")), *target)

    return BUNDLE.read(record, parse) if record else Earlier()


def _record_digest(record: Mapping[str, Any]) -> str:
    fields = {key: value for key, value in record.items() if key != _OWN_DIGEST}
    return sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _edited_manifests(folder: Path) -> Iterator[str]:
    """Yield the name of each manifest whose settings are not those of its template."""
    for template in folder.glob(f"*{_TEMPLATE}"):
        if not (manifest := template.with_suffix("")).is_file() or not manifest.stat().st_size:
            continue
        try:
            stated, found = (
                dict(_settings(parse_toml(read_text(each), each))) for each in (template, manifest)
            )
        except ValueError:
            yield manifest.name
            continue
        added = (key for key in found.keys() - stated.keys() if key.startswith("sgx."))
        if found != stated | {key: found[key] for key in added if found[key] in _SGX_DEFAULTS}:
            yield manifest.name


def _settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a manifest's values by their dotted keys, but for those that Gramine sets."""
    for key, value in table.items():
        if (name := prefix + key) not in _SET_BY_GRAMINE:
            yield from _settings(value, f"{name}.") if isinstance(value, dict) else [(name, value)]


def _recorded_names(folder: Path) -> list[str]:
    """Return the folder's entries, but for the record and what Gramine makes of a template.

    Those hold only for this tree, and are replaced with it.
    """
    names = [each.name.removesuffix(_TEMPLATE) for each in folder.glob(f"*{_TEMPLATE}")]
    derived = {name + suffix for name in names for suffix in (".manifest", ".manifest.sgx", ".sig")}
    return sorted({path.name for path in folder.iterdir()} - {RECORD_FILE, *derived})
