"""Find out which native libraries a build needs, when nobody has named them.

A project may declare them in its [external] table. Otherwise the build itself shows them: buildkit
reads what it has asked for in vain, supplies that from the table of libraries, and builds again.
The outcome is remembered in the workspace, and pinned by a lock.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from packaging.markers import InvalidMarker, Marker

from buildkit.builder.env.libraries import asked_file, fetch_packages
from buildkit.builder.plan import Plan, Workspace, workspace_name
from buildkit.builder.source.prebuilt import BUILD_SCRIPT, SOURCE_SUFFIXES
from buildkit.builder.source.project_settings import pyproject_of
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildkitError, CheckFailedError, UnavailableError
from buildkit.core.files import text_if_readable, walk_files, write_if_changed
from buildkit.core.ledger import Input
from buildkit.explain.match import missing_dependencies
from buildkit.network.conda import SolveError
from buildkit.recipe.libraries import known_libraries, library_named
from buildkit.target.policy import target_policy

_MEMORY = "added-libraries.json"
# An entry of [external], as "dep:generic/libpq; MARKER". It captures the name and the marker.
_EXTERNAL = re.compile(r"(?:dep|pkg):[\w.-]+/(?:[^@?#;]*/)?([^/@?#;\s]+)[^;]*(?:;(.*))?")
_INCLUDE = re.compile(r"""(?:# *include *|cdef extern from +)["'<]+([\w./+-]+)""")
_QUOTED_HEADER = re.compile(r"""["'<]([\w./+-]+\.h)["'>]""")
_PYTHON_BUILD_SCRIPT = re.compile(r"\w*(setup|build|config)\w*\.py")
_NAME = r"([\w./+-]+)"
# How Meson, Autoconf and CMake report a search that found nothing, even if they then go on.
_FAILED_PROBE = re.compile(
    rf'Has header "{_NAME}".* NO\b|(?:Library|[Dd]ependency) {_NAME} found: NO'
    rf"|checking for {_NAME}\.\.\. no"
    rf'|Could NOT find {_NAME}|configuration file provided by\s+"{_NAME}"'
)
# A setup.py says in its own words that it lacks a header or a program.
_COMPLAINT = re.compile(
    r"(?i)not found|no such file|not (be )?(find|found|locate)|unable to|missing|failed"
)
_HEADER = re.compile(r"(?<![\w./-])\w[\w/+-]*\.h\b(?!:\d)")  # not as the place of an error
_COMPILER_ERROR = re.compile(r"(?m)^(\S+?):\d+:\d+: error: (?!#error)")
_BY_HAND = "To choose them yourself, pass --no-find-libraries, and --native-library for each."


def with_known_libraries(
    context: Context, plan: Plan, pins: Collection[Input], *, is_frozen: bool
) -> Plan:
    """Return the plan with the libraries that are known before it runs.

    Those are the pinned ones if a lock binds it. Otherwise they are the last build's, or failing
    that the pinned and the declared ones.
    """
    pinned = [pin.name for pin in pins if pin.kind == "library"]
    if is_frozen or not plan.settings.find_libraries:
        return _with_added(plan, pinned if is_frozen else ())
    if remembered := _recall(context, plan):
        return _with_added(plan, remembered["added"])
    return _with_added(_with_added(plan, pinned), _declared(context, plan))


class LibrarySearch:
    """Decides after each attempt at a build whether to try again, and with which libraries.

    Its methods pass libraries as mappings from the table's name to the header, program or package
    by which the build has asked for it.
    """

    def __init__(self, context: Context, plan: Plan, workspace: Workspace) -> None:
        self.plan = plan
        """The plan of the next attempt."""
        self.is_complete = True
        """False if the build has gone without a library only because of --offline."""
        self._context, self._workspace = context, workspace
        self._declined = set(_recall(context, plan).get("declined", ()))
        """Optional libraries that the target cannot have, or that break the build."""
        self._fallbacks: list[Plan] = []
        """The plans that compiled, and were then given optional libraries."""
        self._attempts, self._has_compiled = 0, False
        self._used_before = set(context.ledger.used)
        self._entries_before = set(context.ledger.entries)
        self._may_add = plan.settings.find_libraries and not context.ledger.is_frozen
        # A recipe says which of a project's optional libraries it is to have.
        self._wants_optional = self._may_add and not plan.source.recipe_folder

    @property
    def may_find_more(self) -> bool:
        """Whether only a build can tell if the project wants a library. It reads the source."""
        is_unknown = self._wants_optional and not _recall(self._context, self.plan)
        return is_unknown and bool(self._libraries_for(_mentioned(self._workspace.tree)))

    def start_attempt(self) -> Plan:
        """Forget the inputs and the log of an earlier attempt, and return the plan to run."""
        ledger, log = self._context.ledger, self._workspace.log
        ledger.used, ledger.entries = set(self._used_before), set(self._entries_before)
        if self._attempts and log.exists():
            log.rename(log.with_suffix(f".attempt-{self._attempts}.log"))
        self._attempts, self._has_compiled = self._attempts + 1, False
        asked_file(self._workspace).unlink(missing_ok=True)
        ledger.record(self.plan.library_inputs)
        return self.plan

    def add_optional(self) -> bool:
        """After a successful compilation, add what it went without. Return whether there is any."""
        self._has_compiled, compiled = True, self.plan
        if not self._wants_optional:
            return False
        log = text_if_readable(self._workspace.log)
        names = _probes(self._workspace, log) + _headers_in_scripts(self._workspace.tree)
        if "error:" in log:  # of a test program; this spares most builds the reading of patterns
            names += missing_dependencies(log)
        if is_added := self._add(self._optional(names)):
            self._fallbacks.append(compiled)
        return is_added

    def recover(self, error: BuildkitError) -> None:
        """After a failed attempt, choose the libraries for another one, or raise the error."""
        may_lack = not (self._has_compiled or isinstance(error, CheckFailedError))
        lacked, causes = _lacked_by_failure(self._workspace) if may_lack else ([], [])
        if not self._may_add:
            raise _with_advice(error, self._advice_on(self._libraries_for(lacked)))
        # The optional ones come all at once, since an attempt takes time.
        optional, in_scripts = self._optional(lacked), _headers_in_scripts(self._workspace.tree)
        if optional and self._add(self._optional(in_scripts) | optional):
            return
        if self._fallbacks:
            self._fall_back(error)
            return
        # Any other comes alone, so that the build gains none that it can do without.
        required = dict(list(self._libraries_for(causes).items())[-1:])
        if required.keys() <= optional.keys() or not self._add(required):
            added = ", ".join(self.plan.added_libraries)
            raise _with_advice(error, f"buildkit has added {added}. {_BY_HAND}" if added else "")

    def remember(self) -> None:
        """Record the outcome, so that the next build starts with the right libraries."""
        if self._may_add and self.is_complete:
            record = {
                "key": _memory_key(self.plan),
                "added": self.plan.added_libraries,
                "declined": sorted(self._declined),
            }
            write_if_changed(self._workspace.folder / _MEMORY, json.dumps(record))

    def _libraries_for(self, names: Iterable[str]) -> dict[str, str]:
        """Return the libraries that go by these names, and that the plan lacks, in that order."""
        present = set(map(_short_name, self.plan.native_libraries))
        return {
            library: name
            for name in dict.fromkeys(names)
            for library in _libraries_named(name)
            if library not in present
        }

    def _optional(self, names: Iterable[str]) -> dict[str, str]:
        """Return those libraries for these names that a build gets even if it can do without."""
        libraries = self._libraries_for(names) if self._wants_optional else {}
        # A project with its own copy of a library falls back on that, as for its published wheels.
        unwanted = self._declined | (_vendored(self._workspace.tree) if libraries else set())
        return {
            library: name
            for library, name in libraries.items()
            if library not in unwanted and not known_libraries()[library].only_if_required
        }

    def _fall_back(self, error: BuildkitError) -> None:
        """Go back to the last plan that compiled. A failed download is no reason to."""
        if isinstance(error, UnavailableError):
            if not self._context.offline:
                raise error
            self.is_complete = False
        failed, self.plan = self.plan, self._fallbacks.pop()
        optional = sorted({*failed.added_libraries} - {*self.plan.added_libraries})
        self._declined.update(map(_short_name, optional))
        self._context.warn(
            f"The build fails with {', '.join(optional)}, which it can do without, so it goes "
            f"without: {error.cause}"
        )

    def _advice_on(self, libraries: Mapping[str, str]) -> str:
        """Say how to give these libraries to a build that may not have any added."""
        if not libraries:
            return ""
        if self.plan.settings.find_libraries:
            how = f"pin it with {self._context.ledger.upgrade}"
        else:
            how = f"name it with --native-library {list(libraries)[-1]}"
        return f"If it needs {' or '.join(libraries)}, {how}."

    def _add(self, libraries: Mapping[str, str]) -> bool:
        """Add those of the libraries that the target can have. Return whether there are any."""
        before, names = self.plan, list(libraries)
        if names and not self._try_conda(names):
            for name in names:
                if len(names) > 1 and self._try_conda([name]):
                    continue
                if reference := known_libraries()[name].conan:
                    self.plan = _with_added(self.plan, [reference])
                else:
                    self._decline(name, libraries[name])
        new = [it for it in self.plan.added_libraries if it not in before.added_libraries]
        if listed := ", ".join(f"{it} (for {libraries[_short_name(it)]})" for it in new):
            self._context.note(f"Building {self.plan.recipe.name} again, with {listed}")
        return bool(new)

    def _decline(self, name: str, asked_for: str) -> None:
        """Go without a library that cannot be had, and warn unless the target has its own."""
        self._declined.add(name)
        profile, stems = self.plan.profile, [f"lib{it}" for it in known_libraries()[name].links]
        if not any(it.partition(".so")[0] in stems for it in target_policy(profile).libraries):
            where = "in the cache" if self._context.offline else f"for {profile.name}"
            self._context.warn(f"The build asks for {asked_for}, but there is no {name} {where}.")

    def _try_conda(self, names: Iterable[str]) -> bool:
        """Add the libraries if conda-forge has them, together with those so far."""
        if self.plan.profile.libc.kind != "glibc":
            return False
        plan = _with_added(self.plan, names)
        try:
            fetch_packages(self._context, plan)
        except SolveError:
            return False
        except UnavailableError:
            if not self._context.offline:
                raise
            self.is_complete = False
            return False
        self.plan = plan
        return True


def _with_added(plan: Plan, names: Iterable[str]) -> Plan:
    """Return the plan with these libraries too, except those that it has in any version."""
    named = set(map(_short_name, plan.native_libraries))
    new = {name for name in names if _short_name(name) not in named}
    return replace(plan, added_libraries=tuple(sorted({*plan.added_libraries, *new})))


def _short_name(text: str) -> str:
    """Return the table's name for a library that is given with a version, or as a reference."""
    name = re.split(r"[=/]", text.strip().lower())[0]
    return library_named(name) or name


def _with_advice(error: BuildkitError, advice: str) -> BuildkitError:
    error.cure = "\n".join(filter(None, (advice, error.cure)))
    return error


def _libraries_named(name: str) -> Iterator[str]:
    """Yield the libraries that have a header, a program, a package or a -l flag of that name."""
    for key, it in known_libraries().items():
        others = map(str.lower, (*it.programs, *it.pkg_config, *it.cmake, *it.links))
        if name.lower() in others or any(fnmatchcase(name, header) for header in it.headers):
            yield key


@cache
def _known_programs() -> set[str]:
    return {name for library in known_libraries().values() for name in library.programs}


def _memory_key(plan: Plan) -> str:
    """Return a key for all that may change what a project asks for, apart from its code."""
    settings = (plan.defines, plan.user_defines, plan.config_settings, plan.environment)
    named = (plan.recipe.needs.libraries, plan.settings.native_libraries)
    declared = None if plan.source.recipe_folder else pyproject_of(plan.source).data.get("external")
    folder = plan.source.project_folder if plan.source.local else None
    scripts = (
        [it for it in sorted(folder.glob("*")) if BUILD_SCRIPT.fullmatch(it.name)] if folder else []
    )
    return fingerprint(settings, named, declared, [text_if_readable(each) for each in scripts])


def _recall(context: Context, plan: Plan) -> dict[str, list[str]]:
    """Return what `remember` has recorded of such a build, or nothing."""
    with suppress(OSError, ValueError, KeyError):
        record = json.loads((context.home / "builds" / workspace_name(plan) / _MEMORY).read_bytes())
        if record["key"] == _memory_key(plan):
            return {key: record[key] for key in ("added", "declined")}
    return {}


def _declared(context: Context, plan: Plan) -> Iterator[str]:
    """Yield the libraries that the project's [external] table requires, as in PEP 725."""
    if plan.source.recipe_folder:
        return
    pyproject, keys = pyproject_of(plan.source), ("external", "host-requires")
    target = {"platform_machine": plan.profile.arch, "python_version": plan.python.rstrip("t")}
    for text in pyproject.strings(*keys):
        match = _EXTERNAL.fullmatch(text.strip())
        try:
            applies = match and (not match[2] or Marker(match[2]).evaluate(target))
        except InvalidMarker:
            match = None
        if not match:
            fix = 'Write it as in "dep:generic/libpq", with any marker after a semicolon.'
            raise pyproject.error(keys, f"'{text}' does not name an external dependency.", fix)
        if not applies or "/compiler/" in text:
            continue
        name = match[1].lower()
        key = library_named(name) or library_named(f"lib{name}")
        if key and plan.profile.libc.kind == "glibc":
            yield key
        elif key and (reference := known_libraries()[key].conan):
            yield reference
        elif not plan.settings.native_libraries:
            context.warn(
                f"The project requires {name}, which buildkit does not have for "
                f"{plan.profile.name}. If the build fails, name a package with --native-library."
            )


def _probes(workspace: Workspace, log: str) -> list[str]:
    """Return the names that the build has looked for in vain, whether or not it needs them."""
    queries = re.findall(r"[\w.+-]+", text_if_readable(asked_file(workspace)))
    return queries + [name for groups in _FAILED_PROBE.findall(log) for name in groups if name]


def _lacked_by_failure(workspace: Workspace) -> tuple[list[str], list[str]]:
    """Return the names that a failed build has lacked, and those that may be why it has failed.

    The likeliest cause comes last.
    """
    log = text_if_readable(workspace.log)
    errors = missing_dependencies(log)
    # No optional library fixes a mistake in the project's code. A test program lies elsewhere.
    tree, names = workspace.tree.resolve(), _COMPILER_ERROR.findall(log)
    files = ((folder / name).resolve() for name in names for folder in (tree, workspace.build))
    if any(file.is_relative_to(tree) and file.is_file() for file in files):
        return errors, errors
    complaints = "\n".join(filter(_COMPLAINT.search, log.splitlines()))
    words = [it for it in re.findall(r"[\w-]+", complaints) if it in _known_programs()]
    lacked = _probes(workspace, log) + words + _HEADER.findall(complaints) + errors
    return lacked, errors or lacked


def _headers_in_scripts(tree: Path) -> list[str]:
    """Return the headers that the Python build scripts name.

    Such a script may look through the include folders itself, which leaves no trace.
    """
    scripts = (it for it in sorted(tree.glob("*.py")) if _PYTHON_BUILD_SCRIPT.fullmatch(it.name))
    return [header for it in scripts for header in _QUOTED_HEADER.findall(text_if_readable(it))]


def _vendored(tree: Path) -> set[str]:
    """Return the libraries of whose main header the source has a copy."""
    names = {file.name for file in walk_files(tree)}
    known = known_libraries().items()
    return {name for name, it in known if it.headers and Path(it.headers[0]).name in names}


def _mentioned(tree: Path) -> set[str]:
    """Return the headers that the source names, and the known programs that its scripts do.

    The headers of a library that it has a copy of do not count.
    """
    headers: set[str] = set()
    words: set[str] = set()
    for file in walk_files(tree):
        if file.suffix.lower() in (*SOURCE_SUFFIXES, ".h", ".hpp", ".pxd"):
            headers.update(_INCLUDE.findall(text_if_readable(file)))
        elif BUILD_SCRIPT.fullmatch(file.name):
            text = text_if_readable(file)
            headers.update(_QUOTED_HEADER.findall(text))
            words.update(re.findall(r"[\w-]+", text))
    own = _vendored(tree)
    return {it for it in headers if own.isdisjoint(_libraries_named(it))} | (
        words & _known_programs()
    )
